"""What a command has to say when it ends."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from dab_mm.errors import InputError
from dab_mm.inference.resizing import Size
from dab_mm.inference.tiles import Tiling


class Outcome(NamedTuple):
    summary: str
    written: Sequence[Path]
    faults: Sequence[BaseException]  # what went wrong on the way, Ctrl-C included


def fault_of(subject: object, error: Exception) -> InputError:
    """A message to keep for later. The error itself would keep the images of its traceback."""
    cause = str(error) or type(error).__name__
    return InputError(cause if str(subject) in cause else f"{subject}: {cause}")


def skipped_line(causes: Iterable[str]) -> str:
    """A line to add to a summary, from the cause for each thing that was skipped."""
    counts = [f"{count} {cause}" for cause, count in Counter(causes).most_common()]
    return f"\nSkipped: {'; '.join(counts)}." if counts else ""


def size_lines(tiling: Tiling, sizes: Counter[Size], kind: str) -> str:
    """Lines to add to a summary, from the number of images, or frames, of each size."""
    lines = ""
    if tiling.tile_size:
        num_cut = sum(count for size, count in sizes.items() if tiling.cuts(size))
        lines += "\n{} larger than a tile of {}x{}: {}.".format(kind, *tiling.tile_size, num_cut)
    if num_shrunk := sum(count for size, count in sizes.items() if tiling.shrinks_too_far(size)):
        tiles = "a smaller --tile" if tiling.tile_size else "--tile with a detector"
        lines += (
            f"\n{kind} shrunk far more than the model's training images were: {num_shrunk}. "
            f"Small objects may be missed, so try {tiles}, or a larger --short-side."
        )
    return lines


def renamed_line(folder: Path, wanted: str, chosen: str) -> str:
    """A line to add to a summary, if outputs had to take another name."""
    if wanted == chosen:
        return ""
    return f"\nThe name {chosen} is used, because other files in {folder} are named {wanted}."
