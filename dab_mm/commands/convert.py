"""``dab-mm convert``."""

from pathlib import Path

from dab_mm.apis.models import load_model
from dab_mm.checkpoints import native
from dab_mm.outputs import Outputs


def convert(source: str, out: Path, config: str | None = None) -> None:
    """Write `source` as a checkpoint of ours, without any training state."""
    with Outputs(out.parent, source, keep=[source]).writing(out.name) as draft:
        model = load_model(source, config, device="cpu")
        notes = dict(score_thr=model.best_score_thr, training_image_size=model.training_image_size)
        classes = model.dataset_meta["classes"]
        native.write(draft, model.state_dict(), model.cfg.to_dict(), classes, **notes)
