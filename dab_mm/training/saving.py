"""Saving checkpoints so that a kill or a full disk never costs the last whole one."""

import os
import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from mmengine import hooks
from mmengine.dist import is_main_process, master_only
from mmengine.runner import Runner

from dab_mm.files import DRAFT_PREFIX, drafted
from dab_mm.registry import HOOKS
from dab_mm.training.earlier_runs import EarlierRun


@HOOKS.register_module()
class CheckpointHook(hooks.CheckpointHook):
    """mmengine's, for a local folder. An old checkpoint goes only once the new one is whole."""

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        earlier = EarlierRun(runner, self.out_dir, re.sub(r"\{.*?\}", "*", self.filename_tmpl))
        runner.save_checkpoint = partial(_save_whole, runner, earlier)
        if is_main_process():
            for leftover in Path(self.out_dir).glob(f"{DRAFT_PREFIX}*"):
                shutil.rmtree(leftover)

    def _path(self, step: int) -> Path:
        return Path(self.out_dir, self.filename_tmpl.format(step))

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict) -> None:
        expired = set()
        if self.max_keep_ckpts > 0 and step not in self.keep_ckpt_ids:
            expired = set(map(self._path, self.keep_ckpt_ids))
            self.keep_ckpt_ids.append(step)  # which pushes the oldest out
            expired -= set(map(self._path, self.keep_ckpt_ids))
            runner.message_hub.update_info("keep_ckpt_ids", list(self.keep_ckpt_ids))
        self.last_ckpt = str(path := self._path(step))
        runner.message_hub.update_info("last_ckpt", self.last_ckpt)
        runner.save_checkpoint(
            str(path.parent),
            path.name,
            save_optimizer=self.save_optimizer,
            save_param_scheduler=self.save_param_scheduler,
            meta=meta,
            by_epoch=self.by_epoch,
        )
        if is_main_process():
            with drafted(Path(runner.work_dir, "last_checkpoint")) as draft:
                draft.write_text(self.last_ckpt)
            for old in expired:
                old.unlink(missing_ok=True)

    def _save_best_checkpoint(self, runner: Runner, metrics: dict) -> None:
        if not self.save_best:
            return
        outdone: list[str] = []
        self.file_backend.remove = outdone.append  # mmengine would delete them first
        try:
            super()._save_best_checkpoint(runner, metrics)
        finally:
            del self.file_backend.remove
        best = getattr(self, "best_ckpt_path_dict", {}).values() or [self.best_ckpt_path]
        for path in set(outdone) - set(best):
            Path(path).unlink()


@master_only
def _save_whole(
    runner: Runner, earlier: EarlierRun, out_dir: str, filename: str, **settings: Any
) -> None:
    if not all(weight.isfinite().all() for weight in runner.model.parameters()):
        raise FloatingPointError(f"the weights are not finite, so {filename} was not saved")
    earlier.set_aside()
    with drafted(Path(out_dir, filename)) as draft:
        type(runner).save_checkpoint(runner, str(draft.parent), draft.name, **settings)
        with draft.open("ab") as file:  # on the disk, before an older one is deleted
            os.fsync(file)
