"""Time whole models with each of the CPU's kernels replaced in turn by the best library call.

A figure is the time without the kernel over the time with it. Our matrix product is turned on for
any x86 processor, so this also shows whether it would help on one that doesn't get it by default.
"""

import argparse
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import OURS, Steps, in_own_process

# isort: split
import detectors
import numpy as np
import pytest
import torch
import transcenter
from detectors import DAB, DEFORMABLE, INFERENCE, TRAINING, Case
from operators import rows as operator_rows
from torch import Tensor

from dab_mm.ops.cpu import convolution_methods as methods
from dab_mm.ops.cpu import deformable, linear, memory, operators, resnet, support


def onednn_product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    relu: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """On AMD processors, it is twice as fast as `torch.addmm`, which calls MKL."""
    activation = "relu" if relu else "none"
    y = torch.ops.mkldnn._linear_pointwise(
        a.contiguous(), b.T.contiguous(), bias, activation, [], ""
    )
    return y if addend is None else torch.add(y, addend, out=out)


def unsupported(*arguments: object, **options: object) -> object:
    return NotImplemented


# For each kernel, the attributes to set in order to do without it.
REPLACEMENTS = {
    "matrix product": [
        (linear, "product", onednn_product),
        (deformable, "product", onednn_product),
        (methods, "Pointwise", methods.OneDNN),
    ],
    "bfloat16 product": [(linear, "supports_bfloat16", lambda *tensors: False)],
    "Winograd": [(methods, "Winograd", methods.OneDNN)],
    "strided weight gradient": [(methods, "Strided", methods.OneDNN)],
    "attention": [(operators, "attend", unsupported)],
    "gather": [
        (operators, "sum_samples", unsupported),
        (operators, "project_samples", unsupported),
    ],
    "convolution in parts": [(operators, "project_samples", unsupported)],
    "dropout": [(operators, "dropout", unsupported)],
    "recycled memory": [(memory, "_MIN_BYTES", np.inf), (methods, "MIN_RECYCLED_BYTES", np.inf)],
    "ReLU fusion": [(operators, "hidden_layer", unsupported)],
    "batch-norm folding": [(resnet, "can_fold", lambda *modules: False)],
}

# Each model is timed without those kernels that do much of its work.
DENSE = ["matrix product", "Winograd", "attention", "recycled memory", "batch-norm folding"]
DETECTORS = {
    Case(DAB, *INFERENCE): DENSE,
    Case(DAB, False, 1, (240, 320)): DENSE,
    Case(DAB, *TRAINING): [*DENSE, "strided weight gradient"],
    Case("Conditional DETR", *TRAINING, dropout=True): ["dropout", "ReLU fusion"],
    Case(DEFORMABLE, *INFERENCE): ["gather", "ReLU fusion"],
    Case(DEFORMABLE, *INFERENCE, bfloat16=True): ["bfloat16 product", "ReLU fusion"],
}
TRACKER = ["convolution in parts", "recycled memory"]


def rows(folder: Path) -> dict[str, tuple[Callable[[], Steps], list[str]]]:
    """By name, a row's steps and the kernels to replace."""
    found = {
        case.name: (partial(detectors.ours, case, folder), kernels)
        for case, kernels in DETECTORS.items()
    }
    found["TransCenter frame, 640x1088"] = partial(transcenter.our_frames, 50, "fp32", 3), TRACKER
    found["TransCenter training, 1 x 320x512"] = transcenter.our_training, TRACKER
    for row in operator_rows():
        if "convolution" in row.name:
            found[row.name] = row.contenders[OURS], ["convolution in parts"]
    return found


def time_step(steps: Steps, without: str | None) -> float:
    with pytest.MonkeyPatch.context() as patch:
        for replacement in REPLACEMENTS.get(without, []):
            patch.setattr(*replacement)
        work = next(steps)
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


def measure(contender: Callable[[], Steps], kernels: list[str], count: int) -> str:
    """The variants take turns in one process. Each is judged by its best step, which leaves out
    its warm-up, and the memory that the variant before it gave back.
    """
    support.USE_OWN_PRODUCT = True
    steps = contender()
    time_step(steps, None)
    seconds = [[time_step(steps, without) for without in [None, *kernels]] for _ in range(count)]
    whole, *others = np.min(seconds, 0)
    ratios = [f"{name} {other / whole:.2f}" for name, other in zip(kernels, others, strict=True)]
    return f"{1000 * whole:.0f} | {', '.join(ratios)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name matches this pattern")
    parser.add_argument("--steps", type=int, default=4, help="timed steps for each variant")
    options = parser.parse_args()

    print("| Work | ms | Times as long without |\n|---|--:|---|")
    with TemporaryDirectory() as temporary:
        for name, (contender, kernels) in rows(Path(temporary)).items():
            if re.search(options.only, name):
                figures = in_own_process(measure, contender, kernels, options.steps)
                print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
