"""`RandomWindow` cuts the picture and its boxes alike."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from mmdet.structures.bbox import HorizontalBoxes

from dab_mm.data.window import RandomWindow

SPANS = st.lists(st.integers(0, 60), min_size=2, max_size=2, unique=True).map(sorted)


@given(SPANS, SPANS, st.integers(1, 80), st.booleans(), st.integers(0, 99))
def test_a_box_stays_on_its_pixels(columns, rows, side, on_object, seed):
    np.random.seed(seed)
    image = np.zeros((60, 70, 3), np.uint8)
    image[slice(*rows), slice(*columns)] = 1
    boxes = HorizontalBoxes(np.float32([[columns[0], rows[0], columns[1], rows[1]]]))
    area = int(boxes.areas)
    labels = dict(gt_bboxes_labels=np.array([0]), gt_ignore_flags=np.array([False]))
    cut = RandomWindow(side, float(on_object))(dict(img=image, gt_bboxes=boxes, **labels))

    visible = cut["img"][..., 0].sum()
    assert cut["img"].shape[:2] == cut["img_shape"] and min(cut["img_shape"]) >= min(side, 60)
    assert visible == area or not on_object
    assert len(cut["gt_bboxes"]) == len(cut["gt_bboxes_labels"]) == (visible > 0.3 * area)
    for left, top, right, bottom in cut["gt_bboxes"].tensor.int().tolist():
        assert (
            (right - left) * (bottom - top)
            == visible
            == cut["img"][top:bottom, left:right, 0].sum()
        )
