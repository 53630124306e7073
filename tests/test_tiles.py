"""``--tile`` and `tile`, and what a summary says about large images."""

import json

import cv2
import numpy as np
import pytest

from dab_mm import Detector, InputError, Tracker
from dab_mm.apis.checkpoint_predictor import CheckpointPredictor
from dab_mm.checkpoints import native
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.cli import main
from dab_mm.inference.decoding import ScoredBoxes

NAME = "dab_detr_finetune"
NOISE = np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8)
OBJECTS = {50: [5, 5, 15, 15], 100: [80, 20, 130, 70], 150: [20, 110, 290, 190]}  # by their grey
SCENE = np.zeros((200, 300, 3), np.uint8)
for grey, (left, top, right, bottom) in OBJECTS.items():
    SCENE[top:bottom, left:right] = grey


@pytest.fixture
def batch_sizes(monkeypatch):
    """Makes the model one that finds the objects of `SCENE` in tiles, and is blind in the whole."""
    sizes = []

    def find(view):
        rectangles = [cv2.boundingRect(np.uint8(view[..., 0] == grey)) for grey in OBJECTS]
        rows = [(x, y, x + w, y + h) for x, y, w, h in rectangles if w and len(view) < len(SCENE)]
        boxes = np.array(rows, np.float32).reshape(-1, 4)
        return ScoredBoxes(boxes, np.full(len(rows), 0.9), np.zeros(len(rows), int))

    def predict(self, batch):
        sizes.append(len(batch))
        return list(map(find, batch))

    def predict_with_appearance(self, view):
        return find(
            view
        ), lambda boxes: view[boxes[:, 1].astype(int), boxes[:, 0].astype(int)] * 1.0

    monkeypatch.setattr(CheckpointPredictor, "prepare", lambda self, view: view)
    monkeypatch.setattr(CheckpointPredictor, "predict", predict)
    monkeypatch.setattr(CheckpointPredictor, "predict_with_appearance", predict_with_appearance)
    return sizes


def test_a_detector_gives_whole_objects_from_batches_of_tiles(checkpoints, batch_sizes):
    found = Detector(checkpoints(NAME), tile=100, batch_size=5)(SCENE)
    assert sorted(found.boxes.tolist()) == sorted(OBJECTS.values())
    assert batch_sizes == [5, 5, 2, 1]


@pytest.mark.usefixtures("batch_sizes")
def test_a_tracker_gets_each_object_with_its_own_appearance(checkpoints):
    tracks = Tracker(checkpoints(NAME), tile=100).update(SCENE)
    assert sorted(tracks.boxes.round().tolist()) == sorted(OBJECTS.values())
    greys = tracks.frame.embeddings[:, 0].tolist()
    assert dict(zip(greys, tracks.frame.corners.tolist(), strict=True)) == OBJECTS


def test_an_image_no_larger_than_a_tile_gives_the_untiled_result(checkpoints):
    tiled, untiled = (Detector(checkpoints(NAME), tile=tile)(NOISE) for tile in (300, None))
    assert len(tiled) and (tiled.boxes == untiled.boxes).all()
    assert (tiled.scores == untiled.scores).all()


def test_an_export_gives_the_checkpoints_result(checkpoints, exports):
    ours, exported = (Detector(file(NAME), tile=200)(NOISE) for file in (checkpoints, exports))
    assert len(ours) > len(Detector(checkpoints(NAME))(NOISE))
    np.testing.assert_allclose(np.sort(exported.boxes, 0), np.sort(ours.boxes, 0), atol=0.05)


@pytest.mark.parametrize(("command", "kind"), [("detect", "Images"), ("track", "Frames")])
def test_the_summary_counts_what_is_shrunk_too_far(command, kind, checkpoints, tmp_path, capsys):
    (folder := tmp_path / "large").mkdir()
    for name in ("1.png", "2.png"):
        cv2.imwrite(str(folder / name), np.zeros((600, 800, 3), np.uint8))

    def summary(training_image_size, *flags):
        model, stored = tmp_path / "model.pth", read_checkpoint(checkpoints(NAME))
        native.write_with_notes(model, stored, training_image_size=training_image_size)
        main([command, str(model), str(folder), "--out", str(tmp_path / "out"), *flags])
        return capsys.readouterr().out

    warned = summary((200, 150))
    assert f"{kind} shrunk far more than the model's training images were: 2." in warned
    assert "--tile" in warned and "--short-side" in warned
    assert "shrunk" not in summary((800, 600))
    tiled = summary((600, 600), "--tile")
    assert f"{kind} larger than a tile of 600x600: 2." in tiled and "shrunk" not in tiled


@pytest.mark.usefixtures("batch_sizes")
def test_eval_scores_the_tiled_detections(checkpoints, tmp_path, capsys):
    cv2.imwrite(str(tmp_path / "scene.png"), SCENE)
    boxes = [[x, y, right - x, bottom - y] for x, y, right, bottom in OBJECTS.values()]
    truth = dict(
        images=[dict(id=1, file_name="scene.png", width=300, height=200)],
        annotations=[dict(image_id=1, category_id=1, bbox=box) for box in boxes],
        categories=[dict(id=1, name="circle")],
    )
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    main(["eval", str(tmp_path / "truth.json"), str(checkpoints(NAME)), "--json", "--tile", "100"])
    assert json.loads(capsys.readouterr().out)["AP"] == pytest.approx(100)


def test_what_cannot_be_tiled_is_refused(checkpoints, tmp_path):
    with pytest.raises(InputError, match="takes no tiles"):
        Tracker(checkpoints("transcenter_demo"), tile=True)
    detector = Detector(checkpoints(NAME), tile=200)
    with pytest.raises(InputError, match="no one query"):
        detector.explain(detector(NOISE))
    with pytest.raises(SystemExit, match="either --tile or --explain"):
        main(["detect", "absent.pth", "absent.png", "--out", str(tmp_path), "--tile", "--explain"])
