"""Input past these is refused. Pillow limits an image, to about 179 million pixels."""

from dab_mm.errors import InputError

LONGEST_ASPECT_RATIO = 200
LAST_FRAME = 100_000_000
MOST_BOXES_IN_A_FRAME = 10_000  # matching takes memory for every pair
MOST_IDS_IN_A_CLIP = 20_000  # and TrackEval, for every pair of ids


def require_usual_shape(size: tuple[int, ...], name: object) -> None:
    if max(size) > LONGEST_ASPECT_RATIO * min(size):
        raise InputError(f"{name}: is over {LONGEST_ASPECT_RATIO} times as long as it is wide")
