"""The one owner of outputs. Every file that dab-mm writes for a user goes through `Outputs`.

A hidden record in the output folder holds a digest of each file written there, and of the inputs
that it was made from. A file may be replaced only if both still match, so a result that the user
has edited is the user's. Without the record, every file is.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

from dab_mm.errors import InputError

RECORD = ".dab-mm-outputs"
DRAFT_PREFIX = ".dab-mm-draft-"


class Outputs:
    """The files that a command makes from `inputs`, by their names relative to `folder`."""

    def __init__(self, folder: str | Path, *inputs: str | Path) -> None:
        self.folder = Path(folder)
        places = sorted({_place(source, self.folder) for source in inputs})
        self._origin = sha256(json.dumps(places).encode()).hexdigest()[:16]
        self._record = _read_record(self.folder)

    def owns(self, name: str) -> bool:
        """Whether the file is as dab-mm wrote it, from these inputs."""
        return self._origin in self._origins_of(name)

    def is_output(self, name: str) -> bool:
        """Whether the file is as dab-mm wrote it, from any inputs."""
        return bool(self._origins_of(name))

    def owned(self) -> list[str]:
        return list(filter(self.owns, self._record))

    def is_free(self, name: str) -> bool:
        return not os.path.lexists(self.folder / name) or self.owns(name)

    def claim(self, *names: str) -> None:
        """Refuse, before any work is done, to write files that would replace someone else's."""
        for name in names:
            if self.is_free(name):
                continue
            cause = (
                "dab-mm made it from another input"
                if self.is_output(name)
                else "dab-mm didn't write it, or it was changed since"
            )
            raise InputError(
                f"{self.folder / name}: is not replaced, because {cause}. "
                "Move it away, or write to another place"
            )

    def free_stem(self, stem: str, *endings: str) -> str:
        """`stem`, or else the first of ``stem_2``, ``stem_3``... that is free with every ending."""
        stems = chain([stem], (f"{stem}_{number}" for number in count(2)))
        return next(s for s in stems if all(self.is_free(s + ending) for ending in endings))

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A draft to write to. If the block ends without an error, it becomes the file, whole."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with TemporaryDirectory(prefix=DRAFT_PREFIX, dir=path.parent) as drafts:
                draft = Path(drafts, path.name)
                yield draft
                self.claim(name)
                self._note(name, _digest(draft))  # first, so that a kill leaves no unknown file
                draft.replace(path)
        except OSError as error:
            if error.errno and not error.filename:  # a full disk names no file
                error.filename = str(path)
            raise

    def adopt(self, name: str) -> None:
        """Record a file that dab-mm is known to have written, and has not recorded here."""
        self._note(name, _digest(self.folder / name))

    def remove(self, name: str) -> None:
        """Delete the file if it is ours, from these inputs."""
        if self.owns(name):
            (self.folder / name).unlink()

    def _origins_of(self, name: str) -> set[str]:
        path = self.folder / name
        if name not in self._record or path.is_symlink() or not path.is_file():
            return set()
        found = _digest(path)
        return {origin for digest, origin in self._record[name] if digest == found}

    def _note(self, name: str, digest: str) -> None:
        if (digest, self._origin) not in self._record.get(name, ()):
            with (self.folder / RECORD).open("a") as record:
                record.write("\n" + json.dumps([name, digest, self._origin]))
            self._record.setdefault(name, set()).add((digest, self._origin))


def _place(source: str | Path, folder: Path) -> str:
    """A path relative to `folder`, so that the two can move together; or an address as it is."""
    if not Path(source).exists():
        return str(source)
    with suppress(ValueError):  # on Windows, another drive
        return os.path.relpath(Path(source).resolve(), folder.resolve())
    return str(Path(source).resolve())


def _read_record(folder: Path) -> dict[str, set[tuple[str, str]]]:
    record: dict[str, set[tuple[str, str]]] = {}
    lines = (folder / RECORD).read_bytes().splitlines() if (folder / RECORD).is_file() else []
    for line in lines:
        with suppress(ValueError):  # a kill or a full disk can cut a line short
            name, digest, origin = json.loads(line)
            record.setdefault(name, set()).add((digest, origin))
    return record


def _digest(path: Path) -> str:
    digest = sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()[:32]
