"""Serve the steps of dab-mm's contender in each row, for `checkouts.py`, which starts this script.

It imports dab-mm and the other benchmarks from the current folder, which may be another checkout.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from itertools import chain
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

if __name__ == "__main__":
    sys.path[0] = str(Path("benchmarks").resolve())

import harness

# isort: split
import detectors
import interfaces
import operators
import scoring
import transcenter
import transcenter_v2

# Another checkout may have no rows for exported models.
exports = import_module("exports") if find_spec("exports") else None


def all_rows(folder: Path) -> list[harness.Row]:
    rows = chain(
        detectors.rows(folder),
        exports.rows(folder) if exports else (),
        transcenter.rows(),
        transcenter_v2.rows(),
        operators.rows(),
        interfaces.rows(folder),
        scoring.rows(folder),
    )
    return list(rows)


def serve(connection: Connection, folder: Path) -> None:
    """Send the rows' names. Then, for each name that comes, time a step for each request that
    follows, and end with the peak memory. None ends a row, and the whole.
    """
    contenders = {row.name: row.contenders[harness.OURS] for row in all_rows(folder)}
    connection.send(list(contenders))
    for name in iter(connection.recv, None):
        with harness._new_process() as process:
            for _ in iter(connection.recv, None):
                seconds, _ = process.submit(harness._step, contenders[name]).result()
                connection.send(seconds)
            connection.send(process.submit(harness._peak_megabytes).result())


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        serve(Connection(int(sys.argv[1])), Path(temporary))
