"""Pictures as cameras, browsers and broken downloads leave them."""

import json
import os
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.registry import DATASETS
from PIL import Image, ImageFile, PngImagePlugin, features

from dab_mm import InputError
from dab_mm.data import image_check
from dab_mm.data.footage import open_footage
from dab_mm.data.image_check import require_images
from dab_mm.data.images import as_bgr, picture_name, read_image, write_image
from dab_mm.data.loading import LoadImage
from dab_mm.data.media import kind_of, open_media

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


@pytest.fixture
def logged(monkeypatch):
    messages = []
    for module in ("images", "reading"):
        monkeypatch.setattr(f"dab_mm.data.{module}.log", lambda m, *_: messages.append(m))
    return messages


def flat(value):
    return Image.new("RGB", (30, 20), (value,) * 3)


def write_cut_jpeg(path, share):
    """Keeps that share of the file, and returns the pixels of the whole one."""
    noise = np.random.default_rng(0).integers(0, 256, (160, 64, 3), np.uint8)
    cv2.imwrite(str(path), noise)
    whole = cv2.imread(str(path))
    os.truncate(path, int(share * path.stat().st_size))
    return whole


@pytest.mark.parametrize(
    "name, format",
    [
        ("a.jfif", "JPEG"),
        ("a.GIF", "GIF"),
        ("a.pgm", "PPM"),
        ("download", "PNG"),
        ("a.jpg", "WEBP"),
        pytest.param(
            "a.avif", "AVIF", marks=pytest.mark.skipif(not features.check("avif"), reason="no AVIF")
        ),
    ],
)
def test_any_format_is_read_and_can_be_drawn_on(name, format, tmp_path):
    flat(90).save(tmp_path / name, format)
    assert kind_of(tmp_path / name) == "picture"
    ((number, pixels),) = open_media(tmp_path / name).frames
    assert number is None and abs(pixels.mean() - 90) < 2
    for drawing in (name, picture_name(name)):
        write_image(tmp_path / "new" / drawing, pixels)
        assert Image.open(tmp_path / "new" / drawing).format == "JPEG"
    assert picture_name(name).endswith((".jpg", ".jfif"))


@pytest.mark.parametrize(
    "name, contents",
    [
        ("weights.h5", b"\x89HDF\r\n\x1a\n" + bytes(500)),
        ("plot.eps", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 10 10\n%%EndComments\n"),
        ("cars.txt", b"BMW 0.5 0.5 0.1 0.1\n" * 200),
        ("empty", b""),
    ],
)
def test_other_files_are_not_pictures(name, contents, tmp_path):
    (tmp_path / name).write_bytes(contents)
    assert kind_of(tmp_path / name) is None


@pytest.mark.parametrize("contents", [b"", b"<html>Not found</html>", b"\xff\xd8\xff\xe0\0"])
def test_a_damaged_picture_is_a_fault(contents, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(contents)
    assert kind_of(path) == "picture"
    with pytest.raises(InputError, match=r"a\.jpg: not a readable image"):
        list(open_media(path).frames)


def test_a_heic_is_never_taken_for_a_video(tmp_path):
    (path := tmp_path / "a.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99))
    assert kind_of(path) == "picture"
    with pytest.raises(InputError, match=r"a\.HEIC.*pip install pillow-heif"):
        open_media(path)


@pytest.mark.parametrize("suffix, rate", [("tif", None), ("gif", 20), ("png", 20), ("webp", 20)])
def test_pages_are_numbered(suffix, rate, tmp_path):
    path = tmp_path / f"a.{suffix}"
    flat(50).save(path, save_all=True, append_images=[flat(100), flat(150)], duration=50)
    media = open_media(path)
    assert (media.length, media.frame_rate) == (3, rate)
    assert [(n, round(page.mean() / 50)) for n, page in media.frames] == [(1, 1), (2, 2), (3, 3)]


def test_a_photo_with_a_preview_is_one_picture(tmp_path):
    flat(50).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[flat(100)])
    assert [number for number, _ in open_media(tmp_path / "a.jpg").frames] == [None]


def test_a_folder_gives_its_good_frames_and_accounts_for_the_rest(tmp_path):
    flat(1).save(tmp_path / "1.png")
    (tmp_path / "2.png").write_bytes(b"damaged")
    flat(3).save(tmp_path / "3.tif", save_all=True, append_images=[flat(4)])
    flat(5).save(tmp_path / "10.bmp")
    (tmp_path / "notes.txt").write_text("sunny")
    footage, seen = open_footage(str(tmp_path)), []
    with pytest.raises(InputError, match=r"2\.png"):
        seen.extend((frame.number, frame.pixels.max()) for frame in footage.frames)
    assert seen == [(1, 1), (3, 3), (4, 4), (5, 5)] and footage.skipped == 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_are_opencvs(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in ("a.jpg", "a.tif"):
        Image.fromarray(PIXELS).save(tmp_path / name, exif=exif)
    expected = cv2.imread(str(tmp_path / "a.jpg"))
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg"), expected, atol=1)
    assert read_image(tmp_path / "a.tif").shape == expected.shape


def test_odd_metadata_is_ignored(tmp_path):
    turned = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + turned + resolution_as_text + bytes(4)
    Image.fromarray(PIXELS).save(path := str(tmp_path / "a.jpg"), exif=exif)
    np.testing.assert_allclose(read_image(path), cv2.imread(path), atol=1)

    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", " " * 2**21, zip=True)
    Image.fromarray(PIXELS).save(tmp_path / "a.png", pnginfo=text)
    assert (read_image(tmp_path / "a.png")[..., ::-1] == PIXELS).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.sampled_from(
        [
            (0xE0, b"JFIF\0"),
            (0xE1, b"Exif\0\0"),
            (0xE1, b"Exif\0\0II*\0\x08\0\0\0"),
            (0xE2, b"ICC_PROFILE\0"),
            (0xE2, b"MPF\0II*\0\x08\0\0\0"),
            (0xED, b"Photoshop 3.0\08BIM"),
        ]
    ),
    st.binary(max_size=30),
)
def test_no_metadata_makes_a_jpeg_unreadable(tmp_path_factory, segment, junk):
    (marker, start), jpeg = segment, cv2.imencode(".jpg", PIXELS)[1].tobytes()
    metadata = struct.pack(">BBH", 0xFF, marker, 2 + len(start + junk)) + start + junk
    path = tmp_path_factory.getbasetemp() / "metadata.jpg"
    path.write_bytes(jpeg[:2] + metadata + jpeg[2:])
    np.testing.assert_allclose(read_image(path), cv2.imread(str(path)), atol=1)


def test_a_jpeg_that_lacks_its_end_is_read_and_named(logged, tmp_path):
    whole = write_cut_jpeg(path := tmp_path / "a.jpg", 0.95)
    np.testing.assert_allclose(read_image(path)[:128], whole[:128], atol=1)
    require_images([(str(path), (64, 160))], "labels")
    assert LoadImage()(dict(img_path=path))["img_shape"] == (160, 64)
    assert len(logged) == 2 and all("a.jpg" in message for message in logged)
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_data_sets_bad_images_are_all_named_at_once(tmp_path):
    write_cut_jpeg(tmp_path / "grey.jpg", 0.3)
    for name in ("good.jpg", "resized.jpg", "cut.png"):
        Image.fromarray(PIXELS).save(tmp_path / name)
    os.truncate(tmp_path / "cut.png", 500)
    sizes = {"grey.jpg": None, "good.jpg": (30, 20), "resized.jpg": (60, 40), "cut.png": None}
    expected = r"grey\.jpg.*half of it is missing.*resized\.jpg: its size is \(30, 20\).*cut\.png"
    with pytest.raises(InputError, match=expected) as refusal:
        require_images([(str(tmp_path / name), size) for name, size in sizes.items()], "labels")
    assert "good.jpg" not in str(refusal.value)


def test_missing_and_damaged_images_are_named_together(tmp_path):
    (tmp_path / "bad.png").write_text("no picture")
    with pytest.raises(
        InputError, match=r"(?s)don't exist: \S+gone\.png.*bad\.png: not a readable"
    ):
        require_images([(str(tmp_path / name), None) for name in ("gone.png", "bad.png")], "labels")


def test_the_check_is_repeated_only_after_a_change(logged, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(image_check, "_MIN_BYTES_TO_CACHE", 0)
    write_cut_jpeg(path := tmp_path / "a.jpg", 0.95)
    require_images([(str(path), None)], "labels")
    with monkeypatch.context() as patch:
        patch.delattr(image_check, "decode_image")
        require_images([(str(path), None)], "labels")
    assert len(logged) == 2 and logged[0] == logged[1]
    with pytest.raises(InputError, match="labelled as"):
        require_images([(str(path), (5, 5))], "labels")
    os.truncate(path, 100)
    with pytest.raises(InputError, match="not a readable image"):
        require_images([(str(path), None)], "labels")
