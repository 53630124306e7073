"""Class names in any script, explanations from several threads, and the test tool's pictures."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from helpers import small_config
from PIL import Image

import dab_mm
from dab_mm.cli import main
from dab_mm.visualization import lettering
from dab_mm.visualization.boxes import draw_detections
from dab_mm.visualization.tracks import TrackPainter

NAMES = ["고", "猫", "ก"]
BLANK, BOX = np.full((80, 120, 3), 255, np.uint8), np.array([[10.0, 40, 60, 70]])


def write_font(path, letters):
    """Each letter is a square of one em."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in [(0, 1000), (1000, 1000), (1000, 0)]:
        pen.lineTo(corner)
    pen.closePath()
    font = FontBuilder(1000)
    font.setupGlyphOrder([".notdef", "square"])
    font.setupCharacterMap({ord(letter): "square" for letter in letters})
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    font.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    font.setupHorizontalHeader(ascent=1000, descent=0)
    font.setupNameTable(dict(familyName="Squares", styleName="Regular"))
    font.setupOS2()
    font.setupPost()
    font.save(path)


@pytest.fixture
def fonts(tmp_path, monkeypatch):
    """A folder that stands for the system's fonts."""
    caches = lettering._fonts, lettering._fonts_with, lettering.lettering
    files = lambda: map(str, tmp_path.iterdir())  # noqa: E731
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", files)
    for cache in caches:
        cache.cache_clear()
    yield tmp_path
    for cache in caches:
        cache.cache_clear()


def detected(label):
    return draw_detections(BLANK, BOX, np.array([0.5]), np.array([label]), NAMES)


def tracked(label):
    return TrackPainter(NAMES).paint(BLANK, BOX, np.array([7]), np.array([label]))


@pytest.mark.parametrize("draw", [detected, tracked])
def test_names_are_drawn_in_a_font_that_has_them(draw, fonts):
    write_font(fonts / "squares.ttf", NAMES)
    (fonts / "damaged.ttf").write_text("no font")
    for label in range(len(NAMES)):
        black = (draw(label) == 0).all(2)
        assert np.lib.stride_tricks.sliding_window_view(black, (13, 13)).all((2, 3)).any()


def test_without_a_font_classes_are_told_apart_by_number(fonts):
    assert [lettering.class_caption(name, n) for n, name in enumerate(NAMES)] == ["#0", "#1", "#2"]
    assert (tracked(0) != tracked(1)).any()
    for name in ("cat", "кошка", "écureuil"):
        assert lettering.class_caption(name, 0) == name


@pytest.mark.parametrize("corner", [-500, 0, 119, 500])
def test_a_long_name_at_the_edge(corner, fonts):
    box = np.array([[corner, corner, corner + 5.0, corner + 5]])
    picture = draw_detections(BLANK, box, np.array([0.5]), np.array([0]), ["кошка" * 9])
    assert picture.shape == BLANK.shape


@pytest.mark.parametrize("name", ["dab_detr_r50", "dab_deformable_detr_r50"])
def test_two_threads_explain_on_one_model(name, checkpoints, shapes):
    detector = dab_mm.Detector(checkpoints(name), device="cpu")
    found = detector(sorted(shapes.glob("images/val_[01].png")))
    expected = list(map(detector.explain, found))
    both_have_attended = threading.Barrier(2, timeout=60)

    def wait(*_):
        both_have_attended.wait()

    detector.model.bbox_head.register_forward_hook(wait)
    with ThreadPoolExecutor(2) as threads:
        np.testing.assert_array_equal(list(threads.map(detector.explain, found)), expected)


def test_show_dir_keeps_every_picture_and_replaces_no_image(checkpoints, tmp_path, capsys):
    names = ["a/photo.png", "b/photo.png"]
    for name in names:
        (tmp_path / "images" / name).parent.mkdir(parents=True)
        Image.new("RGB", (64, 48), "grey").save(tmp_path / "images" / name)
    truth = dict(
        images=[dict(id=n, file_name=name, width=64, height=48) for n, name in enumerate(names)],
        annotations=[dict(id=1, image_id=0, category_id=0, bbox=[5, 5, 20, 20], area=400)],
        categories=[dict(id=n, name=c) for n, c in enumerate(["circle", "square", "triangle"])],
    )
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    cfg = small_config("dab_detr_r50")
    cfg.test_dataloader.num_workers = 0
    cfg.test_dataloader.dataset.update(
        data_root=str(tmp_path), ann_file="truth.json", data_prefix=dict(img="images")
    )
    cfg.test_evaluator.ann_file = str(tmp_path / "truth.json")
    cfg.dump(tmp_path / "config.py")
    command = ["test", tmp_path / "config.py", checkpoints("dab_detr_r50"), "--work-dir"]

    def show_in(folder):
        main([*map(str, command), str(tmp_path / "work"), f"--show-dir={tmp_path / folder}"])

    for _ in range(2):
        show_in("drawn")
    drawn = {path.relative_to(tmp_path / "drawn") for path in tmp_path.glob("drawn/**/*.png")}
    assert {path.as_posix() for path in drawn} == {*names, *(f"explanations/{n}" for n in names)}

    before = (tmp_path / "images/a/photo.png").read_bytes()
    with pytest.raises(SystemExit) as stop:
        show_in("images")
    assert "photo.png: is not replaced" in f"{stop.value}{capsys.readouterr().err}"
    assert (tmp_path / "images/a/photo.png").read_bytes() == before
