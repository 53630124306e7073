"""Showing how far a training run is."""

import logging
import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from time import monotonic
from typing import Any

from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, Runner
from tqdm.auto import tqdm

from dab_mm.registry import HOOKS
from dab_mm.training import console

SECONDS_BETWEEN_LINES = 30
LOSS_WINDOW = 20
_ROUTINE = re.compile(
    r"(Iter|Epoch)\(train\)|Exp name: |Saving checkpoint at |Checkpoints will be saved to "
)
# The metrics that are shown, by the names that `dab-mm eval` gives them.
_HEADLINES = dict(bbox_mAP="AP", bbox_mAP_50="AP50", HOTA="HOTA", MOTA="MOTA", IDF1="IDF1")


@HOOKS.register_module()
class ProgressHook(Hook):
    """Shows a bar with the time left, the loss and the latest score, and a line a validation.

    Outside a terminal or a notebook, a line now and then takes the bar's place. The loss terms and
    the whole of each validation go only to the log file.
    """

    priority = "HIGH"  # before any hook that validates or logs as the training starts

    def __init__(self) -> None:
        self._is_training = False
        self._bar: tqdm | None = None
        self._scores: list[str] = []
        self._while_training, self._while_validating = ExitStack(), ExitStack()

    @master_only
    def before_train(self, runner: Runner) -> None:
        self._is_training = True
        console.hide(runner.logger, _ROUTINE)

    @master_only
    def before_train_iter(self, runner: Runner, **unused: Any) -> None:
        if self._bar is None:  # only now, so that no earlier work counts in the time of a step
            self._first_step = runner.iter
            self._start_time = self._line_time = monotonic()
            self._bar = self._open_bar(runner)

    def after_train_iter(self, runner: Runner, **unused: Any) -> None:
        if self._bar is None:
            return
        status = self._status(runner, runner.iter + 1)
        if not self._bar.disable:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update()
        elif monotonic() - self._line_time >= SECONDS_BETWEEN_LINES:
            self._line_time = monotonic()
            runner.logger.info(status)

    def before_val(self, runner: Runner) -> None:
        if self._is_training:
            self._while_validating.enter_context(console.only_warnings(runner.logger))

    def after_val_iter(self, runner: Runner, batch_idx: int, **unused: Any) -> None:
        if self._bar is not None:
            status = f"Validating: batch {batch_idx + 1} of {len(runner.val_dataloader)}"
            self._bar.set_description_str(status, refresh=False)
            self._bar.update(0)

    def after_val_epoch(self, runner: Runner, metrics: Mapping[str, Any] | None = None) -> None:
        self._scores = _headlines(metrics or {})

    def after_val(self, runner: Runner) -> None:
        if self._is_training:
            self._while_validating.close()
            counts_epochs = isinstance(runner.train_loop, EpochBasedTrainLoop)
            moment = f"epoch {runner.epoch}" if counts_epochs else f"step {runner.iter}"
            runner.logger.info(f"Validation at {moment}: {', '.join(self._scores) or 'no scores'}")

    def after_train(self, runner: Runner) -> None:
        self._while_validating.close()
        self._while_training.close()
        self._is_training, self._bar = False, None

    on_train_exit = after_train  # our runner calls it after an error too

    def _open_bar(self, runner: Runner) -> tqdm:
        handlers = [h for h in console.screen_handlers(runner.logger) if h.level <= logging.INFO]
        is_seen_live = sys.stderr.isatty() or "ipykernel" in sys.modules
        bar = tqdm(
            initial=runner.iter,
            total=runner.max_iters,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            dynamic_ncols=True,
            miniters=0,
            leave=False,
            disable=not (handlers and is_seen_live),
        )
        self._while_training.enter_context(bar)
        for handler in () if bar.disable else handlers:
            self._while_training.enter_context(console.above_the_bar(handler))
        return bar

    def _status(self, runner: Runner, step: int) -> str:
        seconds_a_step = (monotonic() - self._start_time) / (step - self._first_step)
        time_left = tqdm.format_interval(seconds_a_step * (runner.max_iters - step))
        loss = runner.message_hub.get_scalar("train/loss").mean(LOSS_WINDOW)
        parts = [f"Step {step} of {runner.max_iters}", f"{time_left} left", f"loss {loss:.3f}"]
        return ", ".join([*parts, *self._scores[:1]])


def _headlines(metrics: Mapping[str, Any]) -> list[str]:
    """The usual scores in percent, or else all numbers as they are."""
    values = {name.rpartition("/")[2]: x for name, x in metrics.items()}
    usual = [f"{name} {100 * values[key]:.1f}" for key, name in _HEADLINES.items() if key in values]
    return usual or [f"{name} {x:.4g}" for name, x in values.items() if isinstance(x, int | float)]
