"""Resuming a run whose settings may have changed: each change is applied, or refused by name."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

from mmengine.optim import OptimWrapperDict
from mmengine.runner import EpochBasedTrainLoop, Runner

from dab_mm.checkpoints import native
from dab_mm.checkpoints.checkpoint import Checkpoint, misfit_error
from dab_mm.errors import InputError
from dab_mm.training.loop import progress
from dab_mm.weights import misfits, shapes_of

_COMPARED = (
    *("model", "train_dataloader", "val_dataloader", "val_evaluator", "train_cfg"),
    *("optim_wrapper", "param_scheduler", "auto_scale_lr"),
)
# If these changed, the optimiser's state or the scores so far would be of another run.
_FIXED = re.compile(
    r"optim_wrapper\.optimizer\.type|train_cfg\.(type|by_epoch)|\w+_dataloader\..*pipeline"
)
_SCHEDULE = re.compile(r"train_cfg\.max_|optim_wrapper|param_scheduler|auto_scale_lr|.*batch_size")
_START_ANEW = "To train on from its weights, leave out --resume and set load_from"


def seed_of(checkpoint: Checkpoint, wanted: int | None) -> int:
    """The seed of a checkpoint's run, which must be one of ours and have the `wanted` seed."""
    # Another implementation orders its optimiser's state differently.
    if "optimizer" not in checkpoint.contents or not native.notes_of(checkpoint):
        raise _refusal(checkpoint, "it is not a checkpoint of a dab-mm training run")
    seed = checkpoint.contents["meta"]["seed"]
    if wanted not in (None, seed):
        raise _refusal(checkpoint, f"randomness.seed was {seed}, and is now {wanted}")
    return seed


def require_resumable(runner: Any, checkpoint: Checkpoint) -> None:
    if faults := checkpoint.other_version(runner.cfg.model):
        raise misfit_error(checkpoint.source, faults)

    changes = _changes(runner, checkpoint)
    if fixed := [change for path, change in changes.items() if _FIXED.match(path)]:
        raise _refusal(checkpoint, "; ".join(fixed))

    if faults := misfits(runner.bare_model, shapes_of(checkpoint.weights)):
        raise misfit_error(checkpoint.source, faults)

    scored_on = native.notes_of(checkpoint).get("validation")
    if scored_on and runner.val_loop and scored_on != validation_digest(runner):
        raise _refusal(checkpoint, "it was scored on other validation data (val_dataloader)")

    by_epoch = isinstance(runner.train_loop, EpochBasedTrainLoop)
    done = runner.first_step(by_epoch)
    _, length = progress(runner)
    if done > length:
        setting = "train_cfg.max_epochs" if by_epoch else "train_cfg.max_iters"
        raise _refusal(checkpoint, f"it has reached {done}, and {setting} is {length}")


@contextmanager
def with_new_schedule(runner: Any, checkpoint: Checkpoint) -> Iterator[None]:
    """Around the restoring of a run's state, which would bring back its old rates and schedule.

    If those have changed, the run goes on at the rates that the new schedule has at its step.
    """
    changes = _changes(runner, checkpoint)
    if isinstance(runner.optim_wrapper, OptimWrapperDict):  # its settings are only compared
        if schedule := [change for path, change in changes.items() if _SCHEDULE.match(path)]:
            raise _refusal(checkpoint, "; ".join(schedule))
        yield
        return
    _require_same_parameters(runner, checkpoint)
    is_rescheduled = any(map(_SCHEDULE.match, changes))
    if is_rescheduled:
        _advance_schedule(runner, checkpoint.contents["meta"]["iter"])
    groups = [dict(group) for group in runner.optim_wrapper.param_groups]
    schedulers = runner.param_schedulers or []
    states = [scheduler.state_dict() for scheduler in schedulers]

    yield

    runner.loaded.require_fit(runner.train_dataloader.dataset)
    if is_rescheduled:
        for group, settings in zip(runner.optim_wrapper.param_groups, groups, strict=True):
            group.update(settings)
        for scheduler, state in zip(schedulers, states, strict=True):
            scheduler.load_state_dict(state)
    if changes:
        heading = "The run goes on with these changes:"
        runner.logger.warning("\n- ".join([heading, *changes.values()]))


def validation_digest(runner: Runner) -> str | None:
    """Tells sets of validation images and labels apart, wherever their files lie."""
    if runner.val_loop is None:
        return None
    dataset, digest = runner.val_dataloader.dataset, sha256()
    for clip in getattr(dataset, "clips", ()):
        boxes = [] if clip.truth is None else clip.truth["box"].tolist()
        digest.update(json.dumps([len(clip.frames), boxes]).encode())
    for index in range(len(dataset)) if hasattr(dataset, "get_data_info") else ():
        image = dataset.get_data_info(index)
        name = Path(image.get("img_path") or "").name
        boxes = [(box.get("bbox"), box.get("bbox_label")) for box in image.get("instances", ())]
        digest.update(json.dumps([name, native.as_plain_data(boxes)]).encode())
    return digest.hexdigest()[:16]


def _require_same_parameters(runner: Runner, checkpoint: Checkpoint) -> None:
    stored = checkpoint.contents["optimizer"]["param_groups"]
    built = runner.optim_wrapper.optimizer.param_groups
    if [len(group["params"]) for group in stored] != [len(group["params"]) for group in built]:
        changes = "; ".join(_changes(runner, checkpoint).values())
        raise _refusal(checkpoint, f"its optimiser has other parameters: {changes}")


def _advance_schedule(runner: Runner, steps: int) -> None:
    by_epoch = isinstance(runner.train_loop, EpochBasedTrainLoop)
    for step in range(1, steps + 1):
        ends_epoch = by_epoch and step % len(runner.train_dataloader) == 0
        for scheduler in runner.param_schedulers or ():
            if ends_epoch or not scheduler.by_epoch:
                scheduler.step()


def _changes(runner: Runner, checkpoint: Checkpoint) -> dict[str, str]:
    """A sentence for each setting that is not as the checkpoint has it, by dotted path."""
    stored, given = checkpoint.config or {}, native.as_plain_data(runner.cfg.to_dict())
    return {
        path: f"{path} was {_brief(old)}, and is now {_brief(new)}"
        for key in _COMPARED
        for path, old, new in _differences(key, stored.get(key), given.get(key))
    }


def _differences(path: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(f"{path}.{key}", old.get(key), new.get(key))
    elif _holds_parts(old) and _holds_parts(new) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(f"{path}.{index}", *pair)
    elif json.dumps(old) != json.dumps(new) and old != new:  # a list may stand for a tuple
        yield path, old, new


def _holds_parts(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(x, dict | list) for x in value)


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return "{...}"
    return "[...]" if _holds_parts(value) else repr(value)


def _refusal(checkpoint: Checkpoint, cause: str) -> InputError:
    return InputError(f"{checkpoint.source}: can't be resumed, because {cause}. {_START_ANEW}")
