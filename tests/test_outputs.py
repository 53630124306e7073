"""No command replaces a file that it didn't write, and results outlast whatever else fails."""

import errno
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dab_mm import Detector, InputError, Tracker
from dab_mm.cli import main
from dab_mm.cli.signals import Terminated, sigterm_as_interrupt
from dab_mm.commands.drawings import Drawings
from dab_mm.data.mot_file import read_rows
from dab_mm.data.video import video_writer
from dab_mm.outputs import DRAFT_PREFIX, RECORD, Outputs


def run(*arguments):
    main(list(map(str, arguments)))


def write(outputs, name, text="ours"):
    with outputs.writing(name) as draft:
        draft.write_text(text)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != RECORD)


def test_only_an_unchanged_file_from_the_same_inputs_is_replaced(tmp_path):
    (tmp_path / "a/input").mkdir(parents=True)
    write(Outputs(tmp_path / "a/out", tmp_path / "a/input"), "deep/x.txt", "one")
    (tmp_path / "a").rename(tmp_path / "b")
    out, source = tmp_path / "b/out", tmp_path / "b/input"
    write(Outputs(out, source), "deep/x.txt", "two")
    with pytest.raises(InputError, match=r"x\.txt: is not replaced.* from another input"):
        write(Outputs(out, tmp_path), "deep/x.txt")
    with pytest.raises(InputError, match="it is an input"):
        write(Outputs(out, source, keep=[out / "deep/x.txt"]), "deep/x.txt")
    (out / "deep/x.txt").write_text("own")
    with pytest.raises(InputError, match="changed since"):
        write(Outputs(out, source), "deep/x.txt")
    Outputs(out, source).remove("deep/x.txt")
    assert (out / "deep/x.txt").read_text() == "own" and names_in(out / "deep") == ["x.txt"]


def test_finished_work_is_kept_when_its_name_was_taken_meanwhile(tmp_path):
    first, same, other = (Outputs(tmp_path, source) for source in ("a", "a", "b"))
    with first.writing("x.txt") as draft:
        draft.write_text("first")
        write(same, "x.txt", "same")
    with pytest.raises(InputError, match=r"new one is .*y_2\.txt"), first.writing("y.txt") as draft:
        draft.write_text("first")
        write(other, "y.txt", "other")
    texts = {name: (tmp_path / name).read_text() for name in names_in(tmp_path)}
    assert texts == {"x.txt": "first", "y.txt": "other", "y_2.txt": "first"}


def test_the_record_stays_small_and_survives_a_cut_line(tmp_path):
    bystander = Outputs(tmp_path, "b")
    write(bystander, "kept.txt")
    for number in range(400):
        outputs = Outputs(tmp_path, "a")
        write(outputs, "x.txt", str(number))
        write(outputs, f"{number}.txt")
        outputs.remove(f"{number}.txt")
    assert len((tmp_path / RECORD).read_text().splitlines()) < 120
    with (tmp_path / RECORD).open("a") as record:
        record.write('\n["x.t')
    write(bystander, "new.txt")
    assert sorted(bystander.owned()) == ["kept.txt", "new.txt"] and bystander.is_output("x.txt")
    assert Outputs(tmp_path, "a").owned() == ["x.txt"]


@pytest.mark.parametrize("command, name", [("convert", "x.pth"), ("export", "x.onnx")])
def test_a_place_that_is_taken_is_refused_before_the_checkpoint_is_read(command, name, tmp_path):
    (tmp_path / name).write_text("mine")
    for out, cause in ((name, "is not replaced"), (f"{name}/a/{name}", "is not a folder")):
        with pytest.raises(SystemExit, match=f"{name}: {cause}"):
            run(command, "absent.pth", tmp_path / out)
    assert (tmp_path / name).read_text() == "mine"


def test_convert_replaces_its_own_file_but_never_its_source(checkpoints, tmp_path):
    source = shutil.copy(checkpoints("detr_r50"), tmp_path / "a.pth")
    for _ in range(2):
        run("convert", source, tmp_path / "b.pth")
    for path in (source, tmp_path / "b.pth"):
        with pytest.raises(SystemExit, match="it is an input"):
            run("convert", path, path)
    assert source.read_bytes() == checkpoints("detr_r50").read_bytes()


def test_sigterm_interrupts_once_and_only_while_a_command_runs():
    before = signal.getsignal(signal.SIGTERM)
    with sigterm_as_interrupt():
        with pytest.raises(Terminated):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) == before
    with ThreadPoolExecutor() as pool, pytest.raises(SystemExit, match=r"must end in \.onnx"):
        pool.submit(run, "export", "a.pth", os.devnull).result()


def noise(count, side=48):
    return np.random.default_rng(count).integers(0, 256, (count, side, side, 3), np.uint8)


def photos(folder, count=2, side=48):
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(noise(count, side), 1):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def film(path, count=2, side=48):
    path.parent.mkdir(parents=True, exist_ok=True)
    with video_writer(path, 10) as add:
        for pixels in noise(count, side):
            add(pixels)
    return path


def ready_detections(path, count=9):
    path.write_text("".join(f"{t},-1,10,5,20,30,0.9\n" for t in range(1, count + 1)))
    return path


def contents(folder):
    """Each file's bytes, and each link's target."""
    paths = [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]
    return {
        p: p.readlink() if p.is_symlink() else p.read_bytes() for p in paths if p.name != RECORD
    }


def image_names(out):
    images = json.loads((out / "detections.json").read_text())["images"]
    return [image["file_name"] for image in images]


def test_each_footage_keeps_its_own_results(tmp_path, capsys):
    boxes, out = ready_detections(tmp_path / "det.txt"), tmp_path / "out"
    first, second = film(tmp_path / "cam1/video.mp4", 2), film(tmp_path / "cam2/video.mp4", 3)
    for footage in (first, second, second):
        run("track", boxes, footage, "--out", out)
    assert "The name video_2 is used" in capsys.readouterr().out
    others = ["video_2.csv", "video_2.mp4", "video_2.txt"]
    assert names_in(out) == ["video.csv", "video.mp4", "video.txt", *others]
    run("track", ready_detections(tmp_path / "other.txt", 1), first, "--out", out, "--no-video")
    assert names_in(out) == ["video.csv", "video.txt", *others]
    assert [len(read_rows(out / name)) for name in ("video.txt", "video_2.txt")] == [1, 3]
    run("track", out / "video.txt", first, "--out", out, "--no-video", "--score-thr", 1)
    assert [len(read_rows(out / name)) for name in ("video.txt", "video_3.txt")] == [1, 0]


def test_two_tracks_at_once_keep_both_results(checkpoints, tmp_path, monkeypatch):
    boxes, out, update = ready_detections(tmp_path / "det.txt"), tmp_path / "out", Tracker.update

    def update_beside_another(tracker, frame):
        run("track", boxes, film(tmp_path / "cam2/video.mp4"), "--out", out)
        return update(tracker, frame)

    monkeypatch.setattr(Tracker, "update", update_beside_another)
    run("track", checkpoints("detr_r50"), film(tmp_path / "cam1/video.mp4", 1), "--out", out)
    later = ["video_2.classes.json", "video_2.csv", "video_2.mp4", "video_2.txt"]
    assert names_in(out) == ["video.csv", "video.mp4", "video.txt", *later]


def test_detect_leaves_the_users_pictures_and_removes_its_stale_ones(checkpoints, tmp_path):
    command = ["detect", checkpoints("detr_r50"), photos(tmp_path), "--out", tmp_path]
    mine = contents(photos(tmp_path / "pictures", 1))
    run(*command, "--explain")
    assert image_names(tmp_path) == ["1.png", "2.png", "pictures/1.png"]
    (tmp_path / "2.png").unlink()
    run(*command)
    assert names_in(tmp_path) == ["1.png", "detections.json", "pictures", "pictures_2"]
    assert names_in(tmp_path / "pictures_2") == ["1.png", "pictures"]
    assert contents(tmp_path / "pictures") == mine


@pytest.mark.parametrize("command", ["detect", "track"])
def test_a_run_that_reads_nothing_leaves_earlier_results(checkpoints, command, tmp_path):
    arguments = [command, checkpoints("detr_r50"), photos(tmp_path / "in", 1), "--out", tmp_path]
    run(*arguments)
    (tmp_path / "in/1.png").write_text("Damaged.")
    before = contents(tmp_path)
    with pytest.raises(SystemExit) as exit:
        run(*arguments)
    assert exit.value.code == 1 and contents(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["data/x.csv", "pictures/x.png", "tracking/tracks.mp4", "tracking"]
)
def test_demo_refuses_the_users_files_before_it_starts(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit, match=f"{name}: is not"):
        run("demo", "--out", tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


@pytest.mark.parametrize("command", ["detect", "track"])
def test_sigterm_saves_the_results_so_far(checkpoints, command, tmp_path, monkeypatch):
    kind, method = (Detector, "_detect") if command == "detect" else (Tracker, "update")
    step, calls = getattr(kind, method), iter(range(9))

    def terminated_at_the_third(*arguments):
        if next(calls) == 2:
            signal.raise_signal(signal.SIGTERM)
        return step(*arguments)

    monkeypatch.setattr(kind, method, terminated_at_the_third)
    source, out = film(tmp_path / "a.mp4", 5), tmp_path / "out"
    with pytest.raises(SystemExit) as exit:
        run(command, checkpoints("detr_r50"), source, "--out", out, "--score-thr", 0)
    saved = image_names(out) if command == "detect" else set(read_rows(out / "a.txt")["frame"])
    assert (exit.value.code, len(saved), len(list(out.rglob("a.mp4")))) == (143, 2, 1)
    assert not list(out.rglob(f"{DRAFT_PREFIX}*"))


@pytest.mark.parametrize("command", ["detect", "track"])
def test_results_are_whole_when_drawings_are_too_large_to_write(checkpoints, command, tmp_path):
    resource = pytest.importorskip("resource")
    folder, out = photos(tmp_path / "in", 3, 400), tmp_path / "out"
    arguments = [command, checkpoints("detr_r50"), folder, "--score-thr", 0, "--out"]
    run(*arguments, tmp_path / "unlimited")
    results = "detections.json" if command == "detect" else "in.txt"
    expected = (tmp_path / "unlimited" / results).read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(expected) + 1000, limits[1]))
    try:
        with pytest.raises(SystemExit) as exit:
            run(*arguments, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert exit.value.code == 1 and (out / results).read_bytes() == expected
    assert not [path for path in contents(out) if path.suffix in (".png", ".mp4")]


def test_drawings_give_way_to_results_on_a_full_disk(tmp_path):
    def save():
        if len(list(tmp_path.glob("*.png"))) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    outputs = Outputs(tmp_path)
    with outputs.drafting() as drafts, Drawings(outputs, drafts) as drawings:
        drawings.add_frame("clip.mp4", 10, lambda: noise(1)[0])
        for name in "abc":
            drawings.add_picture(f"{name}.png", lambda: noise(1)[0])
        drawings.with_room(save)
        drawings.add_picture("d.png", lambda: noise(1)[0])
        drawings.finish_videos()
    assert names_in(tmp_path) == drawings.written == ["a.png"]
    assert ["the disk is full" in str(fault) for fault in drawings.faults] == [True]


OUR_NAMES = [
    *("detections.json", "pictures", "pictures/1.png", "pictures_2/1.png", "pictures/walk/1.png"),
    *("walk.txt", "walk.mp4", "walk.classes.json", "walk_2.txt", "walk_2.mp4", "x.pth", "x.onnx"),
    "walk.csv",
]
KINDS = ["file", "folder", "link", "link to a folder", "broken link", "hard link"]


def put(kind, path, root):
    """The user puts something at `path`, unless something is in its way."""
    if os.path.lexists(path) or any(os.path.lexists(p) and not p.is_dir() for p in path.parents):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "file":
        shutil.copy(root / "mine/1.png", path)
    elif kind == "folder":
        path.mkdir()
    elif kind == "hard link":
        path.hardlink_to(root / "mine/1.png")
    else:
        targets = {"link": "mine/1.png", "link to a folder": "mine", "broken link": "mine/absent"}
        path.symlink_to(root / targets[kind])


@pytest.mark.parametrize("command", ["detect", "track", "convert", "export"])
@settings(max_examples=12)
@given(
    out=st.sampled_from([".", "walk", "out"]),
    clutter=st.dictionaries(st.sampled_from(OUR_NAMES), st.sampled_from(KINDS), max_size=6),
    edit=st.integers(0, 9),
)
def test_the_users_files_are_never_changed(
    checkpoints, tmp_path_factory, command, out, clutter, edit
):
    root = tmp_path_factory.mktemp("clutter")
    footage, out = photos(root / "walk", 4), root / out
    photos(root / "mine", 1)
    for name, kind in clutter.items():
        put(kind, out / name, root)
    model = checkpoints("detr_r50")
    arguments = {
        "detect": [model, footage, "--out", out],
        "track": [ready_detections(root / "det.txt"), footage, "--out", out],
        "convert": [model, out / "x.pth"],
        "export": [model, out / "x.onnx"],
    }[command]
    fixed_name = {"detect": "detections.json", "convert": "x.pth", "export": "x.onnx"}.get(command)

    def run_and_check(users, is_refused):
        with pytest.MonkeyPatch.context() as patch:  # a real export takes seconds
            patch.setattr(
                "dab_mm.commands.export._write_and_check", lambda _, to, __: to.write_text("net")
            )
            status = 0
            try:
                run(command, *arguments)
            except SystemExit as exit:
                status = exit.code
        after = contents(root)
        assert {path: after.get(path) for path in users} == users
        assert not list(root.rglob(f"{DRAFT_PREFIX}*")) and not (root / "mine/absent").exists()
        if is_refused:
            assert f"{fixed_name}: is not replaced" in status
        else:  # a broken link among the inputs is reported as an unreadable picture
            assert status == 0 or (status == 1 and "broken link" in clutter.values())
        return sorted(after.keys() - users.keys())

    users, is_refused = contents(root), fixed_name in clutter
    ours = run_and_check(users, is_refused)
    assert bool(ours) != is_refused and run_and_check(users, is_refused) == ours
    if ours:
        edited = ours[edit % len(ours)]
        edited.write_bytes(edited.read_bytes() + b"\n")
        run_and_check(users | {edited: edited.read_bytes()}, edited.name == fixed_name)
