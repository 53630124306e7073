"""``dab-mm export``: writing a model as ONNX, and checking the file against PyTorch."""

from logging import WARNING
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dab_mm.apis.export import WithInnerTensors, graph_of
from dab_mm.apis.models import load_model
from dab_mm.commands.describing import describe
from dab_mm.compat.onnx_export import export_onnx
from dab_mm.compat.onnx_packages import require_export_packages
from dab_mm.compat.telemetry import import_without_telemetry
from dab_mm.detection.detector import TransformerDetector
from dab_mm.errors import InputError, some_of
from dab_mm.log import log
from dab_mm.outputs import Outputs
from dab_mm.tracking import TransCenter, TransCenterV2

TRACED_SHAPE, CHECKED_SHAPE = (2, 352, 416), (3, 264, 328)  # batch, height, width
TOLERANCE = 1e-3  # of an output's largest value


def export(checkpoint: str, out: Path, config: str | None = None) -> float:
    """Write `out` if ONNX Runtime agrees with PyTorch on it. Returns their relative difference."""
    with Outputs(out.parent, checkpoint, keep=[checkpoint]).writing(out.name) as draft:
        return _write_and_check(checkpoint, draft, config)


def _write_and_check(checkpoint: str, out: Path, config: str | None) -> float:
    require_export_packages()
    model = load_model(checkpoint, config, device="cpu")
    if not isinstance(model, TransformerDetector | TransCenter | TransCenterV2):
        raise InputError(f"{checkpoint}: its {type(model).__name__} is not one of dab-mm's models")
    description = describe(model)
    if description.unsupported:
        parts = some_of(description.unsupported)
        log(f"Only PyTorch can run {parts}, so dab-mm itself will refuse this export", WARNING)
    graph = graph_of(model)
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        inputs = graph.example(*CHECKED_SHAPE)
        names = list(graph.eval()(**inputs))
        traced, example = WithInnerTensors(graph).eval(), graph.example(*TRACED_SHAPE)
        inner_names = list(traced(*inputs.values()))[len(names) :]
        export_onnx(traced, example, names, inner_names, description.to_metadata(), out)

        outputs, rankings = _run_file(out, inputs)
        with _RankingAs(rankings) as ranking:
            expected = graph(**inputs)
        difference = max([*map(_difference, outputs, expected.values()), *ranking.differences])
        if not difference <= TOLERANCE:
            raise InputError(f"{checkpoint}: its export differs from PyTorch by {difference:.1e}")
    return difference


def _run_file(path: Path, inputs: dict[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs in ONNX Runtime, and the indices that each `topk` chose there."""
    import onnx

    onnxruntime = import_without_telemetry("onnxruntime")
    model = onnx.load(path)
    num_outputs = len(model.graph.output)
    indices = [node.output[1] for node in model.graph.node if node.op_type == "TopK"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in indices)
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=providers)
    arrays = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    tensors = list(map(torch.from_numpy, arrays))
    return tensors[:num_outputs], tensors[num_outputs:]


class _RankingAs(TorchFunctionMode):
    """Makes `topk` give these `rankings` in turn, and notes how far each is from the true one.

    Rounding swaps proposals of nearly equal score, and with them whole queries.
    """

    def __init__(self, rankings: list[Tensor]) -> None:
        super().__init__()
        self.rankings = iter(rankings)
        self.differences: list[float] = []

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is not Tensor.topk:
            return result
        indices = next(self.rankings)
        values = args[0].gather(-1, indices)
        self.differences.append(_difference(values.nan_to_num(), result.values.nan_to_num()))
        return type(result)((values, indices))


def _difference(found: Tensor, expected: Tensor) -> float:
    error = (found - expected).abs().max() / expected.abs().max().clamp(min=1)
    return float(error.nan_to_num(torch.inf))
