"""Our checkpoint reading and writing, inside the stock runner."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.runner import Runner
from torch import nn

from dab_mm.checkpoints.checkpoint import Checkpoint, misfit_error
from dab_mm.checkpoints.native import KEY, make_native
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.errors import InputError, some_of
from dab_mm.registry import HOOKS
from dab_mm.weights import shapes_of


@HOOKS.register_module()
class WeightsHook(Hook):
    """Has the runner load any checkpoint that we read, and save in our format.

    Training may start from weights that fit in part, and logs the rest. Scoring and resuming stop
    unless they fit whole.
    """

    priority = "LOWEST"  # other hooks add to a checkpoint before it is made plain

    def __init__(self) -> None:
        self._read = cache(read_checkpoint)
        self._source: str | None = None
        self._faults: list[str] = []
        self._classes: tuple[str, ...] | None = None
        self._trained = False

    def before_run(self, runner: Runner) -> None:
        # The runner offers no hook between a file's name and unpickling it.
        runner.load_checkpoint = partial(self._load, runner)
        if runner._load_from and not runner._has_loaded:
            _skip_replaced_backbone(bare_model(runner), self._read(runner._load_from))

    def _load(self, runner: Runner, filename: str, **stock_options: Any) -> dict[str, Any]:
        checkpoint = self._read(filename)
        self._read.cache_clear()
        meta = dict(checkpoint.contents.get("meta", {}))
        meta.pop("config", None)  # `Runner.resume` would run this text
        contents = {**checkpoint.contents, "meta": meta, "state_dict": checkpoint.weights}
        runner.call_hook("after_load_checkpoint", checkpoint=contents)

        model_config = runner.cfg.get("model") or {}
        self._faults = replace(checkpoint, weights=contents["state_dict"]).load_into(
            bare_model(runner), model_config.get("module", model_config)
        )
        self._source, self._classes, self._trained = checkpoint.source, checkpoint.classes, False
        if runner._resume:
            self._check_resumable(runner, contents)
        runner._has_loaded = True
        runner.logger.info(f"Loaded {filename}")
        return contents

    def _check_resumable(self, runner: Runner, contents: dict[str, Any]) -> None:
        self._require_fit(runner.train_dataloader.dataset)
        # Another implementation orders its optimiser's state differently.
        if "optimizer" not in contents or KEY not in contents["meta"]:
            raise InputError(
                f"{self._source}: not a checkpoint of a dab-mm training run, so it can't be "
                "resumed. Start from its weights with load_from"
            )

    def before_train(self, runner: Runner) -> None:
        if self._faults:
            heading = f"Training starts from {self._source}, and afresh where that differs:"
            runner.logger.warning("\n- ".join([heading, *self._faults]))
        self._trained = True

    def before_val(self, runner: Runner) -> None:
        if not self._trained:
            self._require_fit(runner.val_dataloader.dataset)

    def before_test(self, runner: Runner) -> None:
        if not self._trained:
            self._require_fit(runner.test_dataloader.dataset)

    def _require_fit(self, dataset: Any) -> None:
        if self._source is None:
            raise InputError("no checkpoint was given, so the scores would be of random weights")
        faults = list(self._faults)
        classes = tuple(getattr(dataset, "metainfo", {}).get("classes", ()))
        if self._classes and classes and self._classes != classes:
            faults.append(
                f"its classes are {some_of(self._classes)}; the data's, {some_of(classes)}"
            )
        if faults:
            raise misfit_error(self._source, faults)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        make_native(checkpoint, runner.cfg.to_dict())


def bare_model(runner: Runner) -> nn.Module:
    model = runner.model
    while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
        model = model.module
    return model


def _skip_replaced_backbone(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Don't download a pretrained backbone that the checkpoint is about to overwrite."""
    if (backbone := getattr(model, "backbone", None)) is not None:
        needed = shapes_of(backbone.state_dict(prefix="backbone."))
        given = shapes_of(checkpoint.weights)
        if all(given.get(name) == shape for name, shape in needed.items()):
            backbone.is_init = True
