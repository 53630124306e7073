"""Tiles cover an image, and their detections are merged into each object once, and whole."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dab_mm.errors import InputError
from dab_mm.inference.decoding import ScoredBoxes
from dab_mm.inference.stitching import stitch
from dab_mm.inference.tiles import Tiling, require_tile, views_of

SMALL, LARGE = (320, 240), (1333, 800)  # limits of models
quick = settings(max_examples=60, deadline=None, derandomize=True)


def windows_of(size, side):
    return Tiling(side, SMALL, None, None).windows(size)


def found(*rows):
    """From rows of a box, a score and a label."""
    rows = np.array(rows, np.float32).reshape(-1, 6)
    return ScoredBoxes(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))


def seen_in(window, objects):
    """What an ideal detector reports: the visible part of every object."""
    origin = np.tile(window[:2], 2)
    boxes = objects.boxes.clip(origin, np.tile(window[2:], 2)) - origin
    return objects._replace(boxes=boxes).select((boxes[:, 2:] > boxes[:, :2]).all(1))


def stitched(windows, objects, in_whole):
    by_view = [*(seen_in(window, objects) for window in windows[:-1]), in_whole]
    result, sources = stitch(windows, by_view)
    assert (np.concatenate([view.labels for view in by_view])[sources] == result.labels).all()
    assert (np.diff(result.scores) <= 0).all()
    return result


def rows_of(result):
    return sorted(np.column_stack(result).astype(float).round(2).tolist())


@st.composite
def scenes(draw):
    """Objects from a pixel to the whole image. Those of one class may touch, but not overlap."""
    size = draw(st.integers(101, 450)), draw(st.integers(20, 450))
    rows = []
    for label in range(3):
        cuts = [draw(st.sets(st.integers(0, side), min_size=2, max_size=6)) for side in size]
        xs, ys = map(sorted, cuts)
        cells = st.tuples(st.integers(1, len(xs) - 1), st.integers(1, len(ys) - 1))
        for i, j in draw(st.sets(cells, max_size=8)):
            rows.append((xs[i - 1], ys[j - 1], xs[i], ys[j], draw(st.integers(1, 9)) / 10, label))
    return size, found(*rows)


@quick
@given(scenes(), st.sampled_from([0, 30, 150, np.inf]))
def test_an_ideal_detector_gives_each_object_once_and_whole(scene, least_side_seen_in_whole):
    size, objects = scene
    sides = (objects.boxes[:, 2:] - objects.boxes[:, :2]).min(1)
    in_whole = objects.select(sides >= least_side_seen_in_whole)
    assert rows_of(stitched(windows_of(size, 100), objects, in_whole)) == rows_of(objects)


@quick
@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(64, 1000))
def test_tiles_are_alike_and_overlap_from_border_to_border(width, height, side):
    *tiles, whole = windows_of((width, height), side).tolist()
    assert whole == [0, 0, width, height] and bool(tiles) == (max(width, height) > side)
    for axis, length in enumerate([width, height] if tiles else []):
        starts, ends = np.unique(np.array(tiles)[:, axis::2], axis=0).T
        assert (starts[0], ends[-1]) == (0, length) and (ends - starts == min(side, length)).all()
        assert (ends[:-1] - starts[1:] >= side // 8 - 1).all()


def test_tiles_are_not_copies():
    image = np.zeros((300, 400, 3), np.uint8)
    assert all(view.base is image for view in views_of(image, windows_of((400, 300), 100)))


@quick
@given(st.permutations(range(8)))
def test_overlapping_objects_of_one_class_stay_apart_across_seams(order):
    crowd = found(*[(60 + 9 * n, 70 + n, 120 + 9 * n, 130 + n, 0.9, 0) for n in order])
    windows = windows_of((275, 275), 100)
    by_view = [seen_in(window, crowd) for window in windows[:-1]]
    by_view[0] = by_view[0].select(slice(None, None, -1))  # so that their order tells nothing
    assert rows_of(stitch(windows, [*by_view, found()])[0]) == rows_of(crowd)


@pytest.mark.parametrize(
    "in_first_tile",
    [found(), found((20, 20, 100, 100, 0.02, 0)), found((20, 20, 100, 100, 0.9, 0))],
    ids=["nothing", "a doubtful piece", "one piece"],
)
def test_the_whole_image_supplies_a_large_object_that_tiles_miss(in_first_tile):
    windows, bus = windows_of((275, 275), 100), found((20, 20, 250, 200, 0.9, 0))
    result, _ = stitch(windows, [in_first_tile, *[found()] * (len(windows) - 2), bus])
    assert rows_of(result) == rows_of(bus)


def test_a_limb_that_leaves_its_tile_is_no_second_object():
    windows, person = windows_of((275, 275), 100), found((20, 20, 250, 200, 0.9, 0))
    arm = found((20, 40, 100, 50, 0.95, 0))
    result, _ = stitch(windows, [arm, *[found()] * (len(windows) - 2), person])
    assert rows_of(result) == rows_of(person)


def test_what_a_closer_look_does_not_confirm_is_dropped():
    windows = windows_of((275, 100), 100)
    sliver, blur = found((92, 40, 100, 60, 0.9, 0)), found((70, 10, 120, 30, 0.9, 0))
    result, _ = stitch(windows, [sliver, found(), found(), blur])
    assert not len(result.scores)


@pytest.mark.parametrize(
    ("limits", "training_size", "short_side", "tile_size"),
    [
        (SMALL, (1920, 1080), None, (1920, 1080)),
        (SMALL, (128, 96), None, (128, 96)),
        (SMALL, None, None, (640, 480)),
        (SMALL, (640, 480), 720, (640, 480)),
        ((64, 48), None, None, (128, 96)),
        (LARGE, None, None, (640, 480)),
        (None, None, None, (640, 480)),
    ],
)
def test_the_default_tile_shows_objects_as_training_did(
    limits, training_size, short_side, tile_size
):
    tiling = Tiling(True, limits, training_size, short_side)
    assert tiling.windows((5000, 4000))[0].tolist() == [0, 0, *tile_size]
    assert len(tiling.windows(tile_size[::-1])) == 1


@pytest.mark.parametrize(
    ("size", "tiling", "is_too_far"),
    [
        ((4000, 3000), Tiling(None, SMALL, (640, 480), None), True),
        ((3000, 4000), Tiling(None, SMALL, (4000, 3000), None), False),
        ((4000, 3000), Tiling(None, SMALL, (4000, 3000), 48), True),
        ((4000, 3000), Tiling(None, SMALL, (640, 480), 1200), False),
        ((4000, 3000), Tiling(True, SMALL, (640, 480), None), False),
        ((4000, 3000), Tiling(3000, SMALL, (640, 480), None), True),
        ((4000, 3000), Tiling(None, LARGE, None, None), True),
        ((1920, 1080), Tiling(None, LARGE, None, None), False),
        ((4000, 3000), Tiling(None, None, None, None), False),
    ],
)
def test_shrinking_is_judged_by_the_training_images(size, tiling, is_too_far):
    assert tiling.shrinks_too_far(size) == is_too_far


@pytest.mark.parametrize("tile", [0, 1, -640, 31, 640.5, "640", (640, 480)])
def test_a_side_that_is_none_is_refused(tile):
    with pytest.raises(InputError, match="a tile's side"):
        require_tile(tile)


def test_too_many_tiles_are_refused():
    with pytest.raises(InputError, match="4000x3000 into 15301 parts"):
        windows_of((4000, 3000), 32)
