"""One interface to OpenVINO and ONNX Runtime: named arrays in, named arrays out."""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from dab_mm.compat.heap import release_freed_memory
from dab_mm.compat.telemetry import import_without_telemetry
from dab_mm.errors import InputError
from dab_mm.exported.reading import INSTALL_HINT
from dab_mm.exported.rewiring import FreeShapes, rewired

Arrays = Mapping[str, np.ndarray]
Network = Callable[[Arrays], Arrays]
Shapes = dict[str, tuple[int, ...]]
NetworkLoader = Callable[..., Network]  # `load_network`, short of its `extra_` arguments

RUNTIMES = ("openvino", "onnxruntime")  # the faster first
_FEW_IMAGES = 4  # OpenVINO starts about one image's time later, and then saves a tenth of each
_FEWEST_REPEATS = 16  # about so many calls win back the time of compiling
_ALWAYS_CHANGING = "previous_centres"  # this input of TransCenter has a row for each track
_CACHED_KERNELS = 300  # by default, images of ever new sizes fill gigabytes


def load_network(
    path: Path,
    runtime: str | None = None,
    device: str | None = None,
    precision: str = "fp32",
    extra_outputs: Sequence[str] = (),
    extra_inputs: FreeShapes | None = None,
) -> Network:
    """The network of a file that `read_export` has accepted.

    Args:
        runtime: By default, the first of `RUNTIMES` that is installed and can use the device.
        device: ``cpu``, which is the default, or a CUDA device for ONNX Runtime.
        precision: With ``bf16``, OpenVINO computes in bfloat16 if the CPU has it.
        extra_outputs: The names of inner tensors, which are returned besides the outputs.
        extra_inputs: Inner tensors that are given besides the inputs, and so are not computed.
    """
    device = device or "cpu"
    if precision not in ("fp32", "bf16"):
        raise InputError(f"precision must be fp32 or bf16, not {precision!r}")
    runtime = _choose_runtime(path, runtime, device)
    if runtime == "onnxruntime" and precision == "bf16":
        raise InputError(f"{path}: only OpenVINO runs an exported model in bf16")
    try:
        source: Path | bytes = path
        if extra_inputs or extra_outputs:
            source = rewired(path, extra_inputs or {}, extra_outputs)
        if runtime == "openvino":
            return _OpenVino(source, precision, [_ALWAYS_CHANGING, *(extra_inputs or ())])
        return _OnnxRuntime(path, source, device)
    except InputError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no other base
        cause = " ".join(str(error).split())[-300:]
        raise InputError(f"{path}: {runtime} can't load it: {cause}") from error


def require_finite(*outputs: np.ndarray) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise FloatingPointError("the model's outputs are not finite")


def runtime_for(num_images: int, precision: str) -> str | None:
    """ONNX Runtime, if its quicker start outweighs OpenVINO's speed. None leaves the usual one."""
    is_short_job = num_images <= _FEW_IMAGES and precision == "fp32"
    return "onnxruntime" if is_short_job and find_spec("onnxruntime") else None


def _choose_runtime(path: Path, runtime: str | None, device: str) -> str:
    if runtime not in (None, *RUNTIMES):
        raise InputError(f"the runtime must be {' or '.join(RUNTIMES)}, not {runtime!r}")
    kind = device.partition(":")[0]
    if kind != "cpu":
        if runtime == "openvino" or kind != "cuda":
            raise InputError(
                f"{path}: can't run on {device}. An exported model runs on cpu, or with "
                "onnxruntime-gpu on cuda"
            )
        runtime = "onnxruntime"
    for name in [runtime] if runtime else RUNTIMES:
        if find_spec(name):
            return name
    hint = f"pip install {runtime}" if runtime else INSTALL_HINT
    raise InputError(f"{path}: running it needs more packages: {hint}")


class _OpenVino:
    """Compiled for the inputs' shapes while they stay the same, which is faster and smaller."""

    def __init__(self, source: Path | bytes, precision: str, free_inputs: Sequence[str]) -> None:
        self._free_inputs = free_inputs
        self._core = import_without_telemetry("openvino").Core()
        has_bfloat16 = "BF16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self._settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" and has_bfloat16 else "f32",
            "INFERENCE_NUM_THREADS": _thread_limit(),
            "ENABLE_CPU_PINNING": not _thread_limit(),  # or processes would share the first cores
            "CPU_RUNTIME_CACHE_CAPACITY": _CACHED_KERNELS,
        }
        self._model = self._core.read_model(source)
        self._names = [name for output in self._model.outputs for name in output.names]
        self._steady_shapes = SteadyShapes()
        self._fixed_shapes: Shapes | None = None
        self._compiled: Any = None
        self._lock = Lock()

    def __call__(self, inputs: Arrays) -> Arrays:
        shapes = {name: x.shape for name, x in inputs.items() if name not in self._free_inputs}
        with self._lock:
            steady = shapes if self._steady_shapes.update(shapes) else {}
            if steady != self._fixed_shapes:
                self._compile(steady)
            outputs = self._compiled(dict(inputs))
        return {name: outputs[name] for name in self._names}

    def _compile(self, fixed_shapes: Shapes) -> None:
        self._compiled = self._fixed_shapes = None  # it holds a copy of the weights
        release_freed_memory()  # reading the file leaves about as much again
        model = self._model.clone()
        model.reshape({name: list(shape) for name, shape in fixed_shapes.items()})
        self._compiled = self._core.compile_model(model, "CPU", self._settings)
        self._fixed_shapes = fixed_shapes


class SteadyShapes:
    """Guesses whether the inputs' shapes will repeat often enough to be worth compiling for.

    The first shapes are trusted. Each wrong guess doubles the repeats that the next one needs, so
    that N calls compile about log N times at worst.
    """

    def __init__(self) -> None:
        self._shapes: Shapes | None = None
        self._repeats = self._repeats_needed = 0

    def update(self, shapes: Shapes) -> bool:
        if self._shapes in (None, shapes):
            self._repeats += 1
        else:
            if self._repeats > self._repeats_needed:
                self._repeats_needed = max(_FEWEST_REPEATS, 2 * self._repeats_needed)
            self._repeats = 1
        self._shapes = shapes
        return self._repeats > self._repeats_needed


class _OnnxRuntime:
    def __init__(self, path: Path, source: Path | bytes, device: str) -> None:
        onnxruntime = import_without_telemetry("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _thread_limit()
        options.log_severity_level = 4  # it would print each error that it raises
        kind, _, index = device.partition(":")
        provider = f"{kind.upper()}ExecutionProvider"
        if provider not in onnxruntime.get_available_providers():
            raise InputError(f"{path}: running it on {device} needs onnxruntime-gpu")
        providers = [(provider, {"device_id": index or 0} if kind == "cuda" else {})]
        self._session = onnxruntime.InferenceSession(source, options, providers)
        self._names = [output.name for output in self._session.get_outputs()]

    def __call__(self, inputs: Arrays) -> Arrays:
        return dict(zip(self._names, self._session.run(None, inputs), strict=True))


def _thread_limit() -> int:
    """What OMP_NUM_THREADS and the CPU affinity allow. 0 leaves the number to the runtime."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if asked.isdecimal() and int(asked):
        return min(int(asked), allowed)
    return allowed if allowed < machine else 0
