"""Fitting a run into a number of minutes, by timing a few of its steps on this machine."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from logging import INFO, WARNING
from statistics import mean
from time import monotonic
from typing import Any

import torch
from mmengine import Config
from mmengine.model import BaseModel
from mmengine.optim import build_optim_wrapper
from mmengine.runner import Runner

from dab_mm.config_files import read_config
from dab_mm.data.config_parts import is_tested_as_validated
from dab_mm.data.reading import log_once
from dab_mm.training.plan import VALIDATIONS
from dab_mm.training.rehearsal import agreed, rehearsing

TIMED_SHARE, MAX_TIMED_SECONDS, MIN_TIMED_STEPS = 0.02, 30, 3
TIMED_VALIDATION_BATCHES = 4
UNTIMED_SECONDS = 20  # for Python's start, the runner's, saving and the report
USABLE_SHARE = 0.9  # a real step takes longer than a timed one, with its hooks and its saving
VALIDATION_SHARE = 0.1  # validations are made fewer until they fit in this
MIN_TRAINING_SHARE = 0.2


@dataclass(frozen=True)
class Timing:
    """In seconds. A run's config keeps it, so that a resumed run makes the same plan."""

    setup: float
    step: float
    validation: float


def time_run(cfg: Config, minutes: float, started: float) -> Timing:
    """Time a final config. `started` is when the command began, by `time.monotonic`."""
    with rehearsing(cfg) as model:
        if not cfg.get("load_from"):
            model.init_weights()  # so that any download is counted
        seconds = min(TIMED_SHARE * 60 * minutes, MAX_TIMED_SECONDS)
        step = _time_step(model.train(), cfg, seconds)
        validation = _time_validation(model.eval(), cfg) if cfg.get("val_dataloader") else 0.0
    return agreed(Timing(*(round(x, 4) for x in (monotonic() - started, step, validation))))


def _time_step(model: BaseModel, cfg: Config, seconds: float) -> float:
    optimizer = build_optim_wrapper(model, cfg.optim_wrapper)
    echoes = cfg.train_cfg.get("echoes", 1)

    def time_to_train(batch: Any) -> float:
        start = monotonic()
        float(model.train_step(batch, optimizer)["loss"].detach())  # this waits for a GPU
        return monotonic() - start

    batches = _timed(chain.from_iterable(repeat(Runner.build_dataloader(cfg.train_dataloader, 0))))
    for batch, _ in islice(batches, 2):  # the first steps compile and allocate
        time_to_train(batch)
    steps: list[float] = []
    deadline = monotonic() + seconds
    while len(steps) < MIN_TIMED_STEPS or monotonic() < deadline:
        batch, loading = next(batches)
        training = time_to_train(batch)
        if echoes > 1:
            training = (training + (echoes - 1) * time_to_train(batch)) / echoes
        steps.append(loading + training)
    return mean(steps)


@torch.no_grad()
def _time_validation(model: BaseModel, cfg: Config) -> float:
    loader = Runner.build_dataloader(cfg.val_dataloader)
    outputs = map(model.val_step, islice(loader, 1 + TIMED_VALIDATION_BATCHES))
    first, *later = (seconds for _, seconds in _timed(outputs))
    return len(loader) * mean(later or [first])


def _timed(items: Iterable) -> Iterator[tuple[Any, float]]:
    """Each item, with the seconds that it took to come."""
    start = monotonic()
    for item in items:
        yield item, monotonic() - start
        start = monotonic()


def fit_into(
    minutes: float, cfg: Config, timing: Timing, overridden: Collection[str], may_grow: bool
) -> None:
    """Set the run's length and intervals, in place. Paths that are `overridden` stay as they are.

    Unless it `may_grow`, the run is only ever shortened.
    """
    _count_in_steps(cfg)
    seconds = 60 * minutes
    num_validations = VALIDATIONS
    while num_validations > 1 and num_validations * timing.validation > VALIDATION_SHARE * seconds:
        num_validations -= 1
    scores_start, tests = cfg.train_cfg.get("val_begin") == 0, not is_tested_as_validated(cfg)
    num_passes = scores_start + num_validations + tests
    other_work = timing.setup + UNTIMED_SECONDS + num_passes * timing.validation
    training = max(USABLE_SHARE * (seconds - other_work), MIN_TRAINING_SHARE * seconds)
    steps = max(1, int(training / timing.step))
    steps = steps if may_grow else min(steps, cfg.train_cfg.max_iters)

    settings = {
        "train_cfg.max_iters": steps,
        "train_cfg.val_interval": math.ceil(steps / num_validations),
        "default_hooks.checkpoint.interval": math.ceil(steps / VALIDATIONS),
    }
    cfg.merge_from_dict({path: x for path, x in settings.items() if path not in overridden})
    expected_seconds = other_work + steps * timing.step / USABLE_SHARE
    _announce(minutes, expected_seconds / 60, timing)


def _count_in_steps(cfg: Config) -> None:
    """Give the fine-tuning schedule to a config whose own is tied to its length."""
    recipe = read_config("_base_/finetune")
    if "max_iters" not in cfg.train_cfg:
        kept = {"val_begin": 0} if cfg.train_cfg.get("val_begin") == 0 else {}
        cfg.train_cfg = {**recipe.train_cfg, **kept}
        cfg.merge_from_dict(
            {
                "default_hooks.checkpoint.by_epoch": False,
                "default_hooks.logger.log_metric_by_epoch": False,
                "log_processor.by_epoch": False,
            }
        )
    schedulers = cfg.get("param_scheduler") or []
    schedulers = [schedulers] if isinstance(schedulers, dict) else schedulers
    if any(x.get("by_epoch", True) or x.keys() & {"milestones", "T_max"} for x in schedulers):
        cfg.param_scheduler = recipe.param_scheduler
        log_once("To fit the time, a warm-up and a cosine take the place of the config's schedule")


def _announce(minutes: float, expected: float, timing: Timing) -> None:
    message = f"A step takes {timing.step:.2f} s, so the run should take {expected:.1f} minutes"
    if is_over := expected > minutes:
        message += f". It can't keep to {minutes:g}, because starting and scoring take so long"
    log_once(message, WARNING if is_over else INFO)
