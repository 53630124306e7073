"""Keeping a run's best weights under a fixed name."""

import math
from logging import WARNING
from pathlib import Path
from statistics import mean

from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.logging import print_log

from dab_mm.checkpoints import native
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.evaluation.coco_metric import CocoMetric
from dab_mm.evaluation.diagnosis import Comparison
from dab_mm.registry import HOOKS
from dab_mm.training.image_size import usual_image_size
from dab_mm.training.runner import Runner
from dab_mm.training.work_folder import BEST

LOSS_WINDOW = 10


@HOOKS.register_module()
class BestCheckpointHook(Hook):
    """Writes ``best.pth`` whenever `metric` is at its highest, or at the end if nothing is scored.

    It keeps the run's ``losses`` and ``scores``, as (step, value), where a resumed run finds them.
    """

    priority = "LOW"  # after `EMAHook` has taken its weights out of the model, and before saving

    def __init__(self, metric: str = "coco/bbox_mAP") -> None:
        self.metric = metric
        self._best_score = -math.inf
        self.comparison: Comparison | None = None  # of the best validation, if this process ran it

    def files_at_stake(self, runner: Runner) -> list[str]:
        return [BEST]

    @master_only
    def before_train(self, runner: Runner) -> None:
        """A resumed run has to beat the score in ``best.pth``, which may be ahead of its own."""
        if not runner._resume:
            return
        folder, scores = runner.work_folder, history(runner, "scores")
        path = (folder.path if folder.continues else Path(runner._load_from).parent) / BEST
        if not path.is_file():
            return
        step_and_score = native.notes_of(read_checkpoint(path)).get("best")
        if folder.continues:
            known = [*scores, step_and_score] if step_and_score else scores
            self._best_score = max((score for _, score in known), default=-math.inf)
        elif step_and_score and step_and_score in scores:  # of the run that this one branches off
            self._best_score, contents = step_and_score[1], path.read_bytes()
            with folder.writing(BEST) as draft:
                draft.write_bytes(contents)

    def after_train_iter(self, runner: Runner, batch_idx: int, **unused: object) -> None:
        recent = history(runner, "recent_losses")
        recent.append(float(runner.message_hub.get_scalar("train/loss").current()))
        if self.every_n_train_iters(runner, LOSS_WINDOW):
            history(runner, "losses").append((runner.iter + 1, mean(recent)))
            recent.clear()

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        if metrics and self.metric not in metrics:
            print_log(f"No score is named {self.metric}, so {BEST} is the last", "current", WARNING)
        score = float(metrics.get(self.metric, 0.0))
        history(runner, "scores").append((runner.iter, score))
        if score >= self._best_score:
            self._best_score = score
            self._write(runner, best=(runner.iter, score))
            match runner.val_evaluator.metrics:
                case [CocoMetric(comparison=comparison)]:
                    self.comparison = comparison

    def after_train(self, runner: Runner) -> None:
        if self._best_score == -math.inf:
            self._write(runner)

    @master_only
    def _write(self, runner: Runner, **notes: object) -> None:
        contents = {"meta": {}, "state_dict": runner.bare_model.state_dict()}
        runner.call_hook("before_save_checkpoint", checkpoint=contents)  # for `EMAHook`'s weights
        weights = {name: tensor.cpu() for name, tensor in contents["state_dict"].items()}
        classes = runner.train_dataloader.dataset.metainfo["classes"]
        notes["training_image_size"] = usual_image_size(runner)
        with runner.work_folder.writing(BEST) as draft:
            native.write(draft, weights, runner.cfg.to_dict(), classes, **notes)


def history(runner: Runner, name: str) -> list:
    """A list that is saved with each checkpoint."""
    if name not in runner.message_hub.runtime_info:
        runner.message_hub.update_info(name, [])
    return runner.message_hub.runtime_info[name]
