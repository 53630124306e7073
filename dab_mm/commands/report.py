"""The report on a detector's mistakes: a page, its pictures, and its figures as JSON."""

import json
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from jinja2 import Template

from dab_mm.data.coco_file import CocoFile
from dab_mm.data.images import read_image, write_image
from dab_mm.errors import InputError
from dab_mm.evaluation.diagnosis import Curves, Diagnosis
from dab_mm.evaluation.joining import HIT_IOU
from dab_mm.evaluation.report import remarks
from dab_mm.outputs import Outputs
from dab_mm.visualization import mistakes

PAGE = "index.html"
_FILES = dict(page=PAGE, figures="report.json", curves="curves.png", confusion="confusion.png")
_PICTURES = [f"worst_{place:02}.jpg" for place in range(1, 13)]
_NUM_CONFUSIONS = 10


class Report:
    """The report's files, in a `folder` of `outputs`. Any that is in the way is refused at once."""

    def __init__(self, outputs: Outputs, folder: str = "") -> None:
        self._outputs = outputs
        self._names = {n: str(PurePosixPath(folder, n)) for n in (*_FILES.values(), *_PICTURES)}
        outputs.claim(*self._names.values())
        self.page = outputs.folder / self._names[PAGE]

    def write(
        self,
        diagnosis: Diagnosis,
        subject: str | Path,
        truth: CocoFile,
        path_of: Callable[[Any], Path],
    ) -> None:
        """`subject` is what was scored, and `path_of` tells where the image of an id lies.

        Images that can't be read are counted in the notes of the diagnosis's scores.
        """
        for name in self._names.values():
            self._outputs.remove(name)
        figures = _figures(diagnosis, self._draw_worst(diagnosis, truth, path_of))
        with self._writing("curves") as draft:
            mistakes.plot_curves(diagnosis, draft)
        with self._writing("confusion") as draft:
            mistakes.plot_confusion(diagnosis, draft)
        with self._writing("figures") as draft:
            draft.write_text(json.dumps(figures))
        with self._writing("page") as draft:
            page = _page(diagnosis, figures["images"], subject, truth.path)
            draft.write_text(page, "utf-8", "replace")

    def _writing(self, kind: str) -> Any:
        return self._outputs.writing(self._names[_FILES[kind]])

    def _draw_worst(
        self, diagnosis: Diagnosis, truth: CocoFile, path_of: Callable[[Any], Path]
    ) -> dict[Any, str]:
        """The picture of each image that could be drawn, by its id."""
        pictures, faults = {}, []
        for name, image in zip(_PICTURES, diagnosis.faulty_images, strict=False):
            try:
                pixels = read_image(path_of(image.id), truth.image_size(image.id))
            except InputError as error:
                faults.append(error)
                continue
            with self._outputs.writing(self._names[name]) as draft:
                write_image(draft, mistakes.draw_mistakes(pixels, image.rank, diagnosis))
            pictures[image.id] = name
        if faults:
            note = f"{len(faults)} of the worst images could not be drawn, such as {faults[0]}"
            diagnosis.scores["notes"].append(note)
        return pictures


def _figures(diagnosis: Diagnosis, pictures: dict[Any, str]) -> dict[str, Any]:
    classes = diagnosis.classes
    curves = dict(
        threshold=diagnosis.thresholds.tolist(),
        **_in_percent(diagnosis.curves),
        classes={classes[label]: _in_percent(c) for label, c in diagnosis.class_curves.items()},
    )
    images = [
        dict(file_name=file_name, FN=num_missed, FP=num_false, picture=pictures.get(id))
        for id, _, file_name, num_missed, num_false in diagnosis.faulty_images
    ]
    confusion = dict(classes=classes, matrix=diagnosis.confusion.tolist())
    return dict(diagnosis.scores, IoU=HIT_IOU, confusion=confusion, images=images, curves=curves)


def _in_percent(curves: Curves) -> dict[str, list[float]]:
    return {name: (100 * curve).round(3).tolist() for name, curve in curves.items()}


def _page(diagnosis: Diagnosis, images: list[dict], subject: str | Path, truth: str | Path) -> str:
    text = files("dab_mm.visualization").joinpath("report.html").read_text("utf-8")
    return Template(text, autoescape=True, trim_blocks=True).render(
        subject=subject,
        truth=truth,
        iou=HIT_IOU,
        scores=diagnosis.scores,
        remarks=remarks(diagnosis.scores),
        confusions=_commonest_confusions(diagnosis),
        numbered=_numbered_classes(diagnosis.classes),
        images=images,
        worst=images[: len(_PICTURES)],
        files=_FILES,
        colours=dict(hit=mistakes.HIT, missed=mistakes.MISSED, false=mistakes.FALSE),
    )


def _numbered_classes(classes: list[str]) -> dict[int, str]:
    """Those that the pictures can only show by number."""
    return {n: name for n, name in enumerate(classes) if mistakes.caption(classes, n) == f"#{n}"}


def _commonest_confusions(diagnosis: Diagnosis) -> list[tuple[str, str, int]]:
    """The true class, the detected class and the count."""
    classes, matrix = diagnosis.classes, diagnosis.confusion[:-1, :-1]
    cells = [(classes[i], classes[j], matrix[i, j]) for i, j in np.argwhere(matrix) if i != j]
    return sorted(cells, key=lambda cell: -cell[2])[:_NUM_CONFUSIONS]
