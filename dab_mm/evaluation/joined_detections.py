"""Detections from a file, joined to a COCO file of ground truth."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from dab_mm.data.clip import require_pixels
from dab_mm.data.coco_file import CocoFile
from dab_mm.data.names import match_files, match_ids
from dab_mm.data.splits import held_out_note
from dab_mm.errors import InputError, some_of
from dab_mm.evaluation import joining
from dab_mm.evaluation.coco_scores import ranks
from dab_mm.evaluation.joining import MIN_AGREEMENT, RESULTS, TRUTH, Account, Boxes


class DetectionFile(NamedTuple):
    found: Boxes
    scores: np.ndarray
    files: dict[Any, str] | None  # by place, if the file names them
    class_names: dict[Any, str] | None
    sizes: dict[Any, tuple]


def joined_detections(path: Path, truth: CocoFile, account: Account) -> np.ndarray:
    """The rows that `coco_scores.run_coco_eval` takes, for the truth's classes by ascending id."""
    results = _read(path)
    try:
        images = _join_images(results, truth.whole, account)
        classes = _join_classes(results, images, truth.whole, account)
    except InputError as error:
        raise InputError(f"{path} doesn't fit {truth.path}: {error}") from error
    return joined_rows(results, images, classes, truth, account)


def joined_rows(
    results: DetectionFile, images: Mapping, classes: Mapping, truth: CocoFile, account: Account
) -> np.ndarray:
    """`images` and `classes` lead from the results' ids to the truth's. The rest is counted."""
    found = results.found
    trained_on = {place for place, id in images.items() if id not in truth.imgs}
    images = {place: id for place, id in images.items() if place not in trained_on}
    if truth.val_share:
        account.note(held_out_note(truth))
    places = Counter(found.places)
    unknown = places.keys() - images.keys() - trained_on
    account.totals[RESULTS] = places.total() - sum(places[place] for place in trained_on)
    cause = f"in {len(unknown)} images that the truth lacks: not scored"
    account.leave_out(RESULTS, sum(places[place] for place in unknown), cause)

    image_ranks = _ranks_of(found.places, images, truth.imgs)
    labels = _ranks_of(found.classes, classes, truth.cats)
    placed_classes = list(compress(found.classes, (image_ranks >= 0).tolist()))
    names = results.class_names or {}
    joining.count_classes(account, RESULTS, placed_classes, classes, names, "not scored")
    known = classes.values() if results.class_names else truth.cats
    count_truth(account, truth, set(images.values()), known, "counted as missed")
    rows = np.column_stack([image_ranks, found.boxes, results.scores, labels])
    return rows[(image_ranks >= 0) & (labels >= 0)]


def _ranks_of(keys: Sequence | np.ndarray, joined: Mapping, true_ids: Collection) -> np.ndarray:
    """For each of the results' `keys`, the rank of the true id that it is `joined` to, or -1."""
    true_ranks = ranks(true_ids)
    key_ranks = {key: true_ranks[id] for key, id in joined.items()}
    return np.array([key_ranks.get(key, -1) for key in keys], int)


def count_truth(
    account: Account, truth: CocoFile, images: Collection, classes: Collection, fate: str
) -> None:
    """Count the true boxes outside the results' `images` and `classes`. The latter meet `fate`."""
    account.totals[TRUTH] = len(truth.anns)
    placed = [box["category_id"] for box in truth.anns.values() if box["image_id"] in images]
    cause = f"in {len(truth.imgs) - len(images)} images without results: counted as missed"
    account.leave_out(TRUTH, len(truth.anns) - len(placed), cause)
    joining.count_classes(account, TRUTH, placed, classes, truth.class_names, fate)


def _read(path: Path) -> DetectionFile:
    try:
        contents = json.loads(path.read_bytes())
        results = _of_coco_file(contents) if isinstance(contents, dict) else _of_list(contents)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not a file of COCO detections: {error!r}") from error
    finite = np.isfinite(results.found.boxes).all(1) & np.isfinite(results.scores)
    if len(faulty := np.flatnonzero(~finite)):
        raise InputError(f"{path}: has numbers that are not finite in record {some_of(faulty + 1)}")
    require_pixels(results.found.boxes, path)
    return results


def _of_list(records: list[dict]) -> DetectionFile:
    """COCO's format for results. YOLO adds the name of each record's file."""
    has_names = bool(records) and all("file_name" in record for record in records)
    places = [record["file_name" if has_names else "image_id"] for record in records]
    classes = [record["category_id"] for record in records]
    boxes = np.array([record["bbox"] for record in records], float).reshape(len(records), 4)
    scores = np.array([record["score"] for record in records], float).reshape(len(records))
    if not all(isinstance(id, int | float | str) for id in {*places, *classes}):
        raise TypeError("an image_id or a category_id is neither a number nor text")
    files = {name: str(name) for name in places} if has_names else None
    return DetectionFile(Boxes(places, boxes, classes), scores, files, None, {})


def _of_coco_file(contents: dict[str, Any]) -> DetectionFile:
    images, records = contents["images"], contents["annotations"]
    files = {image["id"]: str(image["file_name"]) for image in images}
    names = {category["id"]: str(category["name"]) for category in contents["categories"]}
    if len(files) < len(images):
        raise ValueError("it has repeated image ids")
    for key, listed in (("image_id", files), ("category_id", names)):
        ids = match_ids({record[key] for record in records}, listed)
        for record in records:
            record[key] = ids[record[key]]
    plain = _of_list(records)
    found = plain.found._replace(places=[record["image_id"] for record in records])
    sizes = {image["id"]: (image.get("width"), image.get("height")) for image in images}
    return DetectionFile(found, plain.scores, files, names, sizes)


def _join_images(results: DetectionFile, truth: CocoFile, account: Account) -> dict:
    true_files = {id: image["file_name"] for id, image in truth.imgs.items()}
    if results.files is None:
        return _join_image_ids(results.found, truth, true_files, account)
    try:
        images = joining.join_files(results.files, true_files)
    except InputError:  # results for all splits may repeat a name, which its folder tells apart
        in_folder = {id: f"{truth.image_folder.name}/{name}" for id, name in true_files.items()}
        if not (images := match_files(results.files, in_folder)):
            raise
    for ours, true in images.items():
        names = results.files[ours], true_files[true]
        folders = {PureWindowsPath(name).parent.name.casefold() for name in names}
        if len(folders - {""}) > 1:
            account.note(
                "Files in different folders were joined, such as {} and {}.".format(*names)
            )
            break
    _require_same_sizes(results.sizes, truth, images)
    return images


def _require_same_sizes(sizes: Mapping[Any, tuple], truth: CocoFile, images: dict) -> None:
    differing = []
    for ours, true in images.items():
        image = truth.imgs[true]
        size, true_size = sizes.get(ours, (None,)), (image["width"], image["height"])
        known = all(isinstance(side, int | float) and side > 0 for side in (*size, *true_size))
        if known and size != true_size:
            differing.append(f"{image['file_name']} is {size}, but {true_size} in the truth")
    if 2 * len(differing) > len(images):
        raise InputError(f"{len(differing)} images differ in size: {differing[0]}")


def _join_image_ids(found: Boxes, truth: CocoFile, true_files: dict, account: Account) -> dict:
    """The ids are the truth's, or else the names of its files, as older YOLO versions write."""
    ids = dict.fromkeys(found.places)
    by_id = match_ids(ids, truth.imgs)
    try:
        # A stem may hold a dot, so it is also tried with a suffix to take off.
        spellings = ({id: f"{id}{suffix}" for id in ids} for suffix in ("", ".any"))
        by_name = max((match_files(names, true_files) for names in spellings), key=len)
    except InputError:
        if len(by_id) < len(ids):
            raise
        return by_id
    if len(by_id) < len(ids):
        are_text = not any(str(id).isdigit() for id in ids)
        are_names = len(by_name) == len(ids) or (are_text and len(by_name) > len(by_id))
    elif by_name and by_name != by_id:
        are_names = _hits(found, by_name, truth).total() > 2 * _hits(found, by_id, truth).total()
    else:
        are_names = False
    if are_names:
        account.note("The results' image ids were read as the names of files.")
        return by_name
    if unknown := [id for id in ids if id not in by_id]:
        raise InputError(f"it has images that {truth.path} lacks: {some_of(unknown)}")
    return by_id


def _join_classes(results: DetectionFile, images: dict, truth: CocoFile, account: Account) -> dict:
    if results.class_names is not None:
        return joining.join_classes(results.class_names, truth.class_names)
    numbers = dict.fromkeys(results.found.classes)
    by_id = match_ids(numbers, truth.cats)
    are_ids = len(by_id) == len(numbers)
    if are_ids and results.files is None and all(id == true for id, true in images.items()):
        return by_id  # a list in COCO's own format

    # YOLO numbers the classes by their places in the data set, from 0 or from 1.
    found = _hits(results.found, images, truth)
    if are_ids and joining.agreement(found, by_id) >= MIN_AGREEMENT:
        return by_id
    for first in (0, 1):
        in_order = dict(enumerate(ranks(truth.cats), first))
        fits = numbers.keys() <= in_order.keys()
        if fits and joining.agreement(found, in_order) >= MIN_AGREEMENT:
            account.note(f"The results' classes were read as the truth's, counted from {first}.")
            return in_order
    if unknown := [number for number in numbers if number not in by_id]:
        raise InputError(f"it has categories that {truth.path} lacks: {some_of(unknown)}")
    if found.total() and not joining.agreement(found, by_id):
        raise InputError("it doesn't name its classes, and numbers none of them as the truth does")
    account.note("The results don't name their classes, which were joined by number.")
    return by_id


def _hits(found: Boxes, images: dict, truth: CocoFile) -> Counter:
    records = truth.anns.values()
    true = Boxes(
        [record["image_id"] for record in records],
        np.array([record["bbox"] for record in records]),
        [record["category_id"] for record in records],
    )
    return joining.hits(found._replace(places=[images.get(id) for id in found.places]), true)
