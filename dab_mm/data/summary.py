"""A table of a data set's boxes, by class and split."""

from collections import Counter
from collections.abc import Mapping, Sequence

from terminaltables import AsciiTable

from dab_mm.data.coco_file import CocoFile
from dab_mm.data.names import match_classes

# Numbers, so that no class's name can be taken for one of these rows.
_BOXES, _IGNORED, _OTHER, _EMPTY, _IMAGES, _BLANK = range(6)
_TOTALS = {
    _BOXES: "all boxes",
    _IGNORED: "ignored: crowd or difficult",
    _OTHER: "dropped: other classes",
    _EMPTY: "dropped: no width or height",
    _IMAGES: "images",
    _BLANK: "images without boxes",
}


def summary(splits: Mapping[str, Sequence[CocoFile]], classes: Sequence[str]) -> str:
    """`splits` has the labels of each column, and `classes` are those that are trained."""
    counts = [sum((_count(x, classes) for x in parts), Counter()) for parts in splits.values()]
    totals = [key for key in _TOTALS if key == _BOXES or any(count[key] for count in counts)]
    titles = {name: name for name in classes} | {key: _TOTALS[key] for key in totals}
    rows = [[title, *(count[key] for count in counts)] for key, title in titles.items()]
    table = AsciiTable([["boxes", *splits], *rows])
    table.justify_columns = dict.fromkeys(range(1, len(splits) + 1), "right")
    files = {str(labels.path): labels.format for parts in splits.values() for labels in parts}
    formats = " and ".join(dict.fromkeys(files.values()))
    return f"Found {formats} labels in {', '.join(files)}\n{table.table}"


def _count(labels: CocoFile, classes: Sequence[str]) -> Counter:
    names = match_classes(labels.class_names, {name: name for name in classes})
    wanted = [box for box in labels.anns.values() if box["category_id"] in names]
    boxes = [box for box in wanted if not box["iscrowd"]]
    counts: Counter = Counter(names[box["category_id"]] for box in boxes)
    counts[_BOXES] = len(boxes)
    counts[_IGNORED] = len(wanted) - len(boxes)
    counts[_OTHER] = len(labels.anns) - len(wanted)
    counts[_EMPTY] = sum(labels.empty_boxes[id] for id in labels.imgs)
    counts[_IMAGES] = len(labels.imgs)
    counts[_BLANK] = len(labels.imgs) - len({box["image_id"] for box in boxes})
    return counts
