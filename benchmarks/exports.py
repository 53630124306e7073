"""`Detector` on an exported DAB-DETR, beside a bare OpenVINO and beside our PyTorch model."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from harness import OURS, Outputs, Row, Steps, in_own_process

# isort: split
import detectors
import numpy as np
import torch
from detectors import COMPARED, DAB, OPENVINO_SIZES, Case, draw_batch, exported

from dab_mm import Detector


def rows(folder: Path) -> Iterator[Row]:
    for size in OPENVINO_SIZES:
        for bfloat16 in False, True:
            case = Case(DAB, False, 1, size, bfloat16=bfloat16)
            contenders = {
                OURS: partial(_in_float, case, folder),
                "OpenVINO": partial(detectors.in_openvino, case, folder),
            }
            if not bfloat16:
                contenders["ours on ONNX Runtime"] = partial(_in_float, case, folder, "onnxruntime")
            yield Row(f"Exported {case.name}", contenders, tolerance=5e-2 if bfloat16 else 1e-4)
        case = Case(DAB, False, 1, size)
        contenders = {
            OURS: partial(_in_int8, case, folder),
            "our float32": partial(detectors.ours, case, folder),
        }
        yield Row(f"Exported {case.name}, int8", contenders, tolerance=5e-2)


def _image(case: Case, step: int) -> np.ndarray:
    return draw_batch(case, step)["inputs"][0].permute(1, 2, 0).contiguous().numpy()


def _steps(case: Case, path: Path, runtime: str | None = None) -> Steps:
    precision = "bf16" if case.bfloat16 else "fp32"
    detector = Detector(path, precision=precision, short_side=min(case.size), runtime=runtime)

    def step(image: np.ndarray) -> Outputs:
        return [torch.from_numpy(detector(image).scores[None, :COMPARED])]

    return (partial(step, _image(case, number)) for number in count())


def _in_float(case: Case, folder: Path, runtime: str | None = None) -> Steps:
    return _steps(case, exported(case.model, folder), runtime)


def _quantise(source: Path, out: Path, case: Case) -> None:
    from dab_mm.exported.int8 import quantise

    quantise(source, out, [_image(case, step) for step in (100, 101)])


def _in_int8(case: Case, folder: Path) -> Steps:
    if not (path := folder / "int8.onnx").exists():
        in_own_process(_quantise, exported(case.model, folder), path, case)
    return _steps(case, path)
