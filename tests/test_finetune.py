"""The fine-tuning recipe's plan, its best checkpoint and its report."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from mmdet.registry import TRANSFORMS

from dab_mm import load_model
from dab_mm.cli import main
from dab_mm.commands import conclusion
from dab_mm.config_files import read_config
from dab_mm.evaluation.diagnosis import diagnose
from dab_mm.training import plan
from dab_mm.training.config import Options, final_config
from dab_mm.training.runner import Runner

TINY = [
    *("model.backbone.base_channels=4", "model.backbone.init_cfg=None"),
    *("model.neck.in_channels=[32,64]", "train_cfg.val_interval=4", "model.num_queries=10"),
]


def planned(folder, count, size, object_side):
    images = [dict(id=n, file_name="a.jpg", width=size[0], height=size[1]) for n in range(count)]
    boxes = [dict(image_id=0, category_id=1, bbox=[0, 0, object_side, object_side])]
    coco = dict(images=images, annotations=boxes, categories=[dict(id=1, name="thing")])
    (folder / "annotations").mkdir(exist_ok=True)
    for split in ("train", "val"):
        (folder / f"annotations/{split}.json").write_text(json.dumps(coco))
    cfg = final_config(read_config("dab_detr_finetune"), Options(data=folder))
    scale = cfg.train_dataloader.dataset.pipeline[0].transforms[-1].scale
    assert cfg.test_dataloader.dataset.pipeline[1].scale == scale
    return scale, cfg.train_dataloader.batch_size, cfg.train_cfg.max_iters


def test_the_plan_suits_the_objects_the_images_and_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "get_device", lambda: "cpu")
    scale, _, steps = planned(tmp_path, 300, (4000, 3000), 900)
    assert (scale, steps) == ((320, 240), plan.CPU_STEPS)
    assert planned(tmp_path, 1000, (4000, 3000), 900)[2] == 2 * steps
    assert planned(tmp_path, 3, (4000, 3000), 900)[2] == 300
    finer, _, fewer_steps = planned(tmp_path, 300, (1080, 1920), 20)
    assert finer[0] / finer[1] == pytest.approx(16 / 9, rel=0.01)
    assert math.prod(finer) > math.prod(scale) and fewer_steps < steps

    monkeypatch.setattr(plan, "get_device", lambda: "cuda")
    assert planned(tmp_path, 300, (640, 480), 5) == ((640, 480), 8, 1876)


def run(data, work_dir, steps, *flags):
    options = ["--cfg-options", *TINY, f"train_cfg.max_iters={steps}"]
    common = ["--data", str(data), "--work-dir", str(work_dir), "--short-side=64"]
    main(["train", "dab_detr_finetune", *common, *flags, *options])


def test_a_run_keeps_its_best_and_reports_also_after_resuming(
    shapes, tmp_path, capsys, monkeypatch
):
    scores, weights = iter([0.2, 0.5, 0.3, 0.4]), []

    def validate(loop):
        loop.runner.call_hook("before_val")
        loop.runner.call_hook("before_val_epoch")
        weights.append(loop.runner.model.bbox_head.fc_cls[0].bias.detach().clone())
        loop.runner.call_hook("after_val_epoch", metrics={"coco/bbox_mAP": next(scores)})
        loop.runner.call_hook("after_val")

    monkeypatch.setattr("mmengine.runner.ValLoop.run", validate)
    run(shapes, tmp_path, 12)
    run(shapes, tmp_path, 16, "--resume")
    best = load_model(tmp_path / "best.pth")
    kept = [torch.equal(best.bbox_head.fc_cls[0].bias, bias) for bias in weights]
    assert kept == [False, True, False, False]
    assert f"dab-mm detect {tmp_path / 'best.pth'}" in capsys.readouterr().out
    assert (tmp_path / "training.png").stat().st_size > 5000
    log = "".join(path.read_text() for path in tmp_path.glob("*/*.log"))
    for text in ("within 64x64, in batches of 2, for 12 steps", "coco/bbox_mAP_50", "| triangle"):
        assert text in log


def test_the_best_validation_stands_in_for_an_equal_test(shapes, tmp_path, monkeypatch):
    compared, tested, test = [], [], Runner.test
    monkeypatch.setattr(Runner, "test", lambda runner: tested.append(test(runner)))
    monkeypatch.setattr(conclusion, "diagnose", lambda x: compared.append(x) or diagnose(x))
    run(shapes, tmp_path, 8)
    assert not tested
    run(shapes, tmp_path, 8, "--resume")  # which has no step left, and so no validation
    assert len(tested) == 1 and len(compared[0].found) > 10
    np.testing.assert_array_equal(compared[0].found, compared[1].found)


def test_a_new_run_keeps_the_checkpoints_of_earlier_ones(shapes, tmp_path, capsys):
    def contents(folder):
        return {path.name: path.read_bytes() for path in folder.glob("*.pth")}

    def interrupt(*arguments):
        raise KeyboardInterrupt

    run(shapes, tmp_path, 2)
    first = contents(tmp_path)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("mmengine.runner.IterBasedTrainLoop.run_iter", interrupt)
        run(shapes, tmp_path, 2)
    assert contents(tmp_path) == first  # so a forgotten --resume can be made good
    run(shapes, tmp_path, 3)
    second = contents(tmp_path)
    run(shapes, tmp_path, 1)
    assert first.keys() == {"best.pth", "iter_1.pth", "iter_2.pth"}
    assert second.keys() == {"best.pth", "iter_2.pth", "iter_3.pth"}
    assert [contents(tmp_path / f"earlier_run_{n}") for n in (1, 2)] == [first, second]
    assert f"are now in {tmp_path / 'earlier_run_2'}" in capsys.readouterr().out


def test_a_run_that_saves_elsewhere_sets_nothing_of_its_own_aside(shapes, tmp_path):
    where = ["--data", str(shapes), "--work-dir", str(tmp_path), "--short-side=64"]
    options = "train_cfg.max_iters=2", f"default_hooks.checkpoint.out_dir={tmp_path / 'saved'}"
    options += ("default_hooks.checkpoint.interval=1",)
    main(["train", "dab_detr_finetune", *where, "--cfg-options", *TINY, *options])
    assert (tmp_path / "last_checkpoint").exists() and not list(tmp_path.rglob("earlier_run_*"))


def test_the_settings_are_in_the_log_and_not_on_the_screen(shapes, tmp_path, capsys):
    run(shapes, tmp_path, 1)
    screen, log = capsys.readouterr().out, next(tmp_path.glob("*/*.log")).read_text()
    for text in ("System environment", "Config:", "Hooks will", "paramwise_options --", "skipped"):
        assert text in log and text not in screen
    assert "Training on" in screen[:1000]


@pytest.mark.parametrize(
    "option, message",
    [("lr=0.1", "use optim_wrapper.optimizer.lr"), ("train_cfg.max_epochs=1", "'max_epochs'")],
)
def test_a_setting_that_would_do_nothing_is_refused(shapes, tmp_path, option, message):
    where = ["--data", str(shapes), "--work-dir", str(tmp_path)]
    with pytest.raises(SystemExit, match=message):
        main(["train", "dab_detr_finetune", *where, "--cfg-options", *TINY, option])


def test_without_validation_data_the_last_weights_are_kept(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data", ignore=shutil.ignore_patterns("val*"))
    run(data, tmp_path, 2, "--val-share=0")
    assert load_model(tmp_path / "best.pth").dataset_meta["classes"][0] == "circle"


@pytest.mark.parametrize("megabytes", [0, 1])
def test_cached_images_are_read_once_and_never_changed(shapes, tmp_path, megabytes):
    path = shutil.copy(shapes / "images/val_0.png", tmp_path)
    steps = [dict(type="LoadImageFromFile")]
    cached = TRANSFORMS.build(dict(type="dab_mm.Cached", transforms=steps, megabytes=megabytes))
    first = cached(dict(img_id=1, img_path=path))["img"]
    expected, first[:] = first.copy(), 0
    shutil.copy(shapes / "images/val_1.png", path)
    assert (cached(dict(img_id=1, img_path=path))["img"] == expected).all() == bool(megabytes)
