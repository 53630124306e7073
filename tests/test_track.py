"""``dab-mm track``, and ``dab-mm eval`` on its results."""

import json
import shutil
import subprocess
import sys

import av
import cv2
import numpy as np
import pytest
from helpers import trackeval_scores, write_sequence

import dab_mm
from dab_mm.cli import main
from dab_mm.data.images import images_in
from dab_mm.data.mot_file import corners, in_frame, read_rows
from dab_mm.data.video import read_frames, video_writer
from dab_mm.outputs import RECORD

GAPPY = "".join(f"{t},-1,{10 + t},5,20,30,0.9\n" for t in (1, 2, 6, 7))


def run(*arguments):
    main(list(map(str, arguments)))


def film(path, count=7, size=(361, 641), frame_rate=12.5):
    with video_writer(path, frame_rate) as write:
        for _ in range(count):
            write(np.full((*size, 3), (200, 0, 0), np.uint8))
    return path


def length_and_rate(path):
    with av.open(str(path)) as file:
        stream = file.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        return len(list(file.decode(stream))), stream.average_rate


@pytest.mark.parametrize("detections, frames", [(GAPPY, [1, 2, 6, 7]), ("", [])])
def test_every_frame_is_written_at_its_rate_blank_or_not(detections, frames, tmp_path, capsys):
    (tmp_path / "det.txt").write_text(detections)
    run("track", tmp_path / "det.txt", film(tmp_path / "a b.mp4"), "--out", tmp_path / "new/out")
    assert f"Frames: 7. Tracks: {int(bool(frames))}." in capsys.readouterr().out
    assert length_and_rate(tmp_path / "new/out/a b.mp4") == (7, 12.5)
    last = list(read_frames(tmp_path / "new/out/a b.mp4"))[-1][1]
    np.testing.assert_allclose(last[300, 600], (200, 0, 0), atol=8)
    rows = read_rows(tmp_path / "new/out/a b.txt")
    assert (rows["frame"].tolist(), rows["id"].tolist()) == (frames, [1] * len(frames))


def test_odd_frames_from_a_folder(tmp_path):
    folder = write_sequence(tmp_path / "frames", None, images="{}.png", size=(641, 361))
    (tmp_path / "det.txt").write_text("")
    run("track", tmp_path / "det.txt", folder, "--out", tmp_path, "--frame-rate", 12.5)
    assert length_and_rate(tmp_path / "frames.mp4") == (3, 12.5)


@pytest.mark.parametrize("name", ["transcenter_demo", "detr_r50"])
def test_command_and_api_agree(checkpoints, name, moving_shapes, tmp_path):
    explain = ["--explain"] * name.startswith("trans")
    run(
        "track",
        checkpoints(name),
        moving_shapes / "val/c",
        "--out",
        tmp_path,
        "--score-thr=0",
        *explain,
    )
    assert len(list(tmp_path.glob("c*.mp4"))) == 1 + len(explain)
    tracker, results = dab_mm.Tracker(checkpoints(name), score_thr=0), read_rows(tmp_path / "c.txt")
    for number, path in enumerate(images_in(moving_shapes / "val/c/img1"), 1):
        tracks, rows = tracker.update(path), in_frame(results, number)
        assert len(tracks) and tracks.ids.tolist() == rows["id"].tolist()
        assert (tracks.labels + 1).tolist() == rows["category"].tolist()
        np.testing.assert_allclose(tracks.boxes, corners(rows), atol=2e-3)
    assert (tracks.plot() != tracks.image).any()

    only = dab_mm.Tracker(checkpoints(name), classes=tracks.names[:1], score_thr=0).update(path)
    assert set(only.names) == {tracks.names[0]}


def test_eval_agrees_with_trackeval_twice_and_needs_no_frames(tmp_path, capsys):
    truth = "".join(f"{t},3,{11 + t},5,20,30,1,1,1\n" for t in range(1, 8)) + "1,4,50,5,9,9,0,7,1"
    sequence = write_sequence(tmp_path / "data/MOT17-02-SDP", truth, frames=0)
    (tmp_path / "det.txt").write_text(GAPPY + "1,-1,50,5,9,9,0.9\n1,-1,90,5,9,9,0.9")
    out = tmp_path / "trackers/ours"
    for truth, results in (
        (tmp_path / "data", out),
        (sequence / "gt/gt.txt", out / f"{sequence.name}.txt"),
    ):
        run("track", tmp_path / "det.txt", sequence, "--out", out)
        expected = trackeval_scores(tmp_path / "data", out, {sequence.name: 7})
        capsys.readouterr()
        run("eval", truth, results, "--json")
        report = json.loads(capsys.readouterr().out)
        assert {name: report[name] / 100 for name in expected} == pytest.approx(expected, abs=1e-5)
        assert (report["TP"], report["FP"]) == (4, 1)


@pytest.mark.parametrize(
    "fault, status",
    [(KeyboardInterrupt, 130), (MemoryError, 1), (FloatingPointError("NaN"), 1)],
)
def test_an_early_end_leaves_valid_files(checkpoints, fault, status, tmp_path, monkeypatch):
    update = dab_mm.Tracker.update

    def failing(tracker, frame):
        if tracker._frame_id == 3:
            raise fault
        return update(tracker, frame)

    monkeypatch.setattr(dab_mm.Tracker, "update", failing)
    source, out = film(tmp_path / "clip.mp4", size=(48, 64)), tmp_path / "out"
    with pytest.raises(SystemExit) as exit:
        run("track", checkpoints("transcenter_demo"), source, "--out", out)
    assert exit.value.code == status
    assert sorted(path.name for path in out.iterdir()) == [
        RECORD,
        "clip.classes.json",
        "clip.csv",
        "clip.mp4",
        "clip.txt",
    ]
    assert length_and_rate(out / "clip.mp4")[0] == 3
    assert set(read_rows(out / "clip.txt")["frame"]) == {1, 2, 3}


def test_a_video_that_a_phone_stored_sideways_is_turned_upright(tmp_path):
    stored = np.zeros((48, 64, 3), np.uint8)
    stored[:16, :16] = 255
    with av.open(str(tmp_path / "phone.mp4"), "w") as file:
        stream = file.add_stream("h264", 10, width=64, height=48)
        stream.set_display_rotation(-90)
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(stored, "bgr24")), *stream.encode()])
    ((_, frame),) = read_frames(tmp_path / "phone.mp4")
    by_opencv = cv2.VideoCapture(str(tmp_path / "phone.mp4")).read()[1]
    assert frame.shape == (64, 48, 3) and frame[:12, -12:].min() > 200
    assert np.abs(frame.astype(int) - by_opencv).mean() < 2


def test_no_box_is_below_the_score_threshold(tmp_path):
    scores = [0.95, 0.5, 0.9, 0.2, 0.99]
    rows = (f"{t},-1,{10 + t},5,20,30,{score}\n" for t, score in enumerate(scores, 1))
    (tmp_path / "det.txt").write_text("".join(rows))
    clip = film(tmp_path / "clip.mp4", size=(48, 64))
    for options, expected in (([], scores), (["--score-thr", 0.9], [0.95, 0.9, 0.99])):
        run("track", tmp_path / "det.txt", clip, "--out", tmp_path, "--no-video", *options)
        found = read_rows(tmp_path / "clip.txt")
        assert found["score"].tolist() == expected and set(found["id"]) == {1}


def test_class_names_are_saved_unless_they_are_made_up(checkpoints, tmp_path):
    clip, names = film(tmp_path / "clip.mp4", 1, (48, 64)), tmp_path / "out/clip.classes.json"
    run("track", checkpoints("detr_r50"), clip, "--out", names.parent, "--classes", "triangle")
    assert json.loads(names.read_text()) == {"3": "triangle"}
    (tmp_path / "det.txt").write_text("1,-1,10,5,20,30,0.9,2,-1,-1")
    run("track", tmp_path / "det.txt", clip, "--out", names.parent)
    assert not names.exists()
    (tmp_path / "det.classes.json").write_text('{"2": "car"}')
    run("track", tmp_path / "det.txt", clip, "--out", names.parent)
    assert json.loads(names.read_text()) == {"2": "car"}


def test_a_damaged_frame_is_named_and_the_others_keep_their_numbers(checkpoints, tmp_path, capsys):
    folder = write_sequence(tmp_path / "frames", None, images="{}.png")
    (folder / "2.png").write_text("Damaged.")
    (folder / "notes.txt").write_text("Not a picture.")
    with pytest.raises(SystemExit) as exit:
        run("track", checkpoints("transcenter_demo"), folder, "--out", tmp_path, "--score-thr=0")
    printed = capsys.readouterr()
    assert exit.value.code == 1 and "2.png: not a" in printed.err and "Skipped: 1 " in printed.out
    assert set(read_rows(tmp_path / "frames.txt")["frame"]) == {1, 3}


def test_inputs_that_are_unusable(checkpoints, tmp_path):
    clip, checkpoint = film(tmp_path / "clip.mp4", size=(48, 64)), checkpoints("detr_r50")
    shutil.copy(__file__, tmp_path / "text.avi")
    (tmp_path / "empty").mkdir()
    for arguments, cause in (
        ([tmp_path / "text.avi"], "text.avi: not a readable video"),
        ([tmp_path / "absent.mp4"], "absent.mp4: no such file"),
        ([tmp_path / "empty"], "holds no images"),
        ([clip, "--explain"], "needs a TransCenter checkpoint"),
    ):
        with pytest.raises(SystemExit, match=cause):
            run("track", checkpoint, *arguments, "--out", tmp_path)
    assert length_and_rate(clip)[0] == 7


@pytest.mark.parametrize("flag", ["--tile", "--short-side"])
def test_ready_detections_refuse_a_flag_that_would_change_the_search(flag, tmp_path):
    (tmp_path / "det.txt").write_text(GAPPY)
    with pytest.raises(SystemExit, match=f"det.txt: is not a model, .*{flag}"):
        run("track", tmp_path / "det.txt", film(tmp_path / "a.mp4"), flag, 320, "--out", tmp_path)


def test_help_imports_nothing_heavy_and_version_names_the_stack():
    code = "import sys, dab_mm.cli\ntry: dab_mm.cli.main(['--help'])\nfinally: print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "export" in imported and not {"torch", "cv2", "numpy"} & set(imported)
    version = subprocess.check_output([sys.executable, "-m", "dab_mm", "--version"], text=True)
    assert "mmdet 3" in version and "dab-mm's CPU kernel" in version
