"""``dab-mm export --int8``: quantising a model, and scoring it beside the original."""

from collections.abc import Iterator
from contextlib import contextmanager
from logging import WARNING
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from terminaltables import AsciiTable
from tqdm import tqdm

from dab_mm.commands.int8_data import Int8Data, choose_data
from dab_mm.compat.onnx_packages import require_export_packages
from dab_mm.data.images import read_image
from dab_mm.errors import InputError, some_of
from dab_mm.evaluation.report import remarks
from dab_mm.exported.reading import is_export
from dab_mm.log import log
from dab_mm.outputs import Outputs

LARGE_LOSS = 1.0  # in points of AP or HOTA
_COLUMNS = ("AP", "AP50", "AP75", "HOTA", "MOTA", "IDF1")


class Comparison(NamedTuple):
    """The scores are as ``dab-mm eval`` reports them."""

    original: dict[str, Any]
    int8: dict[str, Any]
    data: Int8Data
    num_convolutions: int

    def __str__(self) -> str:
        columns = [name for name in _COLUMNS if name in self.original]
        rows = [
            [label, *(f"{scores[name]:.1f}" for name in columns)]
            for label, scores in (("original", self.original), ("int8", self.int8))
        ]
        table = AsciiTable([["scores in %", *columns], *rows])
        table.justify_columns = dict.fromkeys(range(1, len(columns) + 1), "right")
        lines = [self._method(), table.table, *remarks(self.int8), self._verdict(columns[0])]
        return "\n".join(lines)

    def _method(self) -> str:
        data = self.data
        of_all = f" of {data.num_scorable}" if data.num_scored < data.num_scorable else ""
        return (
            f"{self.num_convolutions} convolutions are in int8. They were calibrated on "
            f"{len(data.calibration)} images, and scored on {data.num_scored}{of_all} others."
        )

    def _verdict(self, metric: str) -> str:
        loss = self.original[metric] - self.int8[metric]
        if loss > LARGE_LOSS:
            return (
                f"Warning: int8 loses {loss:.1f} points of {metric}, which is a large loss. "
                "Export without --int8 to keep the original's accuracy."
            )
        return f"int8 changes {metric} by {-loss:+.1f} points."


def export_int8(checkpoint: str, out: Path, data: Path, config: str | None = None) -> Comparison:
    """`checkpoint` may be a float32 export. What can be refused is refused before exporting."""
    require_export_packages()
    from dab_mm.exported.int8 import quantise  # it imports those packages

    with Outputs(out.parent, checkpoint, keep=[checkpoint]).writing(out.name) as draft:
        chosen = choose_data(data)
        chosen = chosen._replace(calibration=_readable(chosen.calibration, data))
        original = chosen.score(checkpoint, config)
        images = map(read_image, tqdm(chosen.calibration, unit="image", leave=False, disable=None))
        with _as_export(checkpoint, config) as source:
            num_convolutions = quantise(source, draft, images)
        return Comparison(original, chosen.score(str(draft), None), chosen, num_convolutions)


def _readable(images: list[Path], data: Path) -> list[Path]:
    readable, faults = [], []
    for path in images:
        try:
            read_image(path)
        except InputError as error:
            faults.append(str(error))
        else:
            readable.append(path)
    if not readable:
        raise InputError(f"{data}: has no readable image to calibrate on. {some_of(faults, 1)}")
    if faults:
        log(f"{len(faults)} images to calibrate on can't be read, such as {faults[0]}", WARNING)
    return readable


@contextmanager
def _as_export(checkpoint: str, config: str | None) -> Iterator[Path]:
    """The checkpoint as a float32 export. The block's errors name the checkpoint, not that file."""
    if is_export(checkpoint):
        yield Path(checkpoint).expanduser()
        return
    from dab_mm.commands.export import export  # only this needs PyTorch

    with TemporaryDirectory() as folder:
        path = Path(folder, "float32.onnx")
        export(checkpoint, path, config)
        try:
            yield path
        except InputError as error:
            raise InputError(str(error).replace(str(path), checkpoint)) from error
