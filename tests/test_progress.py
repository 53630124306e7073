"""What a training run shows on the screen, and how it ends."""

import json
import re
import shutil
import sys

import pytest
from helpers import fine_tuning, saved, small_config
from mmengine import Config

from dab_mm import Detector, evaluate
from dab_mm.cli import main
from dab_mm.commands.conclusion import conclude
from dab_mm.commands.running import train
from dab_mm.data.images import images_in
from dab_mm.training.config import Options
from dab_mm.training.loop import ResumableLoop

RECIPE = "dab_detr_finetune"
DETAILS = ("loss_bbox", "Saving checkpoint", "Average Precision", "coco/bbox_mAP_50")


@pytest.fixture
def run(shapes, tmp_path):
    def run(*words):
        settings = "log_level=INFO", "default_hooks.logger.interval=1"
        main(fine_tuning(RECIPE, shapes, tmp_path, *settings, *words))

    return run


def test_without_a_terminal_progress_is_plain_lines(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("dab_mm.training.progress.SECONDS_BETWEEN_LINES", 0)
    run()
    screen, log = "".join(capsys.readouterr()), next(tmp_path.glob("*/*.log")).read_text()
    assert all(text in log and text not in screen for text in DETAILS)
    assert re.search(r"Step 3 of 4, \d\d:\d\d left, loss [\d.]+, AP [\d.]+\n", screen)
    assert re.findall(r"Validation at step ([1-9]): AP [\d.]+, AP50 [\d.]+\n", screen) == ["2", "4"]
    assert "\r" not in screen and screen.count("| precision |") == 1


def test_debug_shows_everything(run, capsys):
    run("log_level=DEBUG")
    screen = capsys.readouterr().out
    assert all(text in screen for text in DETAILS)


def test_a_terminal_gets_a_bar_which_ctrl_c_clears(run, capsys, monkeypatch):
    def interrupt(loop, batch):
        if loop.iter == 3:
            raise KeyboardInterrupt
        run_iter(loop, batch)

    run_iter = ResumableLoop.run_iter
    monkeypatch.setattr(ResumableLoop, "run_iter", interrupt)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with pytest.raises(SystemExit):
        run()
    lines, bar = capsys.readouterr()
    assert "Validation at step 2" in lines and "Interrupted" in lines and "Step " not in lines
    assert re.search(r"\r 50%\|.+\| (Step 2 of 4|Validating)", bar)
    assert re.search(r"\r +\r$", bar)


def test_a_run_by_epochs_names_them(shapes, tmp_path, capsys):
    cfg = small_config("detr_r50")
    cfg.train_cfg.update(max_epochs=1, val_interval=1)
    cfg.param_scheduler = cfg.model.backbone.init_cfg = None
    cfg.train_dataloader.num_workers = cfg.val_dataloader.num_workers = 0
    conclusion = conclude(train(cfg, Options(data=shapes, work_dir=tmp_path)))
    screen = capsys.readouterr().out
    assert "Validation at epoch 1: AP " in screen and "Epoch(" not in screen
    assert (conclusion.checkpoint, conclusion.scores) == (tmp_path / "epoch_1.pth", None)


def test_a_fine_tuning_ends_with_a_report_and_a_threshold(shapes, tmp_path):
    data, folder = shutil.copytree(shapes, tmp_path / "data"), tmp_path / "work"
    command = fine_tuning(RECIPE, data, folder, "randomness.seed=0")
    main(command)
    # So brief a run finds nothing, so some of its boxes become the truth. It will repeat exactly.
    truth = json.loads((labels := data / "annotations/val.json").read_text())
    for image in truth["images"]:
        found = Detector(folder / "best.pth")(data / "images" / image["file_name"])
        (x, y, right, bottom), label = found.boxes[0].tolist(), int(found.labels[0])
        box = dict(image_id=image["id"], category_id=label + 1, bbox=[x, y, right - x, bottom - y])
        truth["annotations"].append(box)
    labels.write_text(json.dumps(truth))
    main(command)
    assert (folder / "earlier_run_1/report/index.html").exists()
    best = (folder / "best.pth").read_bytes()

    saved_config = Config.fromfile(folder / f"{RECIPE}.py")
    conclusion = conclude(train(saved_config, Options(), resume="auto"))
    assert (folder / "best.pth").read_bytes() == best
    assert conclusion.report == folder / "report/index.html"
    assert str(conclusion.scores) in str(conclusion) and str(conclusion.report) in str(conclusion)

    images = [str(path) for path in images_in(data / "images") if "val" in path.name]
    main(["detect", str(folder / "best.pth"), *images, "--out", str(tmp_path / "found")])
    expected = evaluate(data, tmp_path / "found", report=tmp_path / "report")
    assert expected["TP"] and all(conclusion.scores[n] == expected[n] for n in ("TP", "FP", "FN"))
    stored = saved(folder / "best.pth")["meta"]["dab_mm"]["score_thr"]
    assert stored == conclusion.scores["threshold"] == pytest.approx(expected["threshold"], 1e-2)
