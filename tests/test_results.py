"""`Detections` and `Tracks`: selecting, converting, and a checkpoint's own threshold."""

import json

import numpy as np
import pytest

from dab_mm import Detections, Detector, InputError, Tracker, Tracks, load_model
from dab_mm.association.frames import Frame
from dab_mm.checkpoints import native
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.cli import main
from dab_mm.data.images import read_image

BOXES = np.arange(12, dtype=np.float32).reshape(3, 4)
SCORES, LABELS, IDS = np.float32([0.75, 0.5, 0.25]), np.array([1, 0, 1]), np.array([7, 8, 9])
CLASSES, IMAGE = ("cat", "dog"), np.zeros((20, 20, 3), np.uint8)
FOUND = Detections(BOXES, SCORES, LABELS, CLASSES, IMAGE)
TRACKS = Tracks(BOXES, IDS, SCORES, LABELS, CLASSES, IMAGE, Frame(BOXES, SCORES, LABELS))


@pytest.mark.parametrize(
    "selection, indices",
    [(LABELS == 1, [0, 2]), ([2, 0], [2, 0]), (slice(1, None), [1, 2]), (-1, [2]), ([], [])],
)
@pytest.mark.parametrize("objects", [FOUND, TRACKS])
def test_a_selection_keeps_each_object_whole(objects, selection, indices):
    selected = objects[selection]
    assert type(selected) is type(objects) and selected.plot().shape == IMAGE.shape
    assert selected.to_rows() == [objects.to_rows()[index] for index in indices]


def test_a_wrong_mask_is_refused():
    with pytest.raises(IndexError):
        FOUND[[True, False]]
    with pytest.raises(TypeError, match="mask"):
        FOUND[FOUND.names == "cat"]


def test_rows_are_plain():
    row = dict(name="cat", label=0, score=0.5, left=4, top=5, right=6, bottom=7)
    assert json.loads(json.dumps(FOUND.to_rows()))[1] == row
    assert json.loads(json.dumps(TRACKS.to_rows()))[1] == dict(row, id=8)


def test_supervision_takes_them():
    sv = pytest.importorskip("supervision")
    names = {"class_name": np.array(["dog", "cat", "dog"])}
    expected = dict(xyxy=BOXES, confidence=SCORES, class_id=LABELS, data=names)
    assert FOUND.to_supervision() == sv.Detections(**expected)
    assert TRACKS.to_supervision() == sv.Detections(**expected, tracker_id=IDS)
    assert TRACKS[[]].to_supervision().is_empty()


def with_threshold(checkpoint, score_thr, path):
    native.write_with_notes(path, read_checkpoint(checkpoint), score_thr=score_thr)
    return path


def test_pictures_and_tracks_use_the_stored_threshold(checkpoints, shapes, tmp_path):
    plain, image = checkpoints("dab_detr_r50"), shapes / "images/val_0.png"
    everything = Detector(plain)(image)
    score_thr, lower = everything.scores[2:4].mean().item(), everything.scores[5:7].mean().item()
    stored = with_threshold(plain, score_thr, tmp_path / "stored.pth")
    main(["convert", str(stored), str(converted := tmp_path / "converted.pth")])
    assert load_model(converted).best_score_thr == score_thr

    usual, best, fuller = (everything.plot(thr) for thr in (0.3, score_thr, lower))
    assert (everything.plot() == usual).all() and (best != usual).any() and (best != fuller).any()
    assert (Detector(stored)(image).plot() == best).all()
    assert (Detector(stored, score_thr=lower)(image).plot() == fuller).all()
    main(["detect", str(stored), str(image), "--out", str(tmp_path)])
    assert (read_image(tmp_path / "pictures/val_0.png") == best).all()
    written = json.loads((tmp_path / "detections.json").read_text())["annotations"]
    assert len(written) == len(everything)

    assert len(Tracker(plain).update(image)) == (everything.scores >= 0.6).sum() != 3
    assert len(Tracker(stored, duplicate_iou=1).update(image)) == 3
    assert len(Tracker(stored, score_thr=lower, duplicate_iou=1).update(image)) == 6


def test_a_stored_threshold_must_be_a_score(checkpoints, tmp_path):
    with pytest.raises(InputError, match=r"odd\.pth: its score_thr is 'high'"):
        load_model(with_threshold(checkpoints("dab_detr_r50"), "high", tmp_path / "odd.pth"))
