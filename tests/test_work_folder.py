"""A run owns its work folder, wherever that is moved to, and none of the user's files in it."""

import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

import pytest
import torch
from helpers import fine_tuning, saved
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dab_mm.cli import main
from dab_mm.config_files import read_config
from dab_mm.training.runner import Runner

RECIPE = "dab_detr_finetune"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    main(fine_tuning(RECIPE, shapes, folder, "default_hooks.checkpoint.save_best=coco/bbox_mAP"))
    return folder


@pytest.mark.parametrize("by_saved_config", [False, True])
@pytest.mark.parametrize("with_record", [False, True])
def test_a_copy_resumes_its_own_run(finished, by_saved_config, with_record, shapes, tmp_path):
    hidden = None if with_record else shutil.ignore_patterns(".*")
    copy = shutil.copytree(finished, tmp_path / "copy", ignore=hidden)
    original = files_in(finished)
    own = saved(copy / "iter_4.pth")
    own["message_hub"]["runtime_info"]["scores"].insert(0, (0, -5.0))
    torch.save(own, copy / "iter_4.pth")
    if by_saved_config:
        longer = "--cfg-options", "train_cfg.max_iters=8"
        main(["train", str(copy / f"{RECIPE}.py"), "--resume", *longer])
    else:
        main(fine_tuning(RECIPE, shapes, copy, "--resume", "train_cfg.max_iters=8"))
    assert files_in(finished) == original
    assert (copy / "last_checkpoint").read_text() == "iter_8.pth"
    assert saved(copy / "iter_8.pth")["message_hub"]["runtime_info"]["scores"][0] == (0, -5.0)
    assert not list(copy.glob("earlier_run_*"))


def test_resuming_another_run_sets_this_one_aside(finished, shapes, tmp_path):
    main(fine_tuning(RECIPE, shapes, tmp_path, "randomness.seed=5"))
    own = (tmp_path / "best.pth").read_bytes()
    other = "--resume", finished / "iter_4.pth"
    main(fine_tuning(RECIPE, shapes, tmp_path, *other))
    assert (tmp_path / "earlier_run_1/best.pth").read_bytes() == own
    assert (tmp_path / "best.pth").read_bytes() == (finished / "best.pth").read_bytes()

    main(fine_tuning(RECIPE, shapes, tmp_path / "earlier_run_1", "--resume", "randomness.seed=5"))
    assert saved(tmp_path / "earlier_run_1/iter_4.pth")["meta"]["seed"] == 5


def test_a_second_run_at_the_same_time_is_refused(shapes, tmp_path, monkeypatch):
    command, announce, refused = fine_tuning(RECIPE, shapes, tmp_path), Runner.load_or_resume, []

    def start_another(runner):
        monkeypatch.undo()
        with pytest.raises(SystemExit, match="another run is training in it") as refusal:
            main(command)
        refused.append(refusal)
        announce(runner)

    monkeypatch.setattr(Runner, "load_or_resume", start_another)
    main(command)
    assert refused and not list(tmp_path.glob("earlier_run_*"))


def test_a_config_of_the_users_in_the_folder_stays(shapes, tmp_path):
    (mine := tmp_path / "mine.py").write_text(f"_base_ = {read_config(RECIPE).filename!r}  # mine")
    for _ in range(2):
        main(["train", str(mine), *fine_tuning(RECIPE, shapes, tmp_path)[2:]])
    assert mine.read_text().endswith("# mine")
    assert read_config(tmp_path / "mine_2.py").train_cfg.max_iters == 4


def test_a_file_in_the_way_is_named_before_any_step(shapes, tmp_path):
    (tmp_path / "iter_4.pth").write_text("mine")
    with pytest.raises(SystemExit, match=r"iter_4\.pth: is not replaced"):
        main(fine_tuning(RECIPE, shapes, tmp_path))
    assert not (tmp_path / "iter_2.pth").exists()


NAMES = [
    *("best.pth", "iter_1.pth", "iter_2.pth", "iter_4.pth", "epoch_1.pth", "last_checkpoint"),
    *(f"{RECIPE}.py", f"{RECIPE}_2.py", "transcenter_finetune.py", "training.png", "out.pkl"),
    *("earlier_run_1", "earlier_run_2/best.pth", "results/c.txt", "results/c.classes.json"),
    *(".draft-1/notes.txt", "../best.pth", "best_coco_bbox_mAP_iter_2.pth"),
]


@settings(max_examples=5)
@given(
    tracks=st.booleans(),
    names=st.sets(st.sampled_from(NAMES), min_size=1, max_size=5),
    kind=st.sampled_from(["text", "link", "checkpoint"]),
    after_a_run=st.booleans(),
)
@example(False, {f"{RECIPE}.py", "training.png", "iter_1.pth", "earlier_run_1"}, "text", True)
@example(True, {"results/c.txt", "transcenter_finetune.py", ".draft-1/notes.txt"}, "text", False)
@example(False, {"best.pth", "out.pkl"}, "checkpoint", True)
@pytest.mark.current_stack
def test_the_users_files_stay_as_they_are(
    finished, shapes, moving_shapes, tmp_path_factory, tracks, names, kind, after_a_run
):
    folder = Path(mkdtemp(dir=tmp_path_factory.getbasetemp()), "work")
    recipe, data = ("transcenter_finetune", moving_shapes) if tracks else (RECIPE, shapes)
    train = fine_tuning(recipe, data, folder)
    if after_a_run:
        main(train)
    for index, name in enumerate(sorted(names)):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if kind == "link":
            path.symlink_to(path := folder.parent / f"linked_{index}")
        path.write_bytes((finished / "best.pth").read_bytes() if kind == "checkpoint" else b"mine")
    before = {name: (folder / name).read_bytes() for name in names}

    test = ["test", recipe, str(folder / "iter_4.pth"), *train[2:]]
    longer = [*train, "train_cfg.max_iters=8", "--resume"]
    for command in (train, test if tracks else [*test, "--out", str(folder / "out.pkl")], longer):
        with suppress(SystemExit):
            main(command)
        assert {name: (folder / name).read_bytes() for name in names} == before
