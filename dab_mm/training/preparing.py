"""From what ``dab-mm train`` was given to its final config: the start, the plan and the budget."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from time import monotonic
from typing import TypeAlias

from mmengine import Config

from dab_mm import config_files
from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.errors import InputError
from dab_mm.training.budget import Timing, fit_into, time_run
from dab_mm.training.config import Options, final_config, work_dir_of
from dab_mm.training.runner import LATEST
from dab_mm.training.starting import starting_config, with_trial_of_load_from
from dab_mm.training.work_folder import POINTER, latest_checkpoint

Model: TypeAlias = Config | str | Path | None  # a config, a checkpoint, or left to us

_LENGTHS = {"train_cfg.max_iters", "train_cfg.max_epochs"}


def training_config(model: Model, options: Options, resume: str | None = None) -> Config:
    """A resumed run measures nothing again, so the same command gives it the same config."""
    started = monotonic()
    _check_minutes(options)
    if isinstance(model, str | Path) and config_files.names_a_config(model):
        model = config_files.read_config(model)

    if isinstance(model, Config):
        if resume == LATEST and not options.work_dir and _is_in_its_work_folder(model):
            options = replace(options, work_dir=Path(model.filename).parent)
        resumed = _resumed(resume, work_dir_of(model, options))
        config = model if resumed else with_trial_of_load_from(model, options)
    else:
        checkpoint = str(model) if model else None
        if not options.data:
            raise InputError("give the labelled images with --data, or a config that names them")
        work_dir = options.work_dir or _work_dir_for(options.data, checkpoint)
        options, resumed = replace(options, work_dir=work_dir), _resumed(resume, work_dir)
        config = starting_config(checkpoint, options, resumed)

    cfg = final_config(config, options)
    _keep_to_budget(cfg, options, resumed, started)
    return cfg


def _check_minutes(options: Options) -> None:
    if options.minutes is None:
        return
    if not 0 < options.minutes < math.inf:
        raise InputError(f"--minutes must be a number above 0, not {options.minutes}")
    if lengths := _LENGTHS & options.overrides.keys():
        raise InputError(f"--minutes and {lengths.pop()} both set the run's length. Give one")


def _is_in_its_work_folder(config: Config) -> bool:
    """A saved config's `work_dir` is where the folder was, before it was moved or copied."""
    return bool(config.filename and config.get("work_dir")) and (
        Path(config.filename).with_name(POINTER).exists()
    )


def _work_dir_for(data: Path, checkpoint: str | None) -> Path:
    """Named after the data. It is never the folder of the checkpoint, which must stay there."""
    data = data.resolve()
    folder = Path("work_dirs", (data.parent if data.is_file() else data).name)
    holds_checkpoint = checkpoint and Path(checkpoint).resolve().parent == folder.resolve()
    return folder.with_name(f"{folder.name}_tuned") if holds_checkpoint else folder


def _resumed(resume: str | None, work_dir: str | Path) -> Checkpoint | None:
    source = latest_checkpoint(Path(work_dir), Path(work_dir)) if resume == LATEST else resume
    # A config may keep its checkpoints in another folder, where only the runner looks.
    return read_checkpoint(source) if source and Path(source).is_file() else None


def _keep_to_budget(
    cfg: Config, options: Options, resumed: Checkpoint | None, started: float
) -> None:
    earlier = ((resumed and resumed.config) or {}).get("budget") or {}
    has_length = "budget" in cfg or _LENGTHS & options.overrides.keys()  # as a saved config has
    asked = options.minutes or (None if has_length else earlier.get("minutes"))
    default = cfg.pop("default_minutes", None)
    if minutes := asked or (None if has_length else default):
        timing = Timing(**earlier["timing"]) if earlier else time_run(cfg, minutes, started)
        fit_into(minutes, cfg, timing, options.overrides.keys(), may_grow=bool(asked))
        cfg.budget = dict(minutes=asked, timing=asdict(timing))
