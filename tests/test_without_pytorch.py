"""Exported models, in a process and in an environment that have no PyTorch or MMDetection."""

import json
import os
import shutil
import subprocess
import sys
import venv

import numpy as np
import pytest
from helpers import ROOT

import dab_mm
from dab_mm.cli import main

HEAVY = {"torch", "torchvision", "mmcv", "mmengine", "mmdet", "numba", "huggingface_hub"}
COMMANDS_AND_THEIR_IMPORTS = """
import json, sys
from dab_mm.cli import main

for command in json.loads(sys.argv[1]):
    main(command)
    print("imported", *{name.partition(".")[0] for name in sys.modules})
"""
PYTHON_CLASSES = """
import sys, dab_mm

detector, tracker, image = sys.argv[1:]
print(len(dab_mm.Detector(detector)(image)), len(dab_mm.Tracker(tracker).update(image)))
"""


def run(*command, **settings):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)


def test_the_commands_import_only_what_they_need(exports, shapes, moving_shapes, tmp_path):
    model, sequence = str(exports("dab_detr_finetune")), str(moving_shapes / "val/c")
    commands = [
        ["detect", model, str(shapes / "images/val_0.png"), "--out", str(tmp_path / "found")],
        ["track", model, sequence, "--out", str(tmp_path / "tracked")],
        ["eval", sequence, str(tmp_path / "tracked")],
        ["eval", str(shapes), model],
    ]
    result = run(sys.executable, "-c", COMMANDS_AND_THEIR_IMPORTS, json.dumps(commands), cwd=ROOT)
    assert result.returncode == 0, result.stderr
    lines = [line.split() for line in result.stdout.splitlines() if line.startswith("imported")]
    for_one_picture, *_, for_all = map(set, lines)
    assert not for_one_picture & {"av", "matplotlib", "scipy"}
    assert "av" in for_all and not for_all & HEAVY
    assert "AP counts at most 100" in result.stderr  # messages need no mmengine


@pytest.fixture(scope="module", params=["onnx", "onnxruntime"])
def installed(request, tmp_path_factory):
    """Runs a program of a new environment, into which a wheel is installed with one extra."""
    folder = tmp_path_factory.mktemp("installed")
    venv.create(folder / "venv", with_pip=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run_there(program, *arguments, status=0):
        result = run(folder / "venv/bin" / program, *arguments, cwd=folder, env=environment)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    ignored = shutil.ignore_patterns(".*", "build", "tests", "work_dirs", "*.egg-info")
    run_there("pip", "wheel", "--no-deps", shutil.copytree(ROOT, folder / "source", ignore=ignored))
    run_there("pip", "install", "--no-compile", f"{next(folder.glob('*.whl'))}[{request.param}]")
    run_there("pip", "install", "--no-deps", "trackeval", "tabulate")
    yield run_there
    shutil.rmtree(folder)  # it takes a gigabyte


@pytest.mark.slow
def test_what_needs_the_stack_says_so(installed, checkpoints, shapes):
    packages = {
        package["name"] for package in json.loads(installed("pip", "list", "--format=json"))
    }
    assert "opencv-python-headless" in packages
    assert not packages & {"opencv-python", "torch", "mmcv", "mmcv-lite", "mmengine", "mmdet"}
    assert "torch is not installed" in installed("dab-mm", "--version")
    checkpoint = checkpoints("dab_detr_finetune")
    for command in (
        ["train", "--data", shapes],
        ["detect", checkpoint, shapes, "--out", "found"],
        ["track", checkpoint, shapes / "images", "--out", "tracked"],
    ):
        (line,) = installed("dab-mm", *command, status=1).splitlines()
        assert "[lite]" in line


@pytest.mark.slow
def test_an_export_finds_the_boxes_of_its_checkpoint(
    installed, checkpoints, exports, shapes, tmp_path
):
    checkpoint, export = checkpoints("dab_detr_finetune"), exports("dab_detr_finetune")
    main(["detect", str(checkpoint), str(shapes / "images"), "--out", str(tmp_path / "expected")])
    installed("dab-mm", "detect", export, shapes / "images", "--out", tmp_path / "found")
    found, expected = (_detections(tmp_path / name) for name in ("found", "expected"))
    assert len(found) == len(expected) > 0
    distances = np.abs(found[:, None] - expected).max(2)  # close scores may swap places
    assert distances.min(0).max() < 0.5 and distances.min(1).max() < 0.5

    scores = installed("dab-mm", "eval", shapes, export, "--json", "--report", tmp_path / "report")
    assert json.loads(scores)["AP"] == pytest.approx(dab_mm.evaluate(shapes, checkpoint)["AP"])
    assert (tmp_path / "report/index.html").exists()


def _detections(folder):
    boxes = json.loads((folder / "detections.json").read_text())["annotations"]
    return np.array([[box["image_id"], box["category_id"], *box["bbox"]] for box in boxes])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dab_detr_finetune", "transcenter_finetune"])
def test_an_export_gives_the_tracks_of_its_checkpoint(
    installed, name, checkpoints, exports, moving_shapes, tmp_path
):
    sequence = moving_shapes / "val/c"
    options = [str(sequence), "--score-thr", "0.01", "--out"]
    main(["track", str(checkpoints(name)), *options, str(tmp_path / "expected")])
    installed("dab-mm", "track", exports(name), *options, tmp_path / "found")
    found, expected = (
        np.loadtxt(tmp_path / x / "c.txt", delimiter=",") for x in ("found", "expected")
    )
    assert len(expected) > 0
    np.testing.assert_allclose(found, expected, atol=0.5)  # so frames and ids are equal

    scores = json.loads(installed("dab-mm", "eval", sequence, tmp_path / "found", "--json"))
    assert scores["FP"] == dab_mm.evaluate(sequence, tmp_path / "expected")["FP"]


@pytest.mark.slow
def test_the_python_classes(installed, checkpoints, exports, shapes):
    names, image = ("dab_detr_finetune", "transcenter_finetune"), shapes / "images/val_0.png"
    counts = installed("python", "-c", PYTHON_CLASSES, *map(exports, names), image).split()
    detector, tracker = map(checkpoints, names)
    expected = dab_mm.Detector(detector)(image), dab_mm.Tracker(tracker).update(image)
    assert list(map(int, counts)) == list(map(len, expected))
