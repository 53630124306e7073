"""MOTChallenge scores and result files, against known answers and TrackEval on files."""

from pathlib import Path

import pytest
import torch
from helpers import SHARED, needs_shared, trackeval_scores, write_sequence
from mmdet.registry import DATASETS, METRICS
from mmengine.structures import InstanceData

from dab_mm.commands.evaluate import score_files
from dab_mm.compat import import_trackeval
from dab_mm.config_files import read_config
from dab_mm.data.mot_file import corners, in_frame, read_class_names, read_rows
from dab_mm.data.mot_sequences import read_truth
from dab_mm.evaluation.mot_scores import TrackedClip, score_clips

WALK = "".join(f"{t},0,{10.7 + t},5.6,3.9,6.9,1,1,1\n" for t in (1, 2, 3))


def evaluate(folder, results, classes=None, **settings):
    """Send `results`, the text of a result file for each sequence, through the metric."""
    data = DATASETS.build(
        dict(
            type="dab_mm.MOTDataset",
            data_prefix=dict(img_path=str(folder)),
            metainfo=dict(classes=classes),
            test_mode=True,
            pipeline=read_config("transcenter_demo").test_pipeline,
        )
    )
    metric = METRICS.build(dict(type="dab_mm.MOTChallengeMetric", **settings))
    metric.dataset_meta = data.metainfo
    for index in range(len(data)):
        video = data[index]["data_samples"]
        (folder / "given.txt").write_text(results.get(video[0].video_id, ""))
        rows = in_frame(read_rows(folder / "given.txt"), video[0].frame_number)
        video[0].pred_track_instances = InstanceData(
            bboxes=torch.tensor(corners(rows)).float(),
            scores=torch.ones(len(rows)),
            labels=torch.tensor(rows["category"].tolist()).long() - 1,
            instances_id=torch.tensor(rows["id"].tolist()).long(),
        )
        metric.process({}, [video.to_dict()])
    return {name.split("/")[1]: value for name, value in metric.evaluate(len(data)).items()}


@needs_shared
@pytest.mark.parametrize(
    "folder, expected",
    [
        ("MOT17_labels/train/MOT17-05-FRCNN", [53.255, 56.600, 63.228, 380, 2602, 20]),
        ("MOT17_labels/train/MOT17-09-FRCNN", [61.439, 70.160, 72.698, 168, 1412, 9]),
        ("MOT15/train/TUD-Stadtmitte", [39.785, 56.401, 64.462, 45, 452, 7]),
    ],
)
def test_known_scores(folder, expected):
    path = SHARED / "data" / folder
    results = read_rows(SHARED / f"data/results/{path.name}.txt")
    scores = score_clips([TrackedClip(*read_truth(path / "gt/gt.txt", path.name), results)]).overall
    ratios = [round(100 * scores[name], 3) for name in ("HOTA", "MOTA", "IDF1")]
    assert [*ratios, scores["FP"], scores["FN"], scores["IDSW"]] == expected
    report = score_files(path, SHARED / "data/results")
    assert [report[name] for name in ("HOTA", "MOTA", "IDF1", "FP", "FN", "IDSW")] == expected


def test_a_perfect_tracker_scores_one_on_fractional_boxes_and_any_ids(tmp_path):
    write_sequence(tmp_path / "a", WALK)
    scores = evaluate(tmp_path, {"a": WALK.replace(",0,", f",{10**12},")})
    assert [scores[name] for name in ("HOTA", "MOTA", "IDF1")] == [1, 1, 1]


def test_classes_are_scored_each_by_itself(tmp_path):
    truth = WALK + "".join(f"{t},1,30,5,9,9,1,2,1\n" for t in (1, 2, 3))
    write_sequence(tmp_path / "a", truth)
    assert evaluate(tmp_path, {"a": truth})["HOTA"] == 1
    scores = evaluate(tmp_path, {"a": truth.replace(",1,2,1", ",1,1,1")})
    assert (scores["TP"], scores["FP"], scores["FN"]) == (3, 3, 3)


def test_a_class_that_the_split_lacks_is_a_false_positive(tmp_path):
    write_sequence(tmp_path / "a", WALK)
    results = {"a": WALK + "1,1,30,5,9,9,1,2,1"}
    assert evaluate(tmp_path, results, ("person", "class 2"))["FP"] == 1
    assert evaluate(tmp_path, results, ("person", "kite"))["FP"] == 0  # never labelled here


@pytest.mark.parametrize(
    "name, category, false_positives",
    [("MOT17-01", 2, 0), ("MOT20-01", 2, 0), ("own", 2, 1), ("MOT17-01", 6, 1), ("MOT20-01", 6, 0)],
)
def test_distractors_depend_on_the_benchmark(name, category, false_positives, tmp_path):
    write_sequence(tmp_path / name, WALK + f"1,1,30,5,9,9,0,{category},1")
    scores = evaluate(tmp_path, {name: WALK + "1,1,30,5,9,9,1,1,1"})
    assert (scores["FP"], scores["FN"]) == (false_positives, 0)


def test_empty_sequences_are_scored_and_unlabelled_ones_only_written(tmp_path):
    for name, truth in dict(missed=WALK, empty="", unlabelled=None).items():
        write_sequence(tmp_path / "data" / name, truth)
    results, out = dict(empty=WALK, unlabelled=WALK), tmp_path / "out"
    scores = evaluate(tmp_path / "data", results, outfile_prefix=str(out))
    assert (scores["TP"], scores["FP"], scores["FN"]) == (0, 3, 3)
    lengths = {path.stem: len(read_rows(path)) for path in out.glob("*.txt")}
    assert lengths == dict(missed=0, empty=3, unlabelled=3)
    assert evaluate(tmp_path / "data/unlabelled", results) == {}


def test_result_files_suit_trackeval_and_nothing_else_is_touched(tmp_path):
    trackeval, names = import_trackeval(), ["MOT17-02-DPM", "MOT17-02-SDP"]
    for name in names:
        write_sequence(tmp_path / "data" / name, WALK + "2,1,30,5,9,9,0,7,1\n3,2,50,5,9,9,1,1,1")
    out = tmp_path / "trackers/ours"
    out.mkdir(parents=True)
    (out / "notes.md").write_text("mine")
    installed = set(Path(trackeval.__file__).parents[1].iterdir())
    results = {names[0]: WALK.replace("3,0,13.7", "3,5,14.3") + "2,1,30,5,9,9,1,1,1"}
    for _ in range(2):
        scores = evaluate(tmp_path / "data", results, outfile_prefix=str(out))
    assert (out / "notes.md").read_text() == "mine"
    assert set(Path(trackeval.__file__).parents[1].iterdir()) == installed
    first_row = (out / f"{names[1]}.txt").read_text().splitlines()[0]
    assert first_row == "1,0,11.700,5.600,3.900,6.900,1.000,-1,-1,-1"

    for name, expected in trackeval_scores(tmp_path / "data", out, dict.fromkeys(names, 3)).items():
        assert 0 < scores[name] == pytest.approx(expected) != 1


def test_result_files_carry_class_names_and_replace_only_their_own(tmp_path):
    sequence = write_sequence(tmp_path / "data/a", WALK.replace(",1,1,1", ",1,2,1"))
    (sequence / "gt/labels.txt").write_text("bus\ncar\n")
    (tmp_path / "a.txt").write_text("mine")
    for results in ("", WALK):
        scores = evaluate(sequence, {"a": results}, ("Car", "bus"), outfile_prefix=str(tmp_path))
    assert (tmp_path / "a.txt").read_text() == "mine"
    assert read_class_names(tmp_path / "a_2.classes.json") == {1: "bus", 2: "Car"}
    assert scores["MOTA"] == 1 and score_files(sequence, tmp_path / "a_2.txt")["MOTA"] == 100


def test_an_error_inside_trackeval_reaches_the_caller_and_leaves_no_log(tmp_path, monkeypatch):
    trackeval = import_trackeval()
    monkeypatch.setattr(trackeval.metrics.HOTA, "eval_sequence", lambda *_: 1 / 0)
    log = Path(trackeval.Evaluator.get_default_eval_config()["LOG_ON_ERROR"])
    write_sequence(tmp_path / "clip", WALK)
    with pytest.raises(ZeroDivisionError):
        evaluate(tmp_path, {"clip": WALK})
    assert not log.exists()


def test_mmdetections_interpolation_fills_gaps(tmp_path):
    pytest.importorskip("sklearn")
    truth = WALK + "4,0,14.7,5.6,3.9,6.9,1,1,1\n"
    write_sequence(tmp_path / "a", truth, frames=4)
    gappy = {"a": truth.replace(truth.splitlines(True)[1], "")}
    filling = [dict(type="InterpolateTracklets", min_num_frames=1)]
    assert evaluate(tmp_path, gappy)["FN"] == 1
    assert evaluate(tmp_path, gappy, postprocess_tracklet_cfg=filling)["FN"] == 0
    assert evaluate(tmp_path, {}, postprocess_tracklet_cfg=filling)["FN"] == 4
