"""A new run in a used folder overwrites no checkpoint."""

from itertools import count
from logging import WARNING
from pathlib import Path

from mmengine.dist import is_main_process
from mmengine.logging import print_log
from mmengine.runner import Runner

# The pointer goes first, so that it never names a file that has left.
_RESULTS = (
    *("last_checkpoint", "best.pth", "training.png"),
    *(f"{best}{unit}_*.pth" for best in ("", "best_*_") for unit in ("epoch", "iter")),
)


class EarlierRun:
    """What a run that is not resumed finds in `folder` as it starts."""

    def __init__(self, runner: Runner, folder: str, *more_patterns: str) -> None:
        patterns = (*_RESULTS, *more_patterns) if is_main_process() and not runner._resume else ()
        self._folder = Path(folder)
        files = (file for pattern in patterns for file in self._folder.glob(pattern))
        self._written = {file: file.stat().st_mtime_ns for file in files if file.is_file()}

    def set_aside(self) -> None:
        """Call this before saving, and no sooner: until then, the earlier run can be resumed."""
        written, self._written = self._written, {}
        if files := [f for f in written if f.exists() and f.stat().st_mtime_ns == written[f]]:
            names = (self._folder / f"earlier_run_{number}" for number in count(1))
            (archive := next(name for name in names if not name.exists())).mkdir()
            for file in files:
                file.rename(archive / file.name)
            print_log(f"An earlier run's checkpoints are now in {archive}", "current", WARNING)
