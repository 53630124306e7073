"""Time dab-mm beside its peers on the CPU: models, operators, interfaces and scoring.

With ``--against CHECKOUT``, time it beside another version of itself instead.
"""

import argparse
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import matrix_rate, print_table

# isort: split
import checkouts
import torch
from contender import all_rows

from dab_mm.ops.backends import HAS_BFLOAT16


def print_machine() -> None:
    dtypes = [torch.float32, torch.bfloat16][: 1 + HAS_BFLOAT16]
    rates = ", ".join(f"{matrix_rate(dtype) / 1e9:.0f} GFLOP/s in {dtype}" for dtype in dtypes)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {rates}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name matches this pattern")
    parser.add_argument("--steps", type=int, help="timed steps for each row; default: its own")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another dab-mm's root")
    options = parser.parse_args()

    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        rows = all_rows(folder)
        runnable = (row for row in rows if HAS_BFLOAT16 or "bfloat16" not in row.name)
        chosen = [row for row in runnable if re.search(options.only, row.name)]
        if options.against:
            checkouts.print_comparison(chosen, options.against, options.steps)
        else:
            print_machine()
            print_table(chosen, options.steps)


if __name__ == "__main__":
    main()
