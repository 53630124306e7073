"""Timing this checkout of dab-mm beside another. Each runs its own benchmarks, and they take turns.

A checkout's first run compiles its kernels, which the rows without a warm-up would count.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from harness import Row

# isort: split
import numpy as np

BENCHMARKS = Path(__file__).resolve().parent
MIN_STEPS, MAX_STEPS = 3, 25
SECONDS_A_ROW = 6  # of timed steps, after which a quick row has had enough


@contextmanager
def _contender(checkout: Path) -> Iterator[Connection]:
    ours, theirs = Pipe()
    command = [sys.executable, BENCHMARKS / "contender.py", str(theirs.fileno())]
    environment = {**os.environ, "PYTHONPATH": str(checkout)}
    with subprocess.Popen(command, cwd=checkout, env=environment, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        yield ours
        ours.send(None)


def _take_turns(contenders: list[Connection], reverse: bool) -> list[float]:
    seconds = {}
    for contender in reversed(contenders) if reverse else contenders:
        contender.send("step")
        seconds[contender] = contender.recv()
    return [seconds[contender] for contender in contenders]


def _compare(row: Row, contenders: list[Connection], steps: int | None) -> str:
    for contender in contenders:
        contender.send(row.name)
    for _ in range(min(row.warm_up, 1)):
        _take_turns(contenders, reverse=False)

    min_steps = steps or (MIN_STEPS if row.warm_up else row.steps)
    seconds: list[list[float]] = []
    for step in range(steps or MAX_STEPS):
        if step >= min_steps and np.sum(seconds) > SECONDS_A_ROW:
            break
        seconds.append(_take_turns(contenders, reverse=step % 2 == 1))

    for contender in contenders:
        contender.send(None)
    our_peak, their_peak = (contender.recv() for contender in contenders)
    ours, theirs = 1000 * np.array(seconds).T
    times = f"{np.median(ours):.1f} | {np.median(theirs):.1f} | {np.median(ours / theirs):.3f}"
    return f"| {row.name} | {times} | {len(seconds)} | {our_peak} | {their_peak} |"


def print_comparison(rows: list[Row], other: Path, steps: int | None) -> None:
    """The ratio is the median, over the steps, of this checkout's time to the other's."""
    with _contender(BENCHMARKS.parent) as ours, _contender(other.resolve()) as theirs:
        common_names = set(ours.recv()) & set(theirs.recv())
        print("| Work | ms | The other's ms | Ratio | Steps | Peak MB | The other's peak MB |")
        print("|---|--:|--:|--:|--:|--:|--:|")
        for row in rows:
            if row.name in common_names:
                print(_compare(row, [ours, theirs], steps), flush=True)
            else:
                print(f"| {row.name} | not in both checkouts |", flush=True)
