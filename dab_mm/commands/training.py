"""``dab-mm train``, as a Python function."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dab_mm.commands import running
from dab_mm.commands.conclusion import Conclusion, conclude
from dab_mm.training.config import Options
from dab_mm.training.preparing import Model
from dab_mm.training.runner import LATEST


def train(
    model: Model = None,
    data: str | Path | None = None,
    *,
    minutes: float | None = None,
    work_dir: str | Path | None = None,
    resume: bool | str | Path = False,
    classes: str | Sequence[str] | None = None,
    val_share: float | None = None,
    short_side: int | None = None,
    max_detections: int | None = None,
    precision: str | None = None,
    amp: bool = False,
    auto_scale_lr: bool = False,
    launcher: str = "none",
    cfg_options: Mapping[str, Any] | None = None,
) -> Conclusion | None:
    """Train a model, and return where it is and how it scores. The arguments are the flags.

    Args:
        model: A config, or a checkpoint to fine-tune. By default, it is chosen for the data.
        resume: True for the work folder's latest checkpoint, or else a checkpoint.
        cfg_options: Settings by dotted path, such as ``{"randomness.seed": 0}``.

    Returns:
        None if the run saved no checkpoint, and in all but the first of several processes.

    Raises:
        InputError: The data, the model or an option can't be used.
    """
    options = Options(
        data=Path(data).expanduser() if data else None,
        minutes=minutes,
        work_dir=work_dir,
        classes=[classes] if isinstance(classes, str) else classes,
        val_share=val_share,
        short_side=short_side,
        max_detections=max_detections,
        precision=precision,
        amp=amp,
        auto_scale_lr=auto_scale_lr,
        launcher=launcher,
        overrides=cfg_options or {},
    )
    resumed = LATEST if resume is True else str(resume) if resume else None
    return conclude(running.train(model, options, resumed))
