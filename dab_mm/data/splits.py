"""Which of the user's images are trained on, and which are scored."""

from logging import WARNING
from pathlib import Path

from dab_mm.data.coco_file import CocoFile
from dab_mm.data.folders import Split, find_splits, is_coco_file
from dab_mm.data.hold_out import MIN_IMAGES, VAL_SHARE
from dab_mm.data.names import split_named_in
from dab_mm.data.reading import log_once, reading_once
from dab_mm.errors import InputError


def training_splits(data: Path, val_share: float | None = None) -> dict[str, Split]:
    """The split for each stage of a training run. Without a validation split, one is held out."""
    splits = _find(data, val_share)
    if not (whole := _unvalidated(splits)):
        return splits | ({"test": splits["val"]} if "val" in splits else {})
    others = {"test": splits["test"]} if "test" in splits else {}
    if not (val := _held_out(whole, VAL_SHARE if val_share is None else val_share)):
        return {"train": whole, **others}
    labels = read_split(val)
    log_once(
        f"{data} has no separate split to validate on, so {len(labels.imgs)} of its "
        f"{len(labels.whole.imgs)} images are held out. --val-share 0 trains on all"
    )
    return {"train": val._replace(name="train"), "val": val, "test": val, **others}


def scored_split(data: Path, val_share: float | None = None) -> Split:
    """The validation split, or else the test split, or else the images that training holds out.

    A `val_share` asks for the held-out images of any data that training would divide.
    """
    splits = _find(data, val_share)
    whole, own = _unvalidated(splits), splits.get("val") or splits.get("test")
    share = (0 if own else VAL_SHARE) if val_share is None else val_share
    if whole and (val := _held_out(whole, share)):
        return val
    is_named_as_unseen = is_coco_file(data) and split_named_in(data.name) in ("val", "test")
    if own == whole and val_share is None and not is_named_as_unseen:
        log_once(
            f"{data}: all its images are scored. If the model was trained on them, add "
            f"--val-share {VAL_SHARE} to score only those that were held out",
            WARNING,
        )
    return own or splits["train"]


def read_truth(data: Path, val_share: float | None = None) -> CocoFile:
    """The labels of the `scored_split`."""
    with reading_once():
        return read_split(scored_split(data, val_share))


def held_out_note(labels: CocoFile) -> str:
    return (
        f"Only the {len(labels.imgs)} of {len(labels.whole.imgs)} images that training holds out "
        f"at --val-share {labels.val_share:g} are scored. --val-share 0 scores all."
    )


def _find(data: Path, val_share: float | None) -> dict[str, Split]:
    if val_share is not None and not 0 <= val_share < 1:
        raise InputError(f"--val-share must be 0 or more and below 1, not {val_share}")
    splits = find_splits(data)
    if val_share and not _unvalidated(splits):
        log_once(f"{data} has splits of its own, so --val-share has no effect", WARNING)
    return splits


def _unvalidated(splits: dict[str, Split]) -> Split | None:
    """The split to train on, if no other is there to validate on."""
    if "val" not in splits:
        return splits.get("train")
    return splits["val"] if len(splits) == 1 else None


def _held_out(whole: Split, share: float) -> Split | None:
    if not share:
        return None
    val = whole._replace(name="val", val_share=share)
    if read_split(val).imgs:
        return val
    cause = f"fewer than {MIN_IMAGES} of its images have boxes, so none is held out"
    log_once(f"{whole.annotations}: {cause}", WARNING)
    return None


def read_split(split: Split) -> CocoFile:
    return CocoFile(split.annotations, split.name, split.val_share)
