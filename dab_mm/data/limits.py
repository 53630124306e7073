"""Input past these is refused. Pillow limits an image, to about 179 million pixels."""

from dab_mm.errors import InputError

MAX_ASPECT_RATIO = 200
MAX_FRAME_NUMBER = 100_000_000
MAX_BOXES_PER_FRAME = 10_000  # matching takes memory for every pair
MAX_IDS_PER_CLIP = 20_000  # and TrackEval, for every pair of ids


def require_aspect_ratio(size: tuple[int, ...], name: object) -> None:
    if max(size) > MAX_ASPECT_RATIO * min(size):
        raise InputError(f"{name}: is over {MAX_ASPECT_RATIO} times as long as it is wide")
