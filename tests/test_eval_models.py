"""``dab-mm eval`` on a model, which must score as the files of ``detect`` and ``track`` do."""

import json
import shutil
import tempfile

import pytest

import dab_mm
from dab_mm.cli import main
from dab_mm.errors import InputError


@pytest.fixture(scope="module")
def detector(checkpoints):
    return str(checkpoints("dab_detr_r50"))


@pytest.fixture(scope="module")
def searched(detector, shapes, tmp_path_factory):
    """Pictures, the model's detections, and labels that are some of those, a little moved."""
    folder = tmp_path_factory.mktemp("searched")
    for image in shapes.glob("images/val_*"):
        shutil.copy(image, folder)
    main(["detect", detector, str(folder), "--out", str(folder / "found"), "--no-pictures"])
    labels = json.loads((folder / "found/detections.json").read_text())
    labels["annotations"] = labels["annotations"][::7]
    for box in labels["annotations"]:
        box["bbox"][2] *= 1.13
    (folder / "val.json").write_text(json.dumps(labels))
    return folder


@pytest.fixture
def temporary_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    return tmp_path / tempfile.tempdir


def test_a_detector_scores_as_its_detections_do(detector, searched, tmp_path, capsys):
    expected = dab_mm.evaluate(searched / "val.json", searched / "found")
    capsys.readouterr()
    main(["eval", str(searched / "val.json"), detector, "--json", "--report", str(tmp_path)])
    scores = json.loads(capsys.readouterr().out)
    assert 1 < expected["AP"] < 99
    assert [scores["AP"], scores["AP50"]] == pytest.approx([expected["AP"], expected["AP50"]])
    assert not scores["left_out"] and not scores["notes"]
    assert (tmp_path / "worst_01.jpg").exists()


def test_tiles_are_searched_and_counted(detector, searched, tmp_path):
    truth = json.loads((searched / "val.json").read_text())
    image = truth["images"][0]
    boxes = [box for box in truth["annotations"] if box["image_id"] == image["id"]]
    (tmp_path / "val.json").write_text(json.dumps(truth | dict(images=[image], annotations=boxes)))
    shutil.copy(searched / image["file_name"], tmp_path)
    side = image["width"] * 3 // 4
    scores = dab_mm.evaluate(tmp_path / "val.json", detector, tile=side)
    assert f"Images larger than a tile of {side}x{side}: 1." in scores["notes"]


def test_images_that_cannot_be_read_are_counted(detector, searched, tmp_path):
    truth = shutil.copytree(searched, tmp_path / "copy") / "val.json"
    truth.with_name("val_0.png").write_bytes(b"damaged")
    truth.with_name("val_2.png").unlink()
    scores = dab_mm.evaluate(truth, detector, classes=["circle", "square", "triangle"])
    assert "2 of the images could not be read" in scores["notes"][0]
    assert "in 2 images without results: counted as missed" in str(scores)

    for image in truth.parent.glob("*.png"):
        image.unlink()
    with pytest.raises(InputError, match="none of its images can be read"):
        dab_mm.evaluate(truth, detector)


def test_a_tracker_scores_as_its_tracks_do(detector, moving_shapes, tmp_path, temporary_files):
    data = shutil.copytree(moving_shapes / "val", tmp_path / "data")
    main(["track", detector, str(data), "--out", str(tmp_path / "t"), "--score-thr", "0.01"])
    rows = (tmp_path / "t/c.txt").read_text().splitlines()
    (data / "c/gt/labels.txt").unlink(missing_ok=True)
    truth = (",".join([*row.split(",")[:6], "1"]) for row in rows[::2])
    (data / "c/gt/gt.txt").write_text("\n".join(truth))
    (data / "d/gt/gt.txt").unlink()

    expected = dab_mm.evaluate(data, tmp_path / "t")
    scores = dab_mm.evaluate(data, detector, score_thr=0.01)
    assert 1 < expected["HOTA"] < 99
    assert scores["sequences"] == expected["sequences"]
    assert "no ground truth for d" in scores["notes"][0]
    assert dab_mm.evaluate(data / "c/gt/gt.txt", detector, score_thr=0.01)["HOTA"] == scores["HOTA"]
    assert not list(temporary_files.iterdir())


def test_what_is_refused(detector, searched, moving_shapes, tmp_path):
    truth = searched / "val.json"
    (tmp_path / "val.json").write_text(truth.read_text().replace('"name": "', '"name": "no '))
    (tmp_path / "loose.txt").write_text("1,1,0,0,9,9,1")
    for arguments, settings, message in [
        ((detector, truth), {}, "Give the ground truth first"),
        ((truth, searched / "found"), dict(device="cpu"), "is no model.*device"),
        ((truth, tmp_path / "absent.pth"), {}, "absent.pth: no such file"),
        ((tmp_path / "val.json", detector), {}, "no class name in common"),
        ((tmp_path / "loose.txt", detector), {}, "lies in no sequence"),
        ((moving_shapes, detector), dict(report=tmp_path), "not for tracks"),
    ]:
        with pytest.raises(InputError, match=message):
            dab_mm.evaluate(*arguments, **settings)
