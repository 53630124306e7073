"""``dab-mm convert`` and ``dab-mm export``: from a checkpoint to one file of another format."""

from pathlib import Path

from dab_mm.apis.export import export
from dab_mm.apis.models import load_model
from dab_mm.checkpoints import native
from dab_mm.outputs import Outputs


def to_native(source: str, out: Path, config: str | None = None) -> None:
    """Write `source` as a checkpoint of ours, without any training state."""
    with Outputs(out.parent, source, keep=[source]).writing(out.name) as draft:
        model = load_model(source, config, device="cpu")
        native.write(draft, model.state_dict(), model.cfg.to_dict(), model.dataset_meta["classes"])


def to_onnx(source: str, out: Path, config: str | None = None) -> float:
    """Returns the relative difference between ONNX Runtime and PyTorch on the file."""
    with Outputs(out.parent, source, keep=[source]).writing(out.name) as draft:
        return export(source, draft, config)
