"""A training run's folder: its lock, its latest checkpoint, and what earlier runs left in it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from logging import WARNING
from pathlib import Path

from filelock import FileLock, Timeout
from mmengine import Config
from mmengine.logging import print_log

from dab_mm.checkpoints import native
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.errors import InputError
from dab_mm.outputs import Outputs

BEST, PLOT, POINTER, REPORT = "best.pth", "training.png", "last_checkpoint", "report"
_LOCK = ".dab-mm-lock"
_RUNS_CHECKPOINT = re.compile(r"(best_.+_)?(epoch|iter)_\d+\.pth")


class WorkFolder:
    """Every file of a run is written through it. Paths in it are relative, so that it can move.

    Before a new run first saves, an earlier run's files go to ``earlier_run_N/``. Until then,
    that run can still be resumed.

    Args:
        path: The folder.
        cfg: The run's config, of which the folder keeps a copy.
        checkpoint_dir: Where checkpoints go, which is the folder unless the config names another.
    """

    def __init__(self, path: Path, cfg: Config, checkpoint_dir: Path) -> None:
        self.path, self._cfg, self.checkpoint_dir = path, cfg, checkpoint_dir
        self.outputs = Outputs(path, "dab-mm train")
        self._lock = FileLock(path / _LOCK)
        self.continues = self._has_begun = False

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            lock = self._lock.acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"{self.path}: another run is training in it. Give this one its own --work-dir"
            ) from None
        with lock:
            for folder in {self.path, self.checkpoint_dir}:
                self.outputs.remove_drafts(folder)
            yield

    def name_of(self, path: str | Path) -> str:
        return Path(os.path.relpath(path, self.path)).as_posix()

    def latest_checkpoint(self) -> Path | None:
        return latest_checkpoint(self.path, self.checkpoint_dir)

    def has_own_checkpoint(self) -> bool:
        """Whether the latest checkpoint is this run's, and not an earlier run's."""
        return (self.continues or self._has_begun) and self.latest_checkpoint() is not None

    def point_to(self, checkpoint: str | Path) -> None:
        with self.writing(POINTER) as draft:
            draft.write_text(self.name_of(checkpoint))

    def start(self, resumed: Path | None) -> None:
        """A run continues the folder's own only if it is `resumed` from the latest checkpoint."""
        latest = self.latest_checkpoint()
        self.continues = bool(resumed and latest and resumed.resolve() == latest.resolve())
        if latest and not self.outputs.owns(POINTER):
            self._adopt_run(latest)
        self.outputs.claim(POINTER)

    def save_config_if_unused(self) -> None:
        if self.latest_checkpoint() is None:
            self._begin()

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        self._begin()
        with self.outputs.writing(name) as draft:
            yield draft
            with draft.open("ab") as file:  # on the disk, before an older one is deleted
                os.fsync(file)

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            if not self.continues:
                self._set_earlier_run_aside()
            self._save_config()

    def _set_earlier_run_aside(self) -> None:
        # The pointer goes first, so that it never names a file that has left.
        names = sorted(self.outputs.owned(), key=lambda name: name != POINTER)
        if all(name.endswith(".py") for name in names):  # it ended before it saved
            return
        # A checkpoint stays on its disk, which may be another. A report's folder moves whole.
        homes = {n: self.path if n.startswith(REPORT) else (self.path / n).parent for n in names}
        archives = (f"earlier_run_{number}" for number in count(1))
        archive = next(a for a in archives if not any((h / a).exists() for h in homes.values()))
        for name, home in homes.items():
            target = home / archive / (self.path / name).relative_to(home)
            target.parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(target)
        print_log(f"An earlier run's files are now in {self.path / archive}", "current", WARNING)

    def _save_config(self) -> None:
        stem, text = Path(self._cfg.filename or "config").stem, self._cfg.pretty_text
        if _holds(self.path / f"{stem}.py", text):
            return
        free_stem = self.outputs.free_stem(stem, ".py")
        with self.outputs.writing(f"{free_stem}.py") as draft:
            draft.write_text(text, "utf-8")
        if free_stem != stem:
            notice = f"{self.path / stem}.py is yours, so the run's config is {free_stem}.py"
            print_log(notice, "current")

    def _adopt_run(self, latest: Path) -> None:
        """Record a run's files, where it kept no record or was copied without it."""
        meta = _meta_of(latest)
        if native.KEY not in meta:
            return
        files = [latest, *(path for path in self.path.glob("*.py") if _holds(path, meta["cfg"]))]
        files += [path for path in latest.parent.iterdir() if _RUNS_CHECKPOINT.fullmatch(path.name)]
        best_config = _meta_of(self.path / BEST).get(native.KEY, {}).get("config", {})
        if best_config and _is_same_run(best_config, meta[native.KEY]["config"]):
            files += [self.path / BEST, self.path / PLOT]
        for file in filter(Path.is_file, [*files, self.path / POINTER]):
            self.outputs.adopt(self.name_of(file))


def latest_checkpoint(folder: Path, checkpoint_dir: Path) -> Path | None:
    if not (folder / POINTER).is_file():
        return None
    named = Path((folder / POINTER).read_text(errors="replace").strip())
    # An absolute path, as mmengine writes it, is of wherever the folder was then.
    return checkpoint_dir / named.name if named.is_absolute() else folder / named


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_text("utf-8", "replace") == text


def _meta_of(path: Path) -> dict:
    try:
        return read_checkpoint(path).contents.get("meta", {})
    except InputError:
        return {}


def _is_same_run(config: dict, other: dict) -> bool:
    """The folder itself may have been named in another way, or moved, between the two."""
    return all(config.get(key) == other.get(key) for key in ("model", "train_dataloader"))
