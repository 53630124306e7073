"""What a released version stored still opens. `released/make.py` wrote these work folders."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import fine_tuning, run_stock_tool
from released.make import RUNS, command, findings

from dab_mm.cli import main

ARCHIVE = Path(__file__).parent / "released/format_1.tar.xz"
RENAMED = {"transcenter_finetune": "transcenter_r18_finetune"}  # as the changelog says


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    monkeypatch.chdir(tmp_path)


def saved_config(name):
    """With the data where it lies now. Its other paths still name the folder's first place."""
    path = Path(name, f"{RUNS[name][0]}.py")
    path.write_text(re.sub(r"'/[^']*/data/", "'data/", path.read_text()))
    return str(path)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("with_config", [False, True])
def test_a_checkpoint_finds_what_it_did(name, with_config):
    expected = json.loads(Path("expected.json").read_text())[name]
    found = findings(Path(name, "iter_2.pth"), saved_config(name) if with_config else None)
    for (boxes, scores), (expected_boxes, expected_scores) in zip(found, expected, strict=True):
        assert len(boxes)
        np.testing.assert_allclose(boxes, expected_boxes, atol=1e-3)
        np.testing.assert_allclose(scores, expected_scores, atol=1e-5)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("way", ["command", "saved config", "stock tool"])
def test_a_run_resumes(name, way):
    first = torch.load(Path(name, "iter_2.pth"), weights_only=True)
    if way == "command":
        main([RENAMED.get(word, word) for word in [*command(name), "--resume"]])
    elif way == "saved config":
        main(["train", saved_config(name), "--resume"])
    else:
        run_stock_tool("train", saved_config(name), "--resume")

    last = torch.load(Path(name, "iter_4.pth"), weights_only=True)
    assert {float(state["step"]) for state in last["optimizer"]["state"].values()} == {4}
    assert last["meta"]["seed"] == first["meta"]["seed"]
    assert not list(Path(name).glob("earlier_run_*"))
    if name == "detector":  # the release had not stored the first score
        assert [step for step, _ in last["message_hub"]["runtime_info"]["scores"]] == [2, 4]


def test_a_tracker_of_version_1_is_refused_by_todays_recipe():
    stored = Path("tracker/iter_2.pth").read_bytes()
    resume = fine_tuning("transcenter_finetune", "data/clips", "tracker", "--resume")
    test = ["test", "transcenter_finetune", "tracker/iter_2.pth", "--data=data/clips"]
    for words in resume, test:
        with pytest.raises(SystemExit, match=r"holds a TransCenter, .* its work folder"):
            main(words)
    assert Path("tracker/iter_2.pth").read_bytes() == stored


def test_a_new_run_sets_the_old_one_aside():
    old = {path.name: path.read_bytes() for path in Path("detector").iterdir()}
    main(command("detector"))
    moved = {path.name: path.read_bytes() for path in Path("detector/earlier_run_1").iterdir()}
    assert moved == old


def test_a_run_without_validation_can_be_tested_on_other_data(capsys):
    name = "detector_without_val"
    main(["test", saved_config(name), f"{name}/iter_2.pth", "--data", "data/stills"])
    assert "coco/bbox_mAP" in capsys.readouterr().out
