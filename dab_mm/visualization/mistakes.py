"""Pictures of a `Diagnosis`: its curves, its confusion matrix, and an image's mistakes."""

from pathlib import Path

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from dab_mm.evaluation.coco_scores import BOX, IMAGE, LABEL, SCORE
from dab_mm.evaluation.diagnosis import Diagnosis
from dab_mm.visualization.boxes import as_pixels, draw_box, draw_tag
from dab_mm.visualization.lettering import class_caption, font_with

# BGR, from Okabe and Ito's palette, which colour-blind readers can tell apart.
HIT, MISSED, FALSE = (233, 180, 86), (66, 228, 240), (60, 94, 255)
PICTURE_SIDE = 960
MAX_TAGS = 40  # more would hide the picture
MAX_COLOURED_CURVES, MAX_MATRIX_CLASSES, MAX_NAME_LENGTH = 10, 25, 28
_TAG_SIZE, _TAG_HEIGHT, _DPI = 1.3, 19, 110


def draw_mistakes(image: np.ndarray, rank: int, diagnosis: Diagnosis) -> np.ndarray:
    """The BGR image of this rank at a fixed size, with its hits, misses and false boxes."""
    scale = PICTURE_SIDE / max(image.shape[:2])
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    height, width = (max(round(scale * side), 1) for side in image.shape[:2])
    picture = cv2.resize(image, (width, height), interpolation=interpolation)
    matching = diagnosis.matching
    hits, missed, false = (
        rows[rows[:, IMAGE] == rank] for rows in (matching.hits, matching.missed, matching.false)
    )
    if len(missed) + len(false) <= MAX_TAGS:
        # A miss and a false box often coincide, so one has its tag below, and the other above.
        for row in missed:
            left, _, _, bottom = as_pixels(scale * _corners(row))
            text = f"missed {caption(diagnosis.classes, int(row[LABEL]))}"
            draw_tag(
                picture, text, left, min(bottom + _TAG_HEIGHT, len(picture)), MISSED, _TAG_SIZE
            )
        for row in false:
            left, top, _, _ = as_pixels(scale * _corners(row))
            text = f"{caption(diagnosis.classes, int(row[LABEL]))} {row[SCORE]:.2f}"
            draw_tag(picture, text, left, top, FALSE, _TAG_SIZE)
    for rows, colour in ((hits, HIT), (missed, MISSED), (false, FALSE)):
        for row in rows:  # after all tags, which would hide small boxes
            draw_box(picture, scale * _corners(row), colour)
    return picture


def _corners(row: np.ndarray) -> np.ndarray:
    left, top, width, height = row[BOX]
    return np.array([left, top, left + width, top + height])


def plot_curves(diagnosis: Diagnosis, path: Path) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    by_threshold, f1_by_class, by_recall = figure.subplots(1, 3)
    thresholds, score_thr = diagnosis.thresholds, diagnosis.scores["threshold"]
    for name, style in (("precision", "k--"), ("recall", "k:"), ("F1", "k-")):
        by_threshold.plot(thresholds, 100 * diagnosis.curves[name], style, label=name)
    for axes in (by_threshold, f1_by_class):
        axes.axvline(score_thr, color="grey", linewidth=1, label=f"threshold {score_thr:.3f}")
    by_threshold.legend(fontsize="small")
    by_threshold.set(title="All classes, in %", xlabel="Score threshold")
    f1_by_class.set(title="F1 by class, in %", xlabel="Score threshold")
    by_recall.set(title="Precision at IoU 0.5, in %", xlabel="Recall, in %", xlim=(0, 100))

    sizes = diagnosis.confusion.sum(1)
    labels = sorted(diagnosis.class_curves, key=lambda label: -sizes[label])
    _plot_classes(f1_by_class, thresholds, "F1", labels, diagnosis)
    recalls = np.linspace(0, 100, len(diagnosis.curves["precision_by_recall"]))
    _plot_classes(by_recall, recalls, "precision_by_recall", labels, diagnosis)
    legend = by_recall.legend(loc="upper left", bbox_to_anchor=(1.02, 1), fontsize="small")
    for text, label in zip(legend.get_texts(), labels[:MAX_COLOURED_CURVES], strict=False):
        _write_class(text, label, diagnosis.classes)
    for axes in figure.axes:
        axes.set_ylim(0, 102)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=_DPI)


def _plot_classes(
    axes: Axes, x: np.ndarray, name: str, labels: list[int], diagnosis: Diagnosis
) -> None:
    """The first classes in colour, any others in grey behind them, and all together in black."""
    curves = [100 * diagnosis.class_curves[label][name] for label in labels]
    for index, curve in enumerate(curves[:MAX_COLOURED_CURVES]):
        axes.plot(x, curve, linewidth=1.2, label=f"class {index}")
    if others := curves[MAX_COLOURED_CURVES:]:
        lines = axes.plot(x, np.transpose(others), color="0.85", linewidth=0.6, zorder=1)
        lines[0].set_label(f"{len(others)} more")
    if len(curves) > 1:
        axes.plot(x, 100 * diagnosis.curves[name], "k", linewidth=2, label="all")


def plot_confusion(diagnosis: Diagnosis, path: Path) -> None:
    """Of many classes, those with the most mistakes. A cell is shaded by its share of its row."""
    matrix = diagnosis.confusion
    totals = (matrix.sum(0) + matrix.sum(1))[:-1]
    mistakes = totals - 2 * matrix.diagonal()[:-1]
    present = np.flatnonzero(totals).tolist()
    labels = sorted(sorted(present, key=lambda label: -mistakes[label])[:MAX_MATRIX_CLASSES])
    indices = np.array([*labels, -1])
    shown = np.ix_(indices, indices)
    shares = (matrix / matrix.sum(1, keepdims=True).clip(1))[shown]

    side = 3.5 + 0.3 * len(labels)
    figure = Figure(figsize=(side + 0.5, side), layout="constrained")
    axes = figure.subplots()
    ticks = range(len(labels) + 1)
    axes.pcolormesh(ticks, ticks, shares, cmap="Blues", vmin=0, vmax=1, ec="0.9", lw=0.5)
    axes.invert_yaxis()
    for (row, column), count in np.ndenumerate(matrix[shown]):
        if count:
            colour = "white" if shares[row, column] > 0.6 else "black"
            size = 10 if len(labels) < 8 else 7
            axes.text(column, row, str(count), color=colour, size=size, ha="center", va="center")
    blanks = [""] * len(labels)
    axes.set_xticks(ticks, [*blanks, "(missed)"], rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(ticks, [*blanks, "(nothing)"])
    for axis in (axes.xaxis, axes.yaxis):
        _name_ticks(axis, labels, diagnosis.classes)
    axes.set(xlabel="Detected as", ylabel="Truth")
    if len(labels) < len(present):
        axes.set_title(f"The {len(labels)} of {len(present)} classes with the most mistakes")
    figure.savefig(path, dpi=_DPI)


def _name_ticks(axis: Axis, labels: list[int], classes: list[str]) -> None:
    texts = axis.get_ticklabels()
    for text, label in zip(texts, labels, strict=False):
        _write_class(text, label, classes)
    axis.set_ticklabels([text.get_text() for text in texts])  # or drawing would blank them again


def _write_class(text: Text, label: int, classes: list[str]) -> None:
    """Letter for letter, and never as a formula."""
    name = caption(classes, label)
    if not name.isascii():
        text.set_fontproperties(FontProperties(fname=font_with(name), size=text.get_fontsize()))
    text.set(text=name, parse_math=False)


def caption(classes: list[str], label: int) -> str:
    """A class's name in these pictures, or ``#LABEL`` if no one font has its letters."""
    name, half = " ".join(classes[label].split()), MAX_NAME_LENGTH // 2 - 2
    if len(name) > MAX_NAME_LENGTH:  # long names often differ only at one end
        name = f"{name[:half]}...{name[-half:]}"
    name = class_caption(name, label)
    return name if name.isascii() or font_with(name) else f"#{label}"
