"""Saving checkpoints so that a kill or a full disk costs neither the last one nor its scores."""

import re
from pathlib import Path

from mmengine import hooks
from mmengine.dist import is_main_process
from mmengine.runner import EpochBasedTrainLoop

from dab_mm.registry import HOOKS
from dab_mm.training.loop import is_due_for_validation
from dab_mm.training.runner import Runner

# What a checkpoint's message hub holds of this hook's.
_KEPT_STEPS, _LAST_VALIDATED = "keep_ckpt_ids", "last_validated_iter"


@HOOKS.register_module()
class CheckpointHook(hooks.CheckpointHook):
    """mmengine's, for a local folder. An old checkpoint goes only once the new one is whole.

    A step that is validated is saved before, so that a fault in the validation costs no training,
    and again after, with its scores. A run that is resumed from the first of these validates first.
    """

    _saved_iter: int | None = None

    def files_at_stake(self, runner: Runner) -> list[str]:
        """The files in the checkpoints' folder whose names this run may need."""
        folder = runner.work_folder
        any_step = re.sub(r"\{.*?\}", "*", self.filename_tmpl)
        paths = [p for p in folder.checkpoint_dir.glob(any_step) if self._may_write(runner, p.name)]
        if self.save_best:
            paths += folder.checkpoint_dir.glob(f"best_*_{any_step}")
        return [folder.name_of(path) for path in paths]

    def _may_write(self, runner: Runner, name: str) -> bool:
        first = runner.first_step(self.by_epoch)
        last = runner.max_epochs if self.by_epoch else runner.max_iters
        for step in [last, *map(int, re.findall(r"\d+", name))]:
            is_regular = self.interval > 0 and (step - self.save_begin) % self.interval == 0
            is_saved = first < step <= last and (is_regular or step == last or self.save_best)
            if is_saved and Path(self.filename_tmpl.format(step)).name == name:
                return True
        return False

    def before_train(self, runner: Runner) -> None:
        # mmengine would delete files by these numbers, whoever's they are now.
        self._kept_steps: list[int] = runner.message_hub.pop_info(_KEPT_STEPS, [])
        super().before_train(runner)
        if runner._resume:
            self._saved_iter = runner.iter
            if self._awaits_validation(runner):
                runner.val_loop.run()

    def _awaits_validation(self, runner: Runner) -> bool:
        if runner.message_hub.get_info(_LAST_VALIDATED) == runner.iter:
            return False
        counts_epochs = isinstance(runner.train_loop, EpochBasedTrainLoop)
        if counts_epochs and not self.by_epoch and runner.iter % len(runner.train_dataloader):
            return False  # it was saved in the middle of an epoch
        return is_due_for_validation(runner)

    def after_val(self, runner: Runner) -> None:
        runner.message_hub.update_info(_LAST_VALIDATED, runner.iter)
        if self._saved_iter is not None and self._saved_iter == runner.iter:
            step = runner.epoch if self.by_epoch else runner.iter
            meta = dict(epoch=runner.epoch, iter=runner.iter)
            self._save_checkpoint_with_step(runner, step, meta)

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict) -> None:
        steps = [*(kept for kept in self._kept_steps if kept != step), step]
        self._kept_steps = steps[-self.max_keep_ckpts :] if self.max_keep_ckpts > 0 else []
        runner.message_hub.update_info(_KEPT_STEPS, self._kept_steps)
        path = self._path(step)
        runner.save_checkpoint(
            str(path.parent),
            path.name,
            save_optimizer=self.save_optimizer,
            save_param_scheduler=self.save_param_scheduler,
            meta=meta,
            by_epoch=self.by_epoch,
        )
        self.last_ckpt, self._saved_iter = str(path), meta["iter"]
        if is_main_process():
            runner.work_folder.point_to(path)
        if self.max_keep_ckpts > 0:
            expired = set(map(self._path, steps)) - set(map(self._path, self._kept_steps))
            _remove(runner, expired)

    def _save_best_checkpoint(self, runner: Runner, metrics: dict) -> None:
        before = self._best_paths()
        self._set_best_paths(dict.fromkeys(before))  # mmengine would delete them first
        try:
            super()._save_best_checkpoint(runner, metrics)
        finally:
            after = {key: path or before[key] for key, path in self._best_paths().items()}
            self._set_best_paths(after)
        outdone = set(before.values()) - set(after.values())
        _remove(runner, {Path(path) for path in outdone if path})

    def _best_paths(self) -> dict[str, str | None]:
        """`save_best`'s files by metric, in this folder wherever they were saved."""
        if not self.save_best:
            return {}
        paths = getattr(self, "best_ckpt_path_dict", None) or {"": self.best_ckpt_path}
        return {
            key: path and str(Path(self.out_dir, Path(path).name)) for key, path in paths.items()
        }

    def _set_best_paths(self, paths: dict[str, str | None]) -> None:
        if "" in paths:
            self.best_ckpt_path = paths[""]
        elif paths:
            self.best_ckpt_path_dict = paths

    def _path(self, step: int) -> Path:
        return Path(self.out_dir, self.filename_tmpl.format(step))


def _remove(runner: Runner, paths: set[Path]) -> None:
    for path in paths if is_main_process() else ():
        runner.work_folder.outputs.remove(runner.work_folder.name_of(path))
