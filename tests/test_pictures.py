"""Pictures as cameras, browsers and broken downloads leave them."""

import json
import struct
import zlib

import cv2
import numpy as np
import pytest
from mmdet.registry import DATASETS
from PIL import Image

from dab_mm import InputError
from dab_mm.data.images import as_bgr, read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


def write_coco(path, boxes, **image):
    coco = dict(
        images=[dict(id=1, file_name="a.png", width=30, height=20) | image],
        annotations=[dict(id=n, image_id=1, category_id=1, bbox=b) for n, b in enumerate(boxes)],
        categories=[dict(id=1, name="größe")],
    )
    path.write_text(json.dumps(coco, ensure_ascii=False, indent=1), "utf-8-sig", newline="\r\n")
    return path


def first_image(folder, **image):
    data = dict(
        type="dab_mm.CocoDataset",
        ann_file=str(write_coco(folder / "coco.json", [[1, 1, 5, 5]], **image)),
        data_prefix=dict(img=str(folder)),
        metainfo=dict(classes=("größe",)),
        pipeline=[dict(type="LoadImageFromFile", backend_args=None)],
    )
    return DATASETS.build(data)[0]["img"][..., ::-1]


def test_exif_rotation_gives_the_orientation_that_was_labelled(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save(tmp_path / "a.png", exif=exif)
    assert (first_image(tmp_path) == PIXELS).all()
    assert (first_image(tmp_path, width=20, height=30) == np.rot90(PIXELS, -1)).all()
    for source in (tmp_path / "a.png", Image.open(tmp_path / "a.png")):
        assert (as_bgr(source)[..., ::-1] == np.rot90(PIXELS, -1)).all()
    with pytest.raises(InputError, match=r"a\.png: its size is \(20, 30\).*\(60, 40\)"):
        first_image(tmp_path, width=60, height=40)


@pytest.mark.parametrize("name", ["my ü\\a.png", "C:\\Users\\me\\a.png"])
def test_windows_paths_line_ends_and_byte_order_mark(name, tmp_path):
    (tmp_path / "my ü").mkdir()
    Image.fromarray(PIXELS).save(tmp_path / ("a.png" if ":" in name else "my ü/a.png"))
    assert (first_image(tmp_path, file_name=name) == PIXELS).all()


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0]], ids=["colour", "grey"])
def test_16_bit_files_are_read_unless_they_would_be_black(pixels, tmp_path):
    cv2.imwrite(str(tmp_path / "full.png"), pixels.astype(np.uint16) * 257)
    assert (read_image(tmp_path / "full.png") == np.atleast_3d(pixels)).all()
    cv2.imwrite(str(tmp_path / "twelve.png"), pixels.astype(np.uint16) * 16)
    with pytest.raises(InputError, match=r"twelve\.png: has 16-bit pixels but uses only the low"):
        read_image(tmp_path / "twelve.png")


def test_a_jpeg_has_the_pixels_that_opencv_gives(tmp_path):
    cv2.imwrite(path := str(tmp_path / "a.jpg"), PIXELS)
    np.testing.assert_allclose(read_image(path), cv2.imread(path), atol=1)


def test_images_past_the_limits(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "huge.png")
    header = b"IHDR" + struct.pack(">II", 100_000, 100_000) + path.read_bytes()[24:29]
    rest = struct.pack(">I", zlib.crc32(header)) + path.read_bytes()[33:]
    path.write_bytes(path.read_bytes()[:12] + header + rest)
    with pytest.raises(InputError, match=r"huge\.png.*exceeds limit"):
        read_image(path)
    with pytest.raises(InputError, match="times as long"):
        as_bgr(np.zeros((1, 5000), np.uint8))
