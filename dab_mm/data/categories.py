"""The numbers that a model's classes have in a MOTChallenge file."""

from collections.abc import Sequence

import numpy as np

from dab_mm.data.clip import common_name
from dab_mm.data.mot_file import PERSON
from dab_mm.data.mot_sequences import numbered_classes


def categories_of(classes: Sequence[str], usual: Sequence[int] | None = None) -> np.ndarray:
    """The number that each name tells, or else the `usual` ones, or else its place from 1."""
    numbered = list(numbered_classes(map(common_name, classes)))
    if len(numbered) == len(classes):
        return np.array(numbered, int)
    return np.array(usual or range(1, len(classes) + 1), int)


def names_to_save(classes: Sequence[str], categories: np.ndarray) -> dict[int, str]:
    """The classes by category, unless their names were made up from numbers."""
    are_labels = tuple(classes) == tuple(map(str, range(len(classes))))
    are_categories = numbered_classes(classes).keys() - {PERSON}
    if are_labels or are_categories:
        return {}
    return dict(zip(categories.tolist(), classes, strict=True))
