"""Keeping a run's best weights under a fixed name."""

from pathlib import Path

from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from dab_mm.checkpoints import native
from dab_mm.checkpoints.hook import bare_model
from dab_mm.registry import HOOKS
from dab_mm.training.earlier_runs import EarlierRun

BEST = "best.pth"
LOSS_WINDOW = 10


@HOOKS.register_module()
class BestCheckpointHook(Hook):
    """Writes ``best.pth`` whenever `metric` is at its highest, or at the end if nothing is scored.

    It keeps the run's ``losses`` and ``scores``, as (step, value), where a resumed run finds them.
    """

    priority = "ABOVE_NORMAL"  # while `EMAHook` still has its weights in the model

    def __init__(self, metric: str = "coco/bbox_mAP") -> None:
        self.metric = metric

    def before_run(self, runner: Runner) -> None:
        self._earlier = EarlierRun(runner, runner.work_dir)

    def after_train_iter(self, runner: Runner, batch_idx: int, **unused: object) -> None:
        if self.every_n_train_iters(runner, LOSS_WINDOW):
            loss = runner.message_hub.get_scalar("train/loss").mean(LOSS_WINDOW)
            curve(runner, "losses").append((runner.iter + 1, float(loss)))

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        scores, score = curve(runner, "scores"), metrics.get(self.metric, 0.0)
        if all(score >= earlier for _, earlier in scores):
            self._write(runner)
        scores.append((runner.iter, score))

    def after_train(self, runner: Runner) -> None:
        if not curve(runner, "scores"):
            self._write(runner)

    @master_only
    def _write(self, runner: Runner) -> None:
        weights = {name: tensor.cpu() for name, tensor in bare_model(runner).state_dict().items()}
        classes = runner.train_dataloader.dataset.metainfo["classes"]
        self._earlier.set_aside()
        native.write(Path(runner.work_dir, BEST), weights, runner.cfg.to_dict(), classes)


def curve(runner: Runner, name: str) -> list[tuple[int, float]]:
    if name not in runner.message_hub.runtime_info:
        runner.message_hub.update_info(name, [])
    return runner.message_hub.runtime_info[name]
