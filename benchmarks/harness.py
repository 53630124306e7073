"""Timing contenders side by side.

Each has a process, and so a heap, of its own. They take turns on the same inputs, so that a change
in the machine's speed falls on all. Their outputs must agree before a time counts.
"""

import multiprocessing
import os
import resource
import sys
import time
import timeit
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import dab_mm  # noqa: F401

# isort: split
import numpy as np
import torch
from mmengine.registry import init_default_scope
from torch import Tensor

from dab_mm.ops.linear import linear

OURS = "dab-mm"
SETTLING_SECONDS = 0.2  # a contender's threads keep spinning for a while after its turn
SECONDS_A_ROW = 30  # of timed steps, after which a row skips its other ones

Outputs = list[Tensor] | None  # None where there is nothing to compare
Steps = Iterator[Callable[[], Outputs]]  # what happens between two calls is not timed


class Row(NamedTuple):
    name: str
    contenders: dict[str, Callable[[], Steps]]  # ours first
    steps: int = 7
    warm_up: int = 2
    tolerance: float = 1e-4  # of an output's largest value
    floor: torch.dtype | None = None  # the type whose matrix rate bounds the work


def in_own_process(function: Callable, *arguments: Any) -> Any:
    with _new_process() as process:
        return process.submit(function, *arguments).result()


def _new_process() -> ProcessPoolExecutor:
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dab_mm", "mmdet.apis"])
    return ProcessPoolExecutor(1, context, _prepare_process)


def _prepare_process() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    init_default_scope("mmdet")
    torch.manual_seed(0)


_steps: list[Steps] = []  # of this process's contender


def _step(contender: Callable[[], Steps]) -> tuple[float, list[np.ndarray] | None]:
    _steps[:] = _steps or [contender()]
    work = next(_steps[0])
    start = _now()
    outputs = work()
    return _now() - start, outputs and [x.detach().float().cpu().numpy() for x in outputs]


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _peak_megabytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() // 2**20
    return max(resource.getrusage(whose).ru_maxrss for whose in (0, -1)) // 1024  # with children


class _NoModules(nullcontext):
    """In place of the counter's tracker of modules, which fails on views of parameters."""

    parents = frozenset({"Global"})


def _operations() -> int:
    """In the next step's matrix products and convolutions, each done the plain way."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    work, counter = next(_steps[0]), FlopCounterMode(display=False)
    counter.mod_tracker = _NoModules()
    with torch.backends.mkldnn.flags(enabled=False), sdpa_kernel(SDPBackend.MATH), counter:
        work()
    return counter.get_total_flops()


def _best_rate(dtype: torch.dtype) -> float:
    x, weight = torch.randn(2048, 1024, dtype=dtype), torch.randn(1024, 1024, dtype=dtype)
    onednn = partial(torch.ops.mkldnn._linear_pointwise, x, weight, None, "none", [], "")
    ways = partial(linear, x, weight), partial(torch.mm, x, weight.T), onednn
    return 2**32 / min(min(timeit.repeat(way, number=1, repeat=100)) for way in ways)


@cache
def matrix_rate(dtype: torch.dtype) -> float:
    """Operations a second."""
    return in_own_process(_best_rate, dtype)


def measure(row: Row, steps: int | None) -> str:
    seconds: dict[str, list[float]] = {name: [] for name in row.contenders}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(_new_process()) for name in row.contenders}
        for _ in range(row.warm_up + (steps or row.steps)):
            spent = sum(sum(times[row.warm_up :]) for times in seconds.values())
            if not steps and spent > SECONDS_A_ROW:
                break
            outputs = {}
            for name, process in processes.items():
                time.sleep(SETTLING_SECONDS)
                elapsed, outputs[name] = process.submit(_step, row.contenders[name]).result()
                seconds[name].append(elapsed)
            _require_agreement(row, outputs)
        peak, *peaks = (process.submit(_peak_megabytes).result() for process in processes.values())
        operations = row.floor and processes[OURS].submit(_operations).result()

    ours, *peers = (np.array(times[row.warm_up :]) for times in seconds.values())
    ratios = [np.median(peer / ours) for peer in peers]
    ranked = sorted(zip(ratios, list(seconds)[1:], peaks, strict=True))
    fastest, *others = (f"{ratio:.2f}x {name}, {size} MB" for ratio, name, size in ranked)
    floor = f"{np.median(ours) * matrix_rate(row.floor) / operations:.2f}" if operations else ""
    cells = row.name, f"{1000 * np.median(ours):.1f}", peak, floor, fastest, "; ".join(others)
    return f"| {' | '.join(map(str, cells))} |"


def _require_agreement(row: Row, outputs: dict[str, list[np.ndarray] | None]) -> None:
    ours = outputs.pop(OURS)
    for name, theirs in outputs.items():
        for found, expected in zip(ours, theirs, strict=True) if ours and theirs else ():
            limit = row.tolerance * np.abs(expected).max()
            np.testing.assert_allclose(found, expected, 0, limit, False, f"{row.name}: {name}")


def print_table(rows: Iterable[Row], steps: int | None) -> None:
    print("| Work | ms | Peak MB | Over floor | Against the fastest peer | Against the others |")
    print("|---|--:|--:|--:|---|---|")
    failed = []
    for row in rows:
        try:
            print(measure(row, steps), flush=True)
        except Exception:  # the other rows may take an hour, and are still worth having
            traceback.print_exc()
            failed.append(row.name)
    if failed:
        sys.exit(f"These rows failed: {'; '.join(failed)}")
