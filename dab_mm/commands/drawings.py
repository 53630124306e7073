"""A command's pictures and videos, which never cost it its results."""

import errno
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from dab_mm.commands.outcome import fault_of
from dab_mm.data.images import write_image
from dab_mm.data.video import video_writer
from dab_mm.errors import InputError
from dab_mm.outputs import Outputs

Result = TypeVar("Result")
Draw = Callable[[], np.ndarray]
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class _Video(NamedTuple):
    draft: Path
    write: Callable[[np.ndarray, float | None], None]
    closer: ExitStack


class Drawings:
    """Writes pictures and videos, and notes in `faults` those that fail.

    Once the disk is full, nothing more is drawn. If the results then need room, unfinished videos
    and the latest drawings are deleted.
    """

    def __init__(self, outputs: Outputs, drafts: Path, is_live: bool = False) -> None:
        self.faults: list[InputError] = []
        self.written: list[str] = []
        self._outputs, self._is_live = outputs, is_live
        self._drafts = (drafts / f"drawing{number}" for number in count())
        self._videos: dict[str, _Video] = {}
        self._failed: set[str] = set()
        self._is_full = False

    def __enter__(self) -> "Drawings":
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self._videos):
            self._discard(name)

    def add_picture(self, name: str, draw: Draw) -> None:
        if not self._is_full:
            with self._attempt(name), self._outputs.writing(name) as draft:
                write_image(draft, draw())
            if name not in self._failed:
                self.written.append(name)

    def add_frame(
        self, name: str, frame_rate: float | None, draw: Draw, seconds: float | None = None
    ) -> None:
        if self._is_full or name in self._failed:
            return
        with self._attempt(name):
            if name not in self._videos:
                draft, closer = next(self._drafts).with_suffix(".mp4"), ExitStack()
                write = closer.enter_context(video_writer(draft, frame_rate, self._is_live))
                self._videos[name] = _Video(draft, write, closer)
            self._videos[name].write(draw(), seconds)

    def finish_videos(self, rename: Callable[[str], str] = str) -> None:
        for name in list(self._videos):
            with self._attempt(name):
                self._videos[name].closer.close()
                self._outputs.place(self._videos[name].draft, rename(name))
                del self._videos[name]
                self.written.append(rename(name))

    def open_results(self, draft: Path) -> IO[str]:
        """A text file to write, for which drawings give way on a full disk."""
        with_room = self.with_room

        class File(io.FileIO):
            def write(self, data: Any) -> int:
                write = super().write  # if it fails, it has written nothing
                return with_room(lambda: write(data))

        return io.TextIOWrapper(io.BufferedWriter(File(draft, "w")), "utf-8", newline="")

    def with_room(self, step: Callable[[], Result]) -> Result:
        """Repeat `step` for as long as it finds the disk full and a drawing can be deleted."""
        while True:
            try:
                return step()
            except OSError as error:
                if error.errno not in _DISK_FULL or not (self._videos or self.written):
                    raise
            self._note_full_disk()
            if self._videos:
                self._discard(next(iter(self._videos)))
            else:
                self._outputs.remove(self.written.pop())

    @contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._discard(name)
            if isinstance(error, OSError) and error.errno in _DISK_FULL:
                self._note_full_disk()
            else:
                self.faults.append(fault_of(f"{self._outputs.folder / name}: not written", error))

    def _discard(self, name: str) -> None:
        self._failed.add(name)
        if video := self._videos.pop(name, None):
            with suppress(Exception):  # it may fail as the writing did
                video.closer.close()
            video.draft.unlink(missing_ok=True)

    def _note_full_disk(self) -> None:
        if not self._is_full:
            cause = "the disk is full, so pictures or video are missing"
            self.faults.append(InputError(f"{self._outputs.folder}: {cause}"))
        self._is_full = True
