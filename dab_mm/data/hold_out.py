"""Which images are held out for validation, in data that has no such split.

An image's name alone decides, so the choice survives moving, converting and adding to the data.
"""

import math
import re
from collections.abc import Collection, Mapping
from hashlib import sha256
from pathlib import PurePosixPath
from typing import Any

from dab_mm.data.clip import nfc

VAL_SHARE = 0.2
MIN_IMAGES = 5  # with boxes. Fewer are all needed for training
MAX_HELD_OUT = 1000  # more would slow validation down, and hardly steady its score
_LEEWAY = 0.5  # by which chance may change the share, in a small set
_ROBOFLOW_COPY = re.compile(r"_[a-z]+\.rf\.\w+$")  # an image's augmented copies stay together


def held_out(names: Mapping[Any, str], with_boxes: Collection, share: float) -> set:
    """The ids of about `share` of the images. Both sides get some of those `with_boxes`."""
    lots = {id: _lot(name) for id, name in names.items()}
    drawn = sorted({lots[id] for id in with_boxes})
    if len(drawn) < MIN_IMAGES:
        return set()
    expected = share * len(drawn)
    fewest = math.ceil((1 - _LEEWAY) * expected)
    most = min(math.ceil((1 + _LEEWAY) * expected), len(drawn) - 1)
    limit = min(max(share, math.nextafter(drawn[fewest - 1], 1)), drawn[most])
    if len(lots) > MAX_HELD_OUT:
        limit = min(limit, max(sorted(lots.values())[MAX_HELD_OUT], drawn[1]))
    return {id for id, lot in lots.items() if lot < limit}


def _lot(file_name: str) -> float:
    """A number from 0 to 1, as if drawn at random."""
    stem = _ROBOFLOW_COPY.sub("", PurePosixPath(nfc(file_name).casefold()).stem)
    return int(sha256(stem.encode(errors="replace")).hexdigest()[:13], 16) / 16**13
