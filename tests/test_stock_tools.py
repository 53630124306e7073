"""``dab-mm stock``."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import fine_tuning, set_short_side, small_config

from dab_mm.cli import main
from dab_mm.config_files import CONFIG_DIR, read_config


def stock(*arguments):
    main(["stock", *map(str, arguments)])


@pytest.fixture(scope="module")
def tested(shapes, tmp_path_factory):
    """A fine-tuning's config, whose loading steps are cached, and its results."""
    folder = tmp_path_factory.mktemp("tested")
    main(fine_tuning("dab_detr_finetune", shapes, folder))
    config, results = folder / "dab_detr_finetune.py", folder / "results.pkl"
    main(["test", str(config), str(folder / "best.pth"), "--out", str(results)])
    return config, results


def test_browse_dataset_on_a_bare_name(shapes, tmp_path):
    arguments = "--not-show", "dab_detr_demo", "--data", shapes, "--output-dir", tmp_path
    stock("browse_dataset", *arguments)
    assert {path.name for path in tmp_path.iterdir()} == {f"train_{n}.png" for n in range(8)}


def test_browse_dataset_on_a_tracker(moving_shapes, tmp_path):
    flags = "--output-dir", tmp_path, "--show-interval", 0.001
    one_pair = "--cfg-options", "train_dataloader.dataset.indices=1"
    stock("--data", moving_shapes, "browse_dataset", "transcenter_demo", *flags, *one_pair)
    assert len(list(tmp_path.glob("*/img_[01].jpg"))) == 2


def test_confusion_matrix_of_perfect_results_is_diagonal(tested, shapes, tmp_path):
    """Our own results, with the truth as their predictions, so labels and images must line up."""
    import matplotlib.pyplot as plt

    samples = pickle.loads(tested[1].read_bytes())
    for sample, (boxes, labels) in zip(samples, truth_of(shapes), strict=True):
        scores = sample["pred_instances"]["scores"].new_ones(len(labels))
        found = dict(bboxes=scores.new_tensor(boxes), labels=scores.new_tensor(labels).long())
        sample["pred_instances"] = dict(found, scores=scores)
    (tmp_path / "perfect.pkl").write_bytes(pickle.dumps(samples))
    stock("confusion_matrix", "detr_r50", tmp_path / "perfect.pkl", tmp_path, "--data", shapes)
    assert (tmp_path / "confusion_matrix.png").exists()
    shown = plt.gcf().axes[0].images[0].get_array().filled(0)
    plt.close("all")
    np.testing.assert_array_equal(shown, np.diag([100, 100, 100, 0]))


def truth_of(shapes):
    coco = json.loads((shapes / "annotations/val.json").read_text())
    for image in coco["images"]:
        boxes = [box for box in coco["annotations"] if box["image_id"] == image["id"]]
        corners = [[x, y, x + w, y + h] for x, y, w, h in (box["bbox"] for box in boxes)]
        yield corners, [box["category_id"] - 1 for box in boxes]


def test_analyze_results_on_a_saved_config(tested, tmp_path):
    stock("analyze_results", *tested, tmp_path)
    for kind in ("good", "bad"):
        assert len(list(tmp_path.glob(f"{kind}/val_*.png"))) == 2


@pytest.mark.parametrize("flag", ["--checkpoint", "--detector"])
def test_test_tracking_gives_the_tracks_of_our_test(flag, checkpoints, moving_shapes, tmp_path):
    if flag == "--checkpoint":
        cfg, checkpoint = small_config("transcenter_demo"), checkpoints("transcenter_demo")
    else:
        cfg, checkpoint = read_config("examples/bytetrack_dab_detr"), checkpoints("dab_detr_r50")
        cfg.model.detector = small_config("dab_detr_r50").model
        cfg.model.tracker.update(score_thr=0, birth_thr=0)
        set_short_side(cfg, 64)
    cfg.test_dataloader.num_workers = 0
    cfg.dump(config := tmp_path / "tracker.py")
    flags = ["--data", str(moving_shapes), "--work-dir", str(tmp_path)]
    main(["test", str(config), str(checkpoint), *flags])
    out = f"test_evaluator.outfile_prefix={tmp_path / 'stock'}"
    stock("test_tracking", config, flag, checkpoint, *flags, "--cfg-options", out)
    for clip in ("c.txt", "d.txt"):
        expected = (tmp_path / "results" / clip).read_text()
        assert (tmp_path / "stock" / clip).read_text() == expected != ""


def test_an_unknown_tool_lists_the_tools(capsys):
    listed = r"(?s)test_tracking.*analysis_tools/: .*browse_dataset.*confusion_matrix"
    with pytest.raises(SystemExit, match=r"(?s)confusion: no such tool.*" + listed[4:]):
        stock("confusion", "--help")
    stock()
    assert re.search(listed, capsys.readouterr().out)


def test_help_is_the_tools_own(capsys):
    with pytest.raises(SystemExit, match="0"):
        stock("analysis_tools/confusion_matrix.py", "--help")
    assert "--tp-iou-thr" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in CONFIG_DIR.glob("*.py")))
def test_the_tools_run_on_each_config(name, tested, shapes, moving_shapes, tmp_path):
    if "tracker" in read_config(name).model:
        flags = "--output-dir", tmp_path, "--show-interval", 0.001
        one_pair = "--cfg-options", "train_dataloader.dataset.indices=1"
        stock("browse_dataset", name, "--data", moving_shapes, *flags, *one_pair)
        assert len(list(tmp_path.glob("*/img_[01].jpg"))) == 2
        return
    stock("browse_dataset", name, "--data", shapes, "--output-dir", tmp_path, "--not-show")
    for tool in ("confusion_matrix", "analyze_results"):
        stock(tool, name, tested[1], tmp_path, "--data", shapes)
    assert len(list(tmp_path.rglob("*.png"))) == 8 + 1 + 4


@pytest.mark.slow
def test_in_a_process_of_its_own(tested, tmp_path):
    """There, nothing has been imported yet, and the tool's workers have no start method."""
    command = [sys.executable, "-m", "dab_mm", "stock", "analyze_results", *tested, tmp_path]
    subprocess.run(command, check=True, timeout=300)
    assert len(list(tmp_path.glob("*/val_*.png"))) == 4
