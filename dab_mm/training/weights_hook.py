"""Checking loaded weights where they are used, and saving in our format."""

from typing import Any

from mmengine.hooks import Hook

from dab_mm.checkpoints.native import make_native
from dab_mm.compat.stock_runner import extend_runner
from dab_mm.errors import InputError
from dab_mm.registry import HOOKS
from dab_mm.training import resuming
from dab_mm.training.image_size import measure_images, usual_image_size
from dab_mm.training.runner import Runner
from dab_mm.training.weights import LoadedWeights


@HOOKS.register_module()
class WeightsHook(Hook):
    """Training may start from weights that fit in part, and logs the rest. Scoring stops unless
    they fit whole. In another runner than ours, it also brings our loading and saving.
    """

    priority = "LOWEST"  # other hooks add to a checkpoint before it is made plain

    def before_run(self, runner: Runner) -> None:
        extend_runner(runner, Runner)

    def before_train(self, runner: Runner) -> None:
        if runner.loaded and runner.loaded.faults:
            heading = f"Training starts from {runner.loaded.source}, and afresh where that differs:"
            runner.logger.warning("\n- ".join([heading, *runner.loaded.faults]))
        runner.loaded = LoadedWeights("the trained model", None, [])

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: dict) -> None:
        measure_images(runner, data_batch)

    def before_val(self, runner: Runner) -> None:
        _require_weights(runner, runner.val_dataloader.dataset)

    def before_test(self, runner: Runner) -> None:
        _require_weights(runner, runner.test_dataloader.dataset)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        make_native(
            checkpoint,
            runner.cfg.to_dict(),
            validation=resuming.validation_digest(runner),
            training_image_size=usual_image_size(runner),
        )


def _require_weights(runner: Runner, dataset: Any) -> None:
    if runner.loaded is None:
        raise InputError("no checkpoint was given, so the scores would be of random weights")
    runner.loaded.require_fit(dataset)
