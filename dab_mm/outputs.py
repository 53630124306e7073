"""The one owner of outputs. Every file that dab-mm writes for a user goes through `Outputs`.

A hidden record in the output folder holds a digest of each file written there, and of the inputs
that it was made from. A file may be replaced only if both still match, so a result that the user
has edited is the user's. Without the record, every file is.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import count
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from dab_mm.errors import InputError

RECORD = ".dab-mm-outputs"
DRAFT_PREFIX = ".dab-mm-draft-"
_SPARE_LINES = 100  # of the record, before those that no longer count are dropped


class Outputs:
    """The files that a command makes from `inputs`, by their names relative to `folder`.

    Args:
        folder: It is made when the first file is written.
        inputs: Paths, or any words that tell this run's files from those of other runs.
        keep: Other files that the run reads. They are never replaced, whoever wrote them.
    """

    def __init__(
        self, folder: str | Path, *inputs: str | Path, keep: Iterable[str | Path] = ()
    ) -> None:
        self.folder = Path(folder)
        places = sorted({_place(source, self.folder) for source in inputs})
        self._origin = sha256(json.dumps(places).encode()).hexdigest()[:16]
        self._kept = set(map(os.path.realpath, keep))
        self._record = _Record(self.folder / RECORD)

    def owns(self, name: str) -> bool:
        """Whether the file is as dab-mm wrote it, from these inputs."""
        return self._origin_of(name) == self._origin and not self._is_kept(name)

    def is_output(self, name: str) -> bool:
        """Whether the file is as dab-mm wrote it, from any inputs."""
        return self._origin_of(name) is not None

    def owned(self) -> list[str]:
        origins = self._record.origins
        return [n for n in origins if self._origin in origins[n].values() and self.owns(n)]

    def is_free(self, name: str) -> bool:
        return not os.path.lexists(self.folder / name) or self.owns(name)

    def claim(self, *names: str) -> None:
        """Refuse, before any work, files that can't be written or would replace someone else's."""
        for folder in {self.folder, *((self.folder / name).parent for name in names)}:
            _require_writable(folder)
        self._record.require_writable()
        for name in names:
            if not self._is_free_now(name):
                raise InputError(f"{self._refusal(name)}. Move it away, or write to another place")

    def claim_folder(self, name: str) -> None:
        """Refuse a folder that holds anything but these outputs."""
        self.claim(*self._files_in(name))
        _require_writable(self.folder / name)

    def free_stem(self, stem: str, *endings: str) -> str:
        """`stem`, or else the first of ``stem_2``, ``stem_3``... that is free with every ending."""
        return next(s for s in numbered(stem) if all(self._is_free_now(s + e) for e in endings))

    def free_folder(self, name: str) -> str:
        """`name`, or else the first of ``name_2``... that holds nothing but these outputs."""
        return next(n for n in numbered(name) if all(map(self.owns, self._files_in(n))))

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A draft to write to. If the block ends without an error, it becomes the file, whole."""
        self.claim(name)
        path = self.folder / name
        with _naming(path), _drafts_in(path.parent, self._origin) as drafts:
            yield drafts / path.name
            self.place(drafts / path.name, name)

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """A hidden folder for drafts. Those that the block doesn't `place` are deleted."""
        self.claim()
        with _naming(self.folder), _drafts_in(self.folder, self._origin) as drafts:
            yield drafts

    def place(self, draft: Path, name: str) -> None:
        """Make a finished draft the file. If the name was taken meanwhile, both are kept."""
        suffix = Path(name).suffix
        free_name = self.free_stem(name.removesuffix(suffix), suffix) + suffix
        (self.folder / free_name).parent.mkdir(parents=True, exist_ok=True)
        # Recorded first, so that a kill leaves no unknown file.
        self._record.add(free_name, digest_of(draft), self._origin)
        draft.replace(self.folder / free_name)
        if free_name != name:
            raise InputError(f"{self._refusal(name)}. The new one is {self.folder / free_name}")

    def adopt(self, name: str) -> None:
        """Record a file that dab-mm is known to have written, and has not recorded here."""
        self._record.add(name, digest_of(self.folder / name), self._origin)

    def remove(self, name: str) -> None:
        """Delete the file if it is ours, from these inputs."""
        if self.owns(name):
            (self.folder / name).unlink(missing_ok=True)

    def remove_folder(self, name: str) -> None:
        """Delete these outputs' files below `name`, and the folders that this leaves empty."""
        files = [file for file in self._record.origins if file.startswith(f"{name}/")]
        for file in filter(self.owns, files):
            (self.folder / file).unlink(missing_ok=True)
            with suppress(OSError):  # at the first that holds something
                for parent in Path(file).parents[:-1]:
                    (self.folder / parent).rmdir()

    def remove_drafts(self, folder: Path) -> None:
        """Delete what a killed run on these inputs left in `folder`. No such run may be alive."""
        for drafts in folder.glob(f"{DRAFT_PREFIX}{self._origin}*"):
            shutil.rmtree(drafts)

    def _origin_of(self, name: str) -> str | None:
        path = self.folder / name
        if name not in self._record.origins or path.is_symlink() or not path.is_file():
            return None
        try:
            return self._record.origins[name].get(digest_of(path))
        except OSError:  # what can't be read is not known to be ours
            return None

    def _is_kept(self, name: str) -> bool:
        return os.path.realpath(self.folder / name) in self._kept

    def _is_free_now(self, name: str) -> bool:
        """Another command may have written the file since the record was read."""
        self._record.refresh()
        return self.is_free(name)

    def _files_in(self, name: str) -> Iterator[str]:
        """But for hidden ones, such as file managers leave. A link counts as a file."""
        path = self.folder / name
        if path.is_dir() and not path.is_symlink():
            for entry in path.glob("[!.]*"):
                yield from self._files_in(str(PurePosixPath(name, entry.name)))
        elif os.path.lexists(path):
            yield name

    def _refusal(self, name: str) -> str:
        if self._is_kept(name):
            cause = "it is an input"
        elif self.is_output(name):
            cause = "dab-mm made it from another input"
        else:
            cause = "dab-mm didn't write it, or it was changed since"
        return f"{self.folder / name}: is not replaced, because {cause}"


class _Record:
    """A line of JSON for each file written. Lines are appended, so commands can share a folder."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.origins: dict[str, dict[str, str]] = {}  # by the file's name, and then by its digest
        self._first_line, self._bytes_read, self._num_lines = b"", 0, 0
        self._is_pruned = False
        self.refresh()

    def refresh(self) -> None:
        """Read the lines that are new."""
        with suppress(OSError), self._path.open("rb") as file:
            first_line, size = file.readline(), file.seek(0, os.SEEK_END)
            if first_line != self._first_line or size < self._bytes_read:  # it is another file
                self.origins, self._bytes_read, self._num_lines = {}, 0, 0
            self._first_line = first_line
            file.seek(self._bytes_read)
            for line in file:
                with suppress(ValueError, TypeError):  # a kill or a full disk can cut a line short
                    name, digest, origin = json.loads(line)
                    self._remember(name, digest, origin)
                    self._bytes_read = file.tell()

    def require_writable(self) -> None:
        path = self._path
        if os.path.lexists(path):
            is_record = path.is_file() and self._first_line[:2] in (b"", b"\n", b"# ")
            if path.is_symlink() or not is_record or not os.access(path, os.W_OK):
                raise InputError(f"{path}: dab-mm can't keep its record of outputs in this file")

    def add(self, name: str, digest: str, origin: str) -> None:
        if not self._is_pruned:
            self._prune()
        with self._path.open("a") as file:
            file.write(_line(name, digest, origin))
        self.refresh()

    def _remember(self, name: str, digest: str, origin: str) -> None:
        # The version before is kept too, because a kill can come before the file is replaced.
        before = list(self.origins.get(name, {}).items())[-1:]
        self.origins[name] = dict([*before, (digest, origin)])
        self._num_lines += 1

    def _prune(self) -> None:
        """Once most lines are of files that were replaced or deleted, drop those lines."""
        folder = self._path.parent
        present = {name for name in self.origins if os.path.lexists(folder / name)}
        if self._num_lines > 4 * len(present) + _SPARE_LINES:
            gone = self.origins.keys() - present
            with _drafts_in(folder) as drafts:
                self.refresh()
                with (drafts / RECORD).open("w") as file:
                    file.write(f"# {drafts.name}")  # a new first line, which readers notice
                    for name in self.origins.keys() - gone:
                        file.writelines(_line(name, *pair) for pair in self.origins[name].items())
                (drafts / RECORD).replace(self._path)
        self._is_pruned = True


def numbered(stem: str) -> Iterator[str]:
    """`stem`, ``stem_2``, ``stem_3``..."""
    yield stem
    yield from (f"{stem}_{number}" for number in count(2))


def _line(name: str, digest: str, origin: str) -> str:
    """It starts with the line break, so that a line that was cut short spoils no other."""
    return "\n" + json.dumps([name, digest, origin])


def _require_writable(folder: Path) -> None:
    existing = next(filter(os.path.lexists, [folder, *folder.parents]))
    if not existing.is_dir():
        raise InputError(f"{existing}: is not a folder, so nothing can be written in it")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{existing}: this folder can't be written to")


@contextmanager
def _drafts_in(folder: Path, origin: str = "") -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=DRAFT_PREFIX + origin, dir=folder) as drafts:
        yield Path(drafts)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The error of a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            with suppress(AttributeError):  # PyAV's can't be changed
                error.filename = str(path)
        raise


def _place(source: str | Path, folder: Path) -> str:
    """A path relative to `folder`, so that the two can move together. Other words stay as given."""
    if not Path(source).exists():
        return str(source)
    with suppress(ValueError):  # on Windows, another drive
        return os.path.relpath(os.path.realpath(source), os.path.realpath(folder))
    return os.path.realpath(source)


def digest_of(path: Path) -> str:
    digest = sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()[:32]
