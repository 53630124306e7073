"""Making a run repeatable across a resumption and across processes, and stopping it at a NaN."""

from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from dab_mm.errors import not_finite
from dab_mm.registry import HOOKS
from dab_mm.training.loop import seed_all

MAX_OVERFLOWS_IN_A_ROW = 20  # under loss scaling, which skips such a step


@HOOKS.register_module()
class SteadinessHook(Hook):
    _overflows = 0

    def before_train_epoch(self, runner: Runner) -> None:
        """An epoch's randomness depends on nothing that came before it."""
        seed_all(runner.seed, runner.rank, runner.iter)
        # PyTorch then seeds new workers from these. mmengine would repeat one seed each epoch.
        runner.train_dataloader.worker_init_fn = None

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict, outputs: dict
    ) -> None:
        if outputs["loss"].isfinite():
            self._overflows = 0
            return
        self._overflows += 1
        scaler = getattr(runner.optim_wrapper, "loss_scaler", None)
        if not (scaler and scaler.is_enabled()) or self._overflows > MAX_OVERFLOWS_IN_A_ROW:
            samples = data_batch["data_samples"]
            raise not_finite(s[0] if hasattr(s, "video_data_samples") else s for s in samples)
        runner.logger.warning(f"Step {runner.iter + 1} overflowed in float16, and was skipped")
        _reset_spoilt_norms(runner.model)

    def before_val(self, runner: Runner) -> None:
        """All score the model that is saved, with the first process's batch norm statistics."""
        for buffer in runner.model.buffers():
            broadcast(buffer)


def _reset_spoilt_norms(model: nn.Module) -> None:
    """A skipped step has still updated the running statistics."""
    for module in model.modules():
        if isinstance(module, _BatchNorm) and not all(x.isfinite().all() for x in module.buffers()):
            module.reset_running_stats()
