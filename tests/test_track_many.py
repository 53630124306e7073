"""``dab-mm track`` on several inputs and on ``detections.json``, with its table and its options."""

import csv
import io
import json
import shutil
from dataclasses import fields

import av
import numpy as np
import pytest
from helpers import write_sequence
from hypothesis import given
from hypothesis import strategies as st
from test_track import GAPPY, film, run
from test_video import write_video

import dab_mm
from dab_mm.association.online import OnlineTracker
from dab_mm.association.settings import TrackerSettings
from dab_mm.commands.track_inputs import find_footage
from dab_mm.data.footage import open_footage
from dab_mm.data.images import images_in, read_image
from dab_mm.data.mot_file import new_rows, read_rows
from dab_mm.data.track_table import TrackTable

SMALL = (48, 64)


def read_table(path):
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def steady_box(path, count):
    path.write_text("".join(f"{t},-1,10,5,20,30,0.9\n" for t in range(1, count + 1)))
    return path


@pytest.fixture(scope="module")
def clips(moving_shapes, tmp_path_factory):
    """Two videos of one name, and two sequences whose frames have the same names."""
    folder = tmp_path_factory.mktemp("clips")
    for camera, sequence in (("cam1", "train/a"), ("cam2", "train/b")):
        (folder / camera).mkdir()
        frames = list(map(read_image, images_in(moving_shapes / sequence / "img1")))
        write_video(folder / camera / "video.mp4", frames)
    shutil.copytree(moving_shapes / "val", folder / "val")
    return folder


def test_a_folder_of_videos_with_a_bad_one(checkpoints, clips, tmp_path, capsys, monkeypatch):
    folder = shutil.copytree(clips, tmp_path / "in", ignore=shutil.ignore_patterns("val"))
    (folder / "cam1/bad.mp4").write_text("Damaged.")
    loads, load = [], dab_mm.load_model
    monkeypatch.setattr(
        "dab_mm.apis.checkpoint_predictor.load_model", lambda *x: loads.append(x) or load(*x)
    )
    command = "track", checkpoints("transcenter_demo"), "--score-thr=0", "--out"
    with pytest.raises(SystemExit) as exit:
        run(*command, tmp_path / "all", folder, folder / "cam1/video.mp4")
    printed = capsys.readouterr()
    assert (exit.value.code, len(loads)) == (1, 1) and "bad.mp4: not a readable" in printed.err
    assert "Footage: 2 tracked; 1 failed." in printed.out
    assert f"cam2/video.mp4 -> {tmp_path}/all/video_2.txt. Frames: 4." in printed.out
    run(*command, tmp_path / "alone", folder / "cam2/video.mp4")
    alone = (tmp_path / "alone/video.txt").read_text()
    assert alone.startswith("1,1,") and (tmp_path / "all/video_2.txt").read_text() == alone


def test_what_counts_as_one_footage(tmp_path):
    for name in ("videos/2.mp4", "videos/10.mp4", "mixed/clip.mp4"):
        film(tmp_path / name, 1, SMALL)
    write_sequence(tmp_path / "videos", None, frames=2, images="{}.jpg")  # thumbnails
    write_sequence(tmp_path / "mixed", None, images="{}.png")
    write_sequence(tmp_path / "mixed/masks", None, images="{}.png")
    write_sequence(tmp_path / "set/a", "")
    write_sequence(tmp_path / "set/b", "", frames=0)
    write_sequence(tmp_path, None, frames=1, images="cover.png")
    (tmp_path / "notes.txt").write_text("Sunny.")

    def found(name):
        sources, skipped = find_footage([str(tmp_path / name)])
        return [source.removeprefix(f"{tmp_path}/") for source in sources], sorted(skipped)

    assert found("") == (
        ["mixed", "mixed/clip.mp4", "set/a", "set/b", "videos/2.mp4", "videos/10.mp4"],
        ["neither picture nor video", *["picture that is no frame"] * 6],
    )
    assert found("set/a") == (["set/a"], []) and found("set/a/img1") == (["set/a/img1"], [])


def test_a_sequence_whose_frames_are_a_video_is_tracked_once_under_its_own_name(tmp_path, capsys):
    film(write_sequence(tmp_path / "a/walk", "", frames=0) / "camera.mp4", 2, SMALL)
    write_sequence(tmp_path / "b/train/walk", "", frames=0)
    film(tmp_path / "b/videos/walk.mp4", 2, SMALL)
    for folder in "ab":
        run(
            "track",
            steady_box(tmp_path / "det.txt", 9),
            tmp_path / folder,
            "--out",
            tmp_path / (folder * 2),
        )
        assert "Skipped" not in capsys.readouterr().out
        assert read_rows(tmp_path / (folder * 2) / "walk.txt")["frame"].tolist() == [1, 2]


def test_text_detections_are_for_the_frames_of_a_folder_that_has_a_video_too(tmp_path, capsys):
    film(write_sequence(tmp_path / "walk", None, images="{}.png") / "preview.mp4", 1, SMALL)
    run("track", steady_box(tmp_path / "det.txt", 3), tmp_path / "walk", "--out", tmp_path)
    printed = capsys.readouterr().out
    assert "Frames: 3." in printed and "Skipped: 1 other footage" in printed


def test_a_second_run_into_the_same_folder_skips_its_own_videos(checkpoints, tmp_path, capsys):
    film(tmp_path / "a.mp4", 1, SMALL), film(tmp_path / "b.mp4", 1, SMALL)
    for _ in range(2):
        run("track", checkpoints("detr_r50"), tmp_path, "--out", tmp_path)
    assert "Skipped: 8 written by dab-mm." in capsys.readouterr().out
    assert sorted(path.stem for path in tmp_path.glob("*.mp4")) == ["a", "a_2", "b", "b_2"]


@pytest.fixture(scope="module")
def detections(checkpoints, clips, tmp_path_factory):
    out = tmp_path_factory.mktemp("found")
    run("detect", checkpoints("detr_r50"), clips, "--out", out, "--no-pictures")
    return out / "detections.json"


def edited(detections, path, edit):
    contents = json.loads(detections.read_text())
    edit(contents)
    path.write_text(json.dumps(contents))
    return path


def without_digests(contents):
    for image in contents["images"]:
        del image["digest"], image["frame"]


@pytest.mark.parametrize("edit", [len, without_digests])
def test_ready_detections_give_the_detectors_tracks(checkpoints, clips, detections, edit, tmp_path):
    ready = edited(detections, tmp_path / "detections.json", edit)
    footage = clips / "cam2/video.mp4", clips / "val/d"
    options = (
        "--score-thr=0",
        "--no-video",
        "--no-with-appearance",
        "--classes",
        "triangle",
        "square",
    )
    run("track", checkpoints("detr_r50"), *footage, "--out", tmp_path / "direct", *options)
    run("track", ready, *footage, "--out", tmp_path / "ready", *options)
    for name in ("video", "d"):
        direct, found = (read_rows(tmp_path / f"{out}/{name}.txt") for out in ("direct", "ready"))
        columns = ["frame", "id", "category"]
        assert len(direct) and found[columns].tolist() == direct[columns].tolist()
        np.testing.assert_allclose(found["box"], direct["box"], atol=2e-3)
    names = json.loads((tmp_path / "ready/d.classes.json").read_text())
    assert names == {"2": "square", "3": "triangle"}


def test_footage_is_known_by_its_contents(clips, detections, tmp_path, capsys):
    shutil.copy(clips / "cam2/video.mp4", moved := tmp_path / "renamed.mp4")
    other = film(tmp_path / "cam2/video.mp4", 4, SMALL)
    options = "--out", tmp_path / "out", "--score-thr=0", "--no-video"
    with pytest.raises(SystemExit):
        run("track", detections, clips / "cam2/video.mp4", moved, other, *options)
    assert f"{other}: {detections} has no detections for this" in capsys.readouterr().err
    assert len({path.read_text() for path in (tmp_path / "out").glob("*.txt")}) == 1
    assert len(list((tmp_path / "out").glob("*.txt"))) == 2


def test_frames_that_the_detector_never_saw_are_counted(clips, detections, tmp_path, capsys):
    def interrupted(contents):
        contents["images"] = contents["images"][:3]
        contents["annotations"] = [box for box in contents["annotations"] if box["image_id"] <= 3]

    ready = edited(detections, tmp_path / "part.json", interrupted)
    with pytest.raises(SystemExit):
        run("track", ready, clips / "cam1/video.mp4", "--out", tmp_path, "--score-thr=0")
    printed = capsys.readouterr()
    assert "Frames: 3." in printed.out and "1 of its frames are not in" in printed.err


def test_tracks_start_at_the_checkpoints_threshold(clips, detections, tmp_path):
    def weak_boxes(contents):
        assert contents["info"] == {"best_score_thr": None}
        contents["info"]["best_score_thr"] = 0.2
        contents["annotations"] = [
            dict(image_id=id, category_id=1, bbox=[left, 5, 20, 30], score=score)
            for id in range(1, 5)
            for left, score in ((10, 0.25), (50, 0.15))
        ]

    ready = edited(detections, tmp_path / "weak.json", weak_boxes)
    run("track", ready, clips / "cam1/video.mp4", "--out", tmp_path, "--no-video")
    assert set(read_rows(tmp_path / "video.txt")["score"]) == {0.25}


def test_ready_detections_that_are_unusable(clips, detections, tmp_path):
    truth = edited(detections, tmp_path / "truth.json", lambda x: x["annotations"][0].pop("score"))
    for ready, options, cause in (
        (truth, [], "truth.json: not a file of detections: a box has no 'score'"),
        (detections, ["--classes", "car"], "has no class 'car'"),
        (steady_box(tmp_path / "det.txt", 1), [], "is of one footage, not of 4"),
    ):
        with pytest.raises(SystemExit, match=cause):
            run("track", ready, clips, "--out", tmp_path, *options)


def test_the_table_has_true_times_and_names_as_text(tmp_path, capsys):
    milliseconds = [0, 40, 80, 500, 540]
    clip = write_video(
        tmp_path / "a.mp4", [np.zeros((*SMALL, 3), np.uint8)] * 5, None, milliseconds
    )
    boxes = (f"{t},-1,{30 * c},5,20,30,0.9,{c}\n" for t in range(1, 6) for c in (2, 3, 4))
    (tmp_path / "det.txt").write_text("".join(boxes))
    (tmp_path / "det.classes.json").write_text(json.dumps({2: "=1+1", 3: "자동차, 小", 4: "bus"}))
    out = tmp_path / "out"
    run("track", tmp_path / "det.txt", clip, "--out", out, "--classes", "=1+1", "자동차, 小")
    assert "Frames: 5. Tracks: 2. Frames a second: " in capsys.readouterr().out
    table = read_table(out / "a.csv")
    assert table[-2] == dict(
        frame="5", seconds="0.540", id="1", score="0.900", left="60.000", top="5.000",
        width="20.000", height="30.000", **{"class": "'=1+1"},
    )  # fmt: skip
    assert table[-1]["class"] == "자동차, 小"
    with av.open(str(out / "a.mp4")) as file:
        assert [round(1000 * frame.time) for frame in file.decode(video=0)] == milliseconds
    run("track", tmp_path / "det.txt", clip, "--out", out, "--frame-rate", 2)
    assert read_table(out / "a.csv")[-1]["seconds"] == "2.000"


@given(st.text('=+-@\uff1d;,"\t\r\n a', max_size=6), st.sampled_from(",;\t"))
def test_no_cell_is_a_formula_whichever_separator_a_spreadsheet_expects(name, separator):
    TrackTable(file := io.StringIO(newline="")).add(new_rows(1), 0, [name])
    file.seek(0)
    cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@\uff1d"))]
    assert separator != "," or cells[-6].replace("'", "") == name


@pytest.mark.parametrize("suffix", ["avi", "mkv", "ts", "h264"])
def test_seconds_count_from_the_first_frame_though_frames_are_stored_out_of_order(suffix, tmp_path):
    frames = [np.full((*SMALL, 3), shade, np.uint8) for shade in range(12)]
    path = write_video(tmp_path / f"a.{suffix}", frames, "h264")
    if suffix == "ts":  # recordings that were joined, so the clock jumps back
        path.write_bytes(path.read_bytes() * 2)
    seconds = [frame.seconds for frame in open_footage(str(path)).frames]
    assert seconds == pytest.approx(np.arange(24 if suffix == "ts" else 12) / 25)


def test_a_setting_changes_the_tracks(tmp_path):
    (tmp_path / "det.txt").write_text(GAPPY + "8,-1,18,5,20,30,0.9\n")
    command = "track", tmp_path / "det.txt", film(tmp_path / "a.mp4", 8, SMALL), "--no-video"
    for options, ids in (([], {1}), (["--sleep-frames", 1], {1, 2})):
        run(*command, "--out", tmp_path, *options)
        assert set(read_rows(tmp_path / "a.txt")["id"]) == ids
    with pytest.raises(SystemExit, match="match_thr must be between 0 and 1"):
        run(*command, "--out", tmp_path, "--match-thr", 2)


@pytest.mark.parametrize("is_ready", [False, True])
def test_every_setting_and_the_picture_reach_the_tracker(
    is_ready, checkpoints, tmp_path, monkeypatch
):
    options, expected, calls, update = [], {}, [], OnlineTracker.update
    for setting in fields(TrackerSettings):
        flag, value = setting.name.replace("_", "-"), setting.default
        if setting.type is bool and flag != "public":
            options.append(f"--no-{flag}" if value else f"--{flag}")
            expected[setting.name] = not value
        elif setting.type is not bool:
            others = {int: lambda x: x + 1, float: lambda x: x / 2, str: str}
            expected[setting.name] = others[setting.type](value)
            options.append(f"--{flag}={expected[setting.name]}")

    def spy(tracker, frame, *more):
        calls.append((tracker.settings, frame.image.shape))
        return update(tracker, frame, *more)

    monkeypatch.setattr(OnlineTracker, "update", spy)
    first = steady_box(tmp_path / "det.txt", 1) if is_ready else checkpoints("detr_r50")
    run("track", first, film(tmp_path / "a.mp4", 1, SMALL), "--out", tmp_path, *options)
    assert calls == [(TrackerSettings(**expected), (*SMALL, 3))]
