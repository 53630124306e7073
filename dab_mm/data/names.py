"""When two names mean the same class, id or file.

Each function pairs names one to one. Equal names pair first, and a looser likeness counts only
where it leaves no doubt, so the classes ``A`` and ``a`` stay apart in data that has both.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from dab_mm.data.clip import common_name, nfc
from dab_mm.errors import InputError

Key = Callable[[Any], Hashable]

SPLITS = ("train", "val", "test")
_SPLITS = re.compile(r"(?<![a-z])(train|val|test)(?:id|idation|ing)?(?![a-z])")
_SPLIT_FOLDER = re.compile(
    rf"(?:obj_|images?_|labels?_)?{_SPLITS.pattern}(?:[ _-]?(?:\d+|data|set|images|labels))?"
)
# These folders tell what kind of file they hold, and not which.
_KINDS = {"images", "image", "imgs", "img", "jpegimages", "labels", "label", "annotations"}


def split_called(name: str) -> str | None:
    """The split that a word such as ``Validation`` stands for. CVAT calls its only one default."""
    found = _SPLITS.fullmatch(name.casefold())
    return found[1] if found else "train" if name == "default" else None


def split_named_in(text: str) -> str | None:
    """The last split that is a word of `text`."""
    return next(reversed(_SPLITS.findall(text.casefold())), None)


def split_of_folder(path: str) -> str | None:
    """The split of ``images/val2017`` or ``obj_train_data``. ``train_station`` has none."""
    matches = map(_SPLIT_FOLDER.fullmatch, reversed(path.casefold().split("/")))
    return next((found[1] for found in matches if found), None)


def match_classes(ours: Mapping[Any, str], theirs: Mapping[Any, str]) -> dict:
    """From our keys to theirs, whatever the names' case, spacing and Unicode form."""
    return _match(ours, theirs, [nfc, common_name, _loose_class_name])


def match_ids(ours: Iterable, theirs: Iterable) -> dict:
    """From our ids to theirs. A number equals its text."""
    keys: list[Key] = [lambda id: id, _id_text]
    return _match({id: id for id in ours}, {id: id for id in theirs}, keys)


def match_files(ours: Mapping[Any, str], theirs: Mapping[Any, str]) -> dict:
    """From our keys to theirs, whatever the names' slashes, Unicode form, case and suffix.

    One name may have more leading folders than the other. If that pairs nothing, the folders may
    differ, unless they are of different splits.
    """
    our_parts, their_parts = ({k: _parts(n) for k, n in side.items()} for side in (ours, theirs))
    deepest = max(map(len, [*our_parts.values(), *their_parts.values()]), default=0)
    keys = [
        partial(_tail, form, depth)
        for form in (tuple, _without_case, _without_suffix)
        for depth in range(deepest, 0, -1)
    ]
    for agree in (_one_is_within_the_other, _in_the_same_split):
        if pairs := _match(our_parts, their_parts, keys, agree):
            break
    unpaired = their_parts.keys() - pairs.values()
    open_names = {_without_suffix(their_parts[key])[-1]: key for key in unpaired}
    for key, parts in our_parts.items():
        other = open_names.get(_without_suffix(parts)[-1])
        if key in pairs or other is None:
            continue
        if _one_is_within_the_other(parts, their_parts[other]):
            raise InputError(
                f"can't tell which image is which: {ours[key]} and {theirs[other]} are among "
                "several of that name"
            )
    return pairs


def match_labels(labels: Iterable[str], images: Iterable[str]) -> dict[str, str]:
    """From each file of labels to the image of its stem whose folders are most like its own."""
    keys: list[Key] = [
        lambda file: (file.telling_folders, file.exact_stem),
        lambda file: (file.telling_folders, file.stem),
        lambda file: (file.folders[1:], file.stem),
        lambda file: (file.folders[:-1], file.stem),
        lambda file: (file.split, file.stem),
        lambda file: file.stem,
    ]
    sides = [{name: _stem(name).casefold() for name in side} for side in (labels, images)]
    shared = set(sides[0].values()).intersection(sides[1].values())
    ours, theirs = ({x: _file(x) for x in side if side[x] in shared} for side in sides)
    return _match(ours, theirs, keys, lambda a, b: a.split == b.split or not (a.split and b.split))


class _File(NamedTuple):
    exact_stem: str
    stem: str
    folders: tuple[str, ...]
    telling_folders: tuple[str, ...]
    split: str | None


def _stem(name: str) -> str:
    return nfc(name.rpartition("/")[2].rpartition(".")[0])


def _file(name: str) -> _File:
    folder, stem = nfc(name.rpartition("/")[0]), _stem(name)
    folders = tuple(folder.casefold().split("/")) if folder else ()
    telling = tuple(part for part in folders if part not in _KINDS)
    return _File(stem, stem.casefold(), folders, telling, split_of_folder(folder))


def _match(
    ours: Mapping,
    theirs: Mapping,
    keys: Iterable[Key],
    agree: Callable[[Any, Any], bool] = lambda ours, theirs: True,
) -> dict:
    """By each of `keys` in turn, pair the names whose key no other name on their side has."""
    pairs: dict = {}
    for key in keys:
        if len(pairs) in (len(ours), len(theirs)):
            break
        our_keys, their_keys = _unique(ours, key), _unique(theirs, key)
        taken = set(pairs.values())
        for shared in our_keys.keys() & their_keys.keys():
            one, other = our_keys[shared], their_keys[shared]
            if one not in pairs and other not in taken and agree(ours[one], theirs[other]):
                pairs[one] = other
    return {one: pairs[one] for one in ours if one in pairs}


def _unique(names: Mapping, key: Key) -> dict:
    groups = defaultdict(list)
    for id, name in names.items():
        groups[key(name)].append(id)
    return {shared: ids[0] for shared, ids in groups.items() if len(ids) == 1}


def _loose_class_name(name: str) -> str:
    return common_name(re.sub(r"[\s_-]+", " ", nfc(name).casefold()).strip())


def _id_text(id: object) -> str:
    return re.sub(r"^0*(\d+)(\.0*)?$", r"\1", str(id).strip())


def _parts(file_name: str) -> tuple[str, ...]:
    return PurePosixPath(nfc(file_name).replace("\\", "/")).parts or ("",)


def _tail(form: Callable, depth: int, parts: tuple[str, ...]) -> tuple[str, ...]:
    return form(parts[-depth:])


def _without_case(parts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(part.casefold() for part in parts)


def _without_suffix(parts: tuple[str, ...]) -> tuple[str, ...]:
    """A name that is a number also loses its leading zeros, as in YOLO's results."""
    *folders, name = _without_case(parts)
    return *folders, _id_text(re.sub(r"\.[a-z][a-z0-9]{1,3}$", "", name))


def _one_is_within_the_other(ours: tuple[str, ...], theirs: tuple[str, ...]) -> bool:
    folders = (reversed(_without_case(parts[:-1])) for parts in (ours, theirs))
    return all(one == other for one, other in zip(*folders, strict=False))


def _in_the_same_split(ours: tuple[str, ...], theirs: tuple[str, ...]) -> bool:
    one, other = (split_named_in("/".join(parts[:-1])) for parts in (ours, theirs))
    return not (one and other) or one == other
