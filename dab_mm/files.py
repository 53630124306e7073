"""Writing files that appear whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

DRAFT_PREFIX = ".draft-"


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A place to write to, which becomes `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=DRAFT_PREFIX, dir=path.parent) as folder:
        try:
            yield (draft := Path(folder, path.name))
        except OSError as error:
            if error.errno and not error.filename:  # a full disk names no file
                error.filename = str(path)
            raise
        draft.replace(path)
