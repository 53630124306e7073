"""Check every back end on a GPU, then time it. Without a GPU, rehearse it all at small sizes."""

import argparse
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import OURS, Row, Steps, in_own_process, print_table

# isort: split
import detectors
import operators
import torch
import torch.nn.functional as F
import transcenter
import transcenter_v2
from mmdet.models.losses import focal_loss
from mmdet.registry import MODELS
from torch import Tensor

from dab_mm.apis.export import graph_of
from dab_mm.compat.mmcv_ext import has_cuda_operators
from dab_mm.config_files import read_config
from dab_mm.ops.backends import CHOICE, Backend, available_backends

ON_GPU = torch.cuda.device_count() > 0
DEVICE = "cuda" if ON_GPU else "cpu"
SMALL_OPERATORS = {
    "attention": (operators.ATTENTION, partial(operators.attention_inputs, (64, 64))),
    "convolution": (operators.CONVOLUTION, partial(operators.convolution_inputs, (5, 7), 8)),
}
TF32_TOLERANCE = 1e-2  # it rounds to 10 bits, and we round after folding the batch norm
NETWORKS = (
    "detr_r50",
    "conditional_detr_r50",
    "dab_detr_r50",
    "dab_deformable_detr_r50",
    "dino_r50",
    "transcenter_r50_mot17",
    "transcenter_v2_mot17",
    "transcenter_lite_mot17",
)


def _use(backend: Backend | None, tf32: bool = False) -> None:
    """The checks need full float32. The timings have PyTorch's default, TF32 in convolutions."""
    os.environ[CHOICE] = backend.name if backend else ""
    torch.backends.cudnn.allow_tf32 = tf32


def _require_close(name: str, found: list[Tensor], expected: list[Tensor], limit: float) -> str:
    pairs = zip(found, expected, strict=True)
    error = torch.stack(
        [(x.cpu().double() - y).abs().max() / y.abs().max() for x, y in pairs]
    ).max()
    if not error <= limit:
        raise SystemExit(f"{name} is off by {error:.1e}")
    return f"{name}: within {error:.0e}"


def check_operators(backend: Backend) -> list[str]:
    """Outputs and all gradients, against the peers in float64 on the CPU."""

    def results(operator: Callable, inputs: list) -> list[Tensor]:
        tensors = [x.requires_grad_() for x in inputs if torch.is_tensor(x)]
        output = operator(*inputs)
        return [output, *torch.autograd.grad(output.double().square().sum(), tensors)]

    _use(backend)
    lines = []
    for name, (contenders, draw) in SMALL_OPERATORS.items():
        for dtype, limit in ((torch.float32, 1e-4), (torch.bfloat16, 3e-2)):
            (ours, peer), (first, *others) = contenders.values(), draw()
            inputs = [first.to(dtype), *others]
            expected = results(peer, [x.double() if torch.is_tensor(x) else x for x in inputs])
            with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16):
                found = results(ours, [x.to(DEVICE) if torch.is_tensor(x) else x for x in inputs])
            lines.append(
                _require_close(f"{name} in {dtype} on {backend.value}", found, expected, limit)
            )
    return lines


@torch.no_grad()
def check_network(name: str, backends: list[Backend]) -> list[str]:
    """Against the CPU's outputs, while any wait for the host is an error."""
    graph = graph_of(MODELS.build(read_config(name).model)).eval()
    inputs = graph.example(2, 96, 128)
    expected, lines = list(graph(**inputs).values()), []
    graph, inputs = graph.to(DEVICE), {key: x.to(DEVICE) for key, x in inputs.items()}
    for backend in backends:
        _use(backend)
        if ON_GPU:
            graph(**inputs)  # the libraries may wait while they start
            torch.cuda.set_sync_debug_mode("error")
        found = list(graph(**inputs).values())
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("default")
        lines.append(_require_close(f"{name} on {backend.value}", found, expected, 1e-3))
    return lines


def _on(backend: Backend | None, contender: Callable[[], Steps]) -> Steps:
    _use(backend, tf32=True)
    if not has_cuda_operators():  # stock's own PyTorch form is faster than our stand-in

        def plain(logits: Tensor, labels: Tensor, *settings: object, **more: object) -> Tensor:
            targets = F.one_hot(labels, logits.shape[1] + 1)[:, :-1]
            return focal_loss.py_sigmoid_focal_loss(logits, targets, *settings, **more)

        focal_loss.sigmoid_focal_loss = plain
    return contender()


def _detector_cases() -> Iterator[detectors.Case]:
    size = (800, 1216) if ON_GPU else (64, 96)
    case = partial(detectors.Case, size=size, device=DEVICE)
    for training, batch_size in (False, 1), (False, 8), (True, 2):
        for bfloat16 in False, True:
            yield case(detectors.DAB, training, batch_size, bfloat16=bfloat16)
    yield case(detectors.DAB, False, 1, varied=True)
    size = max(size, (224, 256))  # stock DINO needs a token for each of its 900 queries
    for model in detectors.DEFORMABLE_DETR, detectors.DINO:
        yield case(model, False, 1, size=size)
        yield case(model, True, 2, size=size)


def rows(folder: Path) -> Iterator[Row]:
    for row in detectors.rows(folder, list(_detector_cases())):
        yield _with_stock_alone(row)
    if ON_GPU:
        frames = {
            OURS: partial(transcenter.our_frames, 50, "fp32", 1, DEVICE),
            "stock": partial(transcenter.stock_frames, 50, 1, DEVICE),
        }
        yield _with_stock_alone(Row("TransCenter frame, 640x1088", frames))
        for version, name in transcenter_v2.NAMES.items():
            frames = {
                OURS: partial(transcenter_v2.our_frames, version, DEVICE),
                "stock": partial(transcenter_v2.stock_frames, version, DEVICE),
            }
            yield _with_stock_alone(Row(f"{name} frame, 640x1088", frames))

    for name, (contenders, draw) in (operators.CASES if ON_GPU else SMALL_OPERATORS).items():
        for backward in (False, True):
            steps = {
                who: partial(operators.steps, operator, draw, backward, DEVICE)
                for who, operator in contenders.items()
            }
            yield Row(f"Deformable {name}{', with backward' * backward}", steps)


def _with_stock_alone(row: Row) -> Row:
    contenders = {name: partial(_on, None, row.contenders[name]) for name in (OURS, "stock")}
    tolerance = max(row.tolerance, TF32_TOLERANCE)
    return row._replace(contenders=contenders, warm_up=3, tolerance=tolerance, floor=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="time the rows whose name matches this pattern")
    options = parser.parse_args()
    if not ON_GPU:
        os.environ["TRITON_INTERPRET"] = "1"
    print(
        in_own_process(torch.cuda.get_device_name) if ON_GPU else "No GPU: the times mean nothing"
    )
    backends = available_backends(DEVICE)
    for backend in backends:
        print(*in_own_process(check_operators, backend), sep="\n", flush=True)
    compiled = [backend for backend in backends if ON_GPU or backend is not Backend.TRITON]
    for name in NETWORKS:
        print(*in_own_process(check_network, name, compiled), sep="\n", flush=True)
    with TemporaryDirectory() as folder:
        chosen = (row for row in rows(Path(folder)) if re.search(options.only, row.name))
        print_table(chosen, steps=20 if ON_GPU else 1)


if __name__ == "__main__":
    main()
