"""A video with its gt.txt, as CVAT exports it, in the place of a sequence's images."""

import os
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import SHARED
from hypothesis import given
from hypothesis import strategies as st
from test_clip_data import dataset
from test_tracking_tools import run
from test_video import numbered_frame, write_video

import dab_mm
from dab_mm import InputError
from dab_mm.cli import main
from dab_mm.config_files import read_config
from dab_mm.data import frame_cache
from dab_mm.data.images import read_image
from dab_mm.data.media import open_media
from dab_mm.data.mot_sequences import read_sequences
from dab_mm.outputs import Outputs
from dab_mm.training.data_folder import use_data_folder


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def logged(monkeypatch):
    messages = []
    monkeypatch.setattr("dab_mm.data.reading.log", lambda text, *_: messages.append(text))
    return messages


@pytest.fixture
def decoded(monkeypatch):
    """The numbers of the frames that get decoded."""
    numbers, read_frames = [], frame_cache.read_frames

    def counting(path):
        for number, pixels in read_frames(path):
            numbers.append(number)
            yield number, pixels

    monkeypatch.setattr(frame_cache, "read_frames", counting)
    return numbers


def truth(frames):
    return "".join(f"{frame},1,{frame % 30}.5,5.0,8.0,20.0,1,2,1.0\n" for frame in frames)


def write(folder, *names, length=6, labelled=None, **encoding):
    """Each named file, with contents that suit its name."""
    texts = {"gt.txt": truth(labelled or range(1, length + 1)), "labels.txt": "car\nboat"}
    for path in (folder / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.name in texts:
            path.write_text(texts[path.name])
        elif path.suffix == ".jpg":
            cv2.imwrite(str(path), numbered_frame(0))
        elif path.suffix == ".zip":
            export = write(path.with_suffix(""), "gt/gt.txt", "gt/labels.txt")
            shutil.make_archive(export, "zip", export)
            shutil.rmtree(export)
        else:
            write_video(path, [numbered_frame(n) for n in range(1, length + 1)], **encoding)
    return folder


def shown_numbers(clip):
    """Those that `numbered_frame` has drawn."""
    return [np.packbits(read_image(path)[8, 4::8, 0] > 128)[0] for path in clip.images]


def clips_of(data, stage="train"):
    use_data_folder(cfg := read_config("transcenter_demo"), data)
    return read_sequences(Path(cfg[f"{stage}_dataloader"].dataset.data_prefix.img_path))


@pytest.mark.parametrize("settings", [dict(half="first"), dict(half="second", test_mode=True)])
def test_a_video_gives_the_samples_that_its_frames_give_as_files(settings, tmp_path):
    for name in ("video", "files"):
        write(tmp_path / name, "gt/gt.txt", "gt/labels.txt", labelled=[2, 3, 7, 8])
    write(tmp_path, "video/clip.mp4", length=10)
    (tmp_path / "files/img1").mkdir()
    for number, pixels in open_media(tmp_path / "video/clip.mp4").frames:
        cv2.imwrite(str(tmp_path / f"files/img1/{number:06}.jpg"), pixels)

    def samples(name):
        data = dataset(tmp_path / name, **settings)
        np.random.seed(0)
        return [data[index] for index in range(len(data))]

    expected = samples("files")
    assert len(expected) == 5
    for ours, theirs in zip(samples("video"), expected, strict=True):
        assert torch.equal(ours["inputs"], theirs["inputs"])
        for a, b in zip(ours["data_samples"], theirs["data_samples"], strict=True):
            assert a.img_id == b.img_id
            torch.testing.assert_close(*(dict(frame.gt_instances.items()) for frame in (a, b)))


@pytest.mark.parametrize(
    "files, data, names",
    [
        ("a/clip.mp4 a/gt/gt.txt a/export.zip a/screenshot.jpg", "a", "a"),
        ("a/clip.MKV a/gt.txt", "a", "a"),
        ("a/clip.mp4 a/other.mp4 a/gt/gt.txt", "a/clip.mp4", "clip"),
        ("a/v.mp4 a/gt.txt b/v.avi b/gt/gt.txt", ".", "a b"),
        ("train/a/v.mp4 train/a/gt.txt val/b/v.mp4 val/b/gt.txt", ".", "a"),
        ("a[1].mp4 a[1]/gt/gt.txt a[1].2.mp4 a[1].2/gt/gt.txt", ".", "a[1] a[1].2"),
        ("a.mp4 a/gt/gt.txt", "a.mp4", "a"),
        ("videos/a.avi train/a/gt/gt.txt", ".", "a"),
        ("videos/a.avi train/a/gt/gt.txt", "videos/a.avi", "a"),
    ],
)
def test_layouts_as_people_have_them(files, data, names, tmp_path, logged):
    write(tmp_path, *files.split(), codec="mpeg4")
    before = sorted(tmp_path.rglob("*"))
    clips = clips_of(tmp_path / data)
    assert [clip.info.name for clip in clips] == names.split()
    for clip in clips:
        assert shown_numbers(clip) == clip.frames == clip.truth["frame"].tolist()
    assert sorted(tmp_path.rglob("*")) == before and not logged


@pytest.mark.parametrize(
    "files, data, cause",
    [
        ("a.mp4 b.mp4 gt/gt.txt", ".", "any of the videos .*a.mp4, .*b.mp4"),
        ("a.mp4 a/gt.txt gt/gt.txt", "a.mp4", "labels may be any of"),
        ("a.mp4", "a.mp4", "a.mp4: has no labels"),
        ("a.mp4", ".", "also takes a video with its gt.txt"),
        ("a.mp4 export/gt/gt.txt", ".", "export: has no frames. Put its video there"),
        ("a.mp4 task.zip", ".", "task.zip: the labels are still zipped"),
        ("a.mp4 task.zip", "a.mp4", "task.zip: the labels are still zipped"),
        ("a.mp4 task.zip", "task.zip", "task.zip: the labels are still zipped"),
        ("train/a.mp4 train/gt.txt val/b/b.mp4 val/b/b.zip", ".", "b.zip: the labels are still"),
    ],
)
def test_unclear_layouts_are_named(files, data, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        clips_of(write(tmp_path, *files.split()) / data)


def test_a_video_without_labels_is_named(tmp_path, logged):
    assert len(clips_of(write(tmp_path, "a/a.mp4", "a/gt.txt", "b/b.mp4"))) == 1
    assert logged == [f"{tmp_path}: has no gt.txt for the videos {tmp_path / 'b/b.mp4'}"]


def test_images_come_before_a_video_and_our_drawings_are_none(tmp_path):
    write(tmp_path, "clip.mp4", "clip_2.mp4", "gt.txt", length=2)
    Outputs(tmp_path, "a run").adopt("clip_2.mp4")
    assert shown_numbers(*read_sequences(tmp_path)) == [1, 2]
    write(tmp_path, "frames/1.jpg", "frames/2.jpg")
    assert shown_numbers(*read_sequences(tmp_path)) == [0, 0]


def cut_short(data):
    return data[: len(data) * 3 // 4]


def lose_a_frame(data):
    start = data.index(b"\xff\xd8\xff", len(data) // 2)
    end = data.index(b"\xff\xd8\xff", start + 1)
    return data[:start] + bytes(end - start) + data[end:]


@pytest.mark.parametrize(
    "settings, damage, cause",
    [
        (dict(labelled=[1, 6, 7, 900]), bytes, "ends before frame 7, 900 of its labels"),
        (dict(labelled=[0, 1]), bytes, "frames count from 1"),
        (dict(sample_aspect_ratio=Fraction(4, 3)), bytes, "pixels are not square"),
        ({}, cut_short, "the video is damaged"),
        ({}, lose_a_frame, "the video is damaged: frame . can't be decoded"),
        ({}, lambda data: b"", "not a readable video"),
    ],
)
def test_a_video_that_does_not_fit_is_refused_every_time(settings, damage, cause, tmp_path):
    video = write(tmp_path, "clip.mov", "gt.txt", **settings) / "clip.mov"
    video.write_bytes(damage(video.read_bytes()))
    for _ in range(2):
        with pytest.raises(InputError, match=f"clip.mov: .*{cause}"):
            read_sequences(tmp_path)


def test_frames_count_in_order_at_any_pace_and_are_upright(tmp_path):
    write(tmp_path, "clip.mp4", "gt.txt", milliseconds=[0, 20, 40, 400, 420, 2000])
    assert shown_numbers(*read_sequences(tmp_path)) == [1, 2, 3, 4, 5, 6]
    data = bytearray((tmp_path / "clip.mp4").read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)
    (tmp_path / "clip.mp4").write_bytes(data)
    (clip,) = read_sequences(tmp_path)
    turned = np.rot90(numbered_frame(3)[:30], -1)
    assert abs(read_image(clip.images[2])[:, -30:] - turned.astype(int)).mean() < 5


def test_the_frame_rate_is_seqinfos_or_else_the_videos(tmp_path):
    video = write(tmp_path, "clip.mp4", "gt.txt") / "clip.mp4"
    assert read_sequences(video)[0].frame_rate == 25
    (tmp_path / "seqinfo.ini").write_text("[Sequence]\nframeRate=7\n")
    assert read_sequences(video)[0].frame_rate == 7


def test_only_labelled_stretches_are_decoded_kept_and_paired(tmp_path, cache, decoded, logged):
    write(tmp_path, "clip.avi", "gt.txt", length=250, labelled=[60, 62, 120, 121])
    data = dataset(tmp_path)
    assert shown_numbers(*data.clips) == [60, 61, 62, 120, 121]
    assert "Frames 1 to 59, 63 to 119, 122 to the end are left out" in logged[0]
    assert len(decoded) == 172 and len(list(cache.rglob("*.jpg"))) < 60
    pairs = {tuple(f.img_id for f in data[i % 5]["data_samples"]) for i in range(50)}
    assert max(abs(a - b) for a, b in pairs) == 2


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    return write(tmp_path_factory.mktemp("long"), "clip.avi", length=160)


def test_a_frame_is_used_unless_it_is_in_a_long_stretch_without_boxes(long_video):
    @given(st.sets(st.integers(1, 160), min_size=1, max_size=6))
    def check(labelled):
        (long_video / "gt.txt").write_text(truth(labelled))
        marks = "".join("x" if number in labelled else "." for number in range(1, 161))
        marks = "x".join(gap if len(gap) <= 50 else " " * len(gap) for gap in marks.split("x"))
        (clip,) = read_sequences(long_video)
        assert shown_numbers(clip) == [n for n, mark in enumerate(marks, 1) if mark != " "]

    check()


@pytest.mark.parametrize("labels", ["gt.txt", "det/gt.txt"])
def test_a_video_is_decoded_once_by_all_runs(labels, tmp_path, decoded):
    video = write(tmp_path, "clip.mp4", labels) / "clip.mp4"
    (tmp_path / "seqinfo.ini").touch()
    with ThreadPoolExecutor(3) as pool:
        assert all(len(clip.frames) == 6 for (clip,) in pool.map(read_sequences, [tmp_path] * 3))
    video.touch()
    read_sequences(tmp_path)
    assert decoded == [1, 2, 3, 4, 5, 6]


def test_a_replaced_video_replaces_its_frames(tmp_path, cache):
    video = write(tmp_path, "clip.mp4", "gt.txt") / "clip.mp4"
    read_sequences(tmp_path)
    status = video.stat()
    write_video(video, [numbered_frame(n) for n in range(11, 17)])
    os.utime(video, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert shown_numbers(*read_sequences(tmp_path)) == [11, 12, 13, 14, 15, 16]
    assert len(list(cache.rglob("*.jpg"))) == 6


def test_a_disk_that_fills_is_named_and_spoils_no_later_run(tmp_path, monkeypatch):
    def write_half(path, contents):
        with path.open("wb") as file:
            file.write(contents[:100])
        raise OSError(28, "No space left on device")

    write(tmp_path, "clip.mp4", "gt.txt")
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"No space.*XDG_CACHE"):
        patch.setattr(Path, "write_bytes", write_half)
        read_sequences(tmp_path)
    assert shown_numbers(*read_sequences(tmp_path)) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("data, name", [(".", "a"), (".", "one"), ("a/one.mp4", "one")])
def test_eval_finds_results_by_the_folders_name_or_the_videos(data, name, tmp_path):
    folder = write(tmp_path / "data", "a/one.mp4", "a/gt.txt", "a/labels.txt")
    (tmp_path / f"{name}.txt").write_text(truth([1, 2, 3]))
    assert dab_mm.evaluate(folder / data, tmp_path)["MOTA"] == 50


def test_eval_never_gives_one_result_to_two_videos_of_a_name(tmp_path):
    folder = write(tmp_path / "data", "a/v.mp4", "a/gt.txt", "b/v.mp4", "b/gt.txt")
    (tmp_path / "v.txt").write_text(truth([1, 2, 3]))
    with pytest.raises(InputError, match="no results for the sequences a, b"):
        dab_mm.evaluate(folder, tmp_path)


def test_training_resuming_and_testing(tmp_path, cache):
    video = write(tmp_path / "data", "clip.mp4", "gt/gt.txt", "gt/labels.txt") / "clip.mp4"
    flags = [f"--data={video}", f"--work-dir={tmp_path}", "--short-side=64", "--cfg-options"]
    main(["train", "transcenter_demo", *flags, "train_cfg.max_iters=1"])
    shutil.rmtree(cache / "dab_mm")
    main(["train", "transcenter_demo", "--resume", *flags, "train_cfg.max_iters=2"])
    model = tmp_path / "model.pth"
    log = run("test", "transcenter_demo", model, "--show-dir=drawn", data=video, work_dir=tmp_path)
    assert "max_iters was 1, and is now 2" in log
    assert dab_mm.Tracker(model).classes == ("car", "boat")
    assert len(list(tmp_path.glob("*/drawn/clip/*.jpg"))) == 6
    assert dab_mm.evaluate(video, tmp_path / "results")["sequences"].keys() == {"clip"}


@pytest.mark.skipif(not (SHARED / "data/MOT15").exists(), reason="needs the MOT15 videos")
def test_a_benchmarks_video():
    (clip,) = clips_of(SHARED / "data/MOT15/train/TUD-Stadtmitte")
    assert (clip.frames, clip.frame_rate) == (list(range(1, 180)), 25)
