"""Time an exported detector in each runtime, from a cold start and at a steady rate.

    python benchmarks/runtimes.py MODEL.onnx PICTURE [--cpu-time]

The steady times of dab-mm include resizing and decoding. Bare OpenVINO is compiled for the one
shape, and is handed the same input ready. The model must have COCO's size, as DETR does.
"""

import os
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np

import dab_mm
from dab_mm.compat.telemetry import import_without_telemetry
from dab_mm.exported.reading import read_export
from dab_mm.exported.runtimes import RUNTIMES

CALLS = {(240, 320): 31, (800, 1216): 5}  # by height and width


def start_up(model: str, picture: str, runtime: str) -> str:
    with TemporaryDirectory() as out:
        command = ["-m", "dab_mm", "detect", model, picture, "--out", out, "--runtime", runtime]
        quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
        start = time.perf_counter()
        pid = os.posix_spawn(
            sys.executable, [sys.executable, *command], os.environ, file_actions=quiet
        )
        _, status, usage = os.wait4(pid, 0)
    assert status == 0
    seconds, cpu_seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{seconds:.2f} s, {cpu_seconds:.2f} s of CPU, {usage.ru_maxrss // 1024} MB"


def bare_openvino(model: str, image: np.ndarray) -> Callable:
    preprocessing = read_export(model).description.preprocessing
    images, padding = preprocessing.padded([preprocessing.normalised(image)])
    inputs = dict(images=images, padding=padding)
    core = import_without_telemetry("openvino").Core()
    network = core.read_model(model)
    network.reshape({name: list(x.shape) for name, x in inputs.items()})
    threads = int(os.environ.get("OMP_NUM_THREADS", 0))
    settings = dict(INFERENCE_PRECISION_HINT="f32", INFERENCE_NUM_THREADS=threads)
    return partial(core.compile_model(network, "CPU", settings), inputs)


def steady(model: str, shape: tuple[int, int], clock: Callable[[], float]) -> str:
    image = np.random.randint(0, 256, (*shape, 3), np.uint8)
    contenders = {"bare OpenVINO": bare_openvino(model, image)}
    for runtime in RUNTIMES:
        detector = dab_mm.Detector(model, short_side=shape[0], runtime=runtime)
        contenders[runtime] = partial(detector, image)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + CALLS[shape]):  # in turns, so that a change in the machine falls on all
        for name, call in contenders.items():
            start = clock()
            call()
            seconds[name].append(clock() - start)
    return ", ".join(f"{name} {1000 * np.median(x[1:]):.0f} ms" for name, x in seconds.items())


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("picture")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    for runtime in RUNTIMES:
        print(f"From the start, {runtime}: {start_up(options.model, options.picture, runtime)}")
    clock = time.process_time if options.cpu_time else time.perf_counter
    for shape in CALLS:
        print(f"{shape[0]}x{shape[1]}: {steady(options.model, shape, clock)}", flush=True)
