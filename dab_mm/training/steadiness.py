"""Making a run repeatable across a resumption and across processes, and stopping it at a NaN."""

from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.runner import Runner

from dab_mm.errors import not_finite
from dab_mm.registry import HOOKS
from dab_mm.training.loop import seed_all


@HOOKS.register_module()
class SteadinessHook(Hook):
    def before_train_epoch(self, runner: Runner) -> None:
        """An epoch's randomness depends on nothing that came before it."""
        seed_all(runner.seed, runner.rank, runner.iter)
        # PyTorch then seeds new workers from these. mmengine would repeat one seed each epoch.
        runner.train_dataloader.worker_init_fn = None

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict, outputs: dict
    ) -> None:
        if not outputs["loss"].isfinite():
            frames = (
                s[0] if hasattr(s, "video_data_samples") else s for s in data_batch["data_samples"]
            )
            raise not_finite(frames)

    def before_val(self, runner: Runner) -> None:
        """All score the model that is saved, with the first process's batch norm statistics."""
        for buffer in runner.model.buffers():
            broadcast(buffer)
