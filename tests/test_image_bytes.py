"""A picture's file, given as its bytes."""

from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from dab_mm import Detector, InputError, Tracker


@pytest.fixture(scope="module")
def detector(checkpoints):
    return Detector(checkpoints("detr_r50"))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_bytes_give_what_their_file_gives(suffix, detector, shapes, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[ExifTags.Base.Orientation] = 6
    Image.open(shapes / "images/val_0.png").resize((90, 60)).save(path, exif=exif)
    expected, contents = detector(path), path.read_bytes()
    for found in (detector(contents), *detector([bytearray(contents), memoryview(contents)])):
        assert found.image.shape == (90, 60, 3)
        np.testing.assert_array_equal(found.boxes, expected.boxes)


def test_a_tracker_takes_them_too(checkpoints, shapes):
    tracker = Tracker(checkpoints("detr_r50"), score_thr=0)
    assert len(tracker.update((shapes / "images/val_0.png").read_bytes()))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"<html>", "the 6 bytes given: not a readable image"),
        (b"\xff\xd8\xff\xe0", "the 4 bytes given: not a readable image"),
        (b"", "the 0 bytes given: not a readable image"),
        (BytesIO(b"a\nb"), "an image must be .* not BytesIO"),
        (None, "an image must be .* not NoneType"),
        (torch.zeros(3, 8, 8), "an image must be .* not Tensor"),
    ],
)
def test_what_is_no_image_gets_a_message(image, message, detector):
    with pytest.raises(InputError, match=message):
        detector(image)
