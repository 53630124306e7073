"""What `Detector` and `Tracker` return."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from dab_mm.visualization.boxes import draw_detections
from dab_mm.visualization.heatmaps import explain_frame
from dab_mm.visualization.tracks import TrackPainter

if TYPE_CHECKING:
    import supervision

    from dab_mm.association.frames import Frame  # a detector starts without SciPy

PICTURE_SCORE_THR = 0.3  # for a checkpoint that stores none
_SIDES = ("left", "top", "right", "bottom")

Self = TypeVar("Self", bound="_Objects")


class _Objects:
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    _columns: ClassVar[tuple[str, ...]] = ("boxes", "scores", "labels")  # have a row an object

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self: Self, selection: Any) -> Self:
        """Those that a mask [N], indices or a slice select, as in ``found[found.scores > 0.5]``."""
        if isinstance(selection, bool):  # what comparing the list `names` with a name gives
            raise TypeError("select with a mask, such as np.isin(found.names, ['cat'])")
        indices = np.atleast_1d(np.arange(len(self))[selection])
        columns = {name: getattr(self, name)[indices] for name in self._columns}
        return replace(self, **columns)  # type: ignore[type-var]

    @property
    def names(self) -> list[str]:
        """Each object's class name."""
        return [self.classes[label] for label in self.labels]

    def to_rows(self) -> list[dict[str, Any]]:
        """A dict of plain values for each object, for `pandas.DataFrame` or `json.dumps`."""
        columns = self.names, self.labels.tolist(), self.scores.tolist(), self.boxes.tolist()
        return [
            dict(name=name, label=label, score=score, **dict(zip(_SIDES, box, strict=True)))
            for name, label, score, box in zip(*columns, strict=True)
        ]

    def to_supervision(self) -> "supervision.Detections":
        """A copy for the supervision package, which you install yourself."""
        import supervision

        return supervision.Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.labels.copy(),
            data={"class_name": np.array(self.names, str)},
        )


@dataclass(frozen=True, eq=False)
class Detections(_Objects):
    """The N objects found in one image, the best first."""

    boxes: np.ndarray  # [N, 4]: left, top, right, bottom, in the image's pixels
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N]: indices into `classes`
    classes: tuple[str, ...] = field(repr=False)
    image: np.ndarray = field(repr=False)  # [H, W, 3], BGR
    picture_thr: float = field(default=PICTURE_SCORE_THR, repr=False)  # the checkpoint's, if any

    def plot(self, score_thr: float | None = None) -> np.ndarray:
        """A BGR copy of the image, with the boxes of at least this score, or else `picture_thr`."""
        shown = self[self.scores >= (self.picture_thr if score_thr is None else score_thr)]
        return draw_detections(self.image, shown.boxes, shown.scores, shown.labels, self.classes)


@dataclass(frozen=True, eq=False)
class Tracks(_Objects):
    """The N objects tracked in one frame."""

    boxes: np.ndarray  # [N, 4]: left, top, right, bottom, in the frame's pixels
    ids: np.ndarray  # [N], from 1
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N]: indices into `classes`
    classes: tuple[str, ...] = field(repr=False)
    image: np.ndarray = field(repr=False)  # [H, W, 3], BGR
    frame: "Frame" = field(repr=False)  # all that the tracker was given, such as every detection
    _columns = (*_Objects._columns, "ids")

    def to_rows(self) -> list[dict[str, Any]]:
        rows = zip(self.ids.tolist(), super().to_rows(), strict=True)
        return [dict(id=id, **row) for id, row in rows]

    def to_supervision(self) -> "supervision.Detections":
        return replace(super().to_supervision(), tracker_id=self.ids.copy())

    def plot(self) -> np.ndarray:
        """A BGR copy of the frame, with the boxes and their ids."""
        return TrackPainter(self.classes).paint(self.image, self.boxes, self.ids, self.labels)

    def explain(self) -> np.ndarray:
        """A BGR picture of TransCenter's heatmap and displacements."""
        return explain_frame(self.image, self.frame)
