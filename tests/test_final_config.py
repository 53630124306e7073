"""From a config, data and options to the final config."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import fine_tuning, small_config
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.apis import DetInferencer
from mmdet.datasets.transforms import Resize
from mmdet.registry import TRANSFORMS

from dab_mm import Detector, Tracker
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.cli import main
from dab_mm.commands.running import train
from dab_mm.config_files import CONFIG_DIR, read_config
from dab_mm.data.config_parts import image_sizes, inference_size
from dab_mm.training.config import Options, final_config

RECIPE = "dab_detr_finetune"


def test_short_side_scales_every_size_and_leaves_the_given_config():
    config = read_config("dab_detr_r50")
    config.train_dataloader.dataset.metainfo = dict(classes=("a",))
    before = config.to_dict()
    cfg = final_config(config, Options(short_side=400))
    assert cfg.test_dataloader.dataset.pipeline[1].scale == (666, 400)
    _, crop, resize = cfg.train_dataloader.dataset.pipeline[3].transforms[1]
    assert (crop.crop_size, resize.scales[0]) == ((192, 300), (240, 666))
    assert config.to_dict() == before


@TRANSFORMS.register_module()
class OwnResize(Resize):
    pass


@pytest.mark.parametrize(
    "step, changes",
    [
        (dict(type="Mosaic", img_scale=(600, 400)), dict(img_scale=(300, 200))),
        (dict(type="mmdet.CachedMixUp"), dict(img_scale=(320, 320))),
        (dict(type="RandomAffine", border=(-300, -200)), dict(border=(-150, -100))),
        (dict(type="Pad", size=(800, 800), size_divisor=None), dict(size=(400, 400))),
        (dict(type="FixShapeResize", width=60, height=40), dict(width=30, height=20)),
        (dict(type="OwnResize", scale=(60, 40)), dict(scale=(30, 20))),
        (dict(type="RandomCrop", crop_size=(0.5, 0.5), crop_type="relative"), {}),
        (dict(type="InstaBoost", scale=(0.8, 1.2)), {}),
        (dict(type="Albu", transforms=[dict(type="Affine", scale=(0.9, 1.1))]), {}),
        (
            dict(
                type="Albu", transforms=[dict(type="RandomResizedCrop", size=(8, 8), scale=(1, 1))]
            ),
            dict(transforms=[dict(type="RandomResizedCrop", size=(4, 4), scale=(1, 1))]),
        ),
    ],
)
def test_sizes_are_known_by_their_steps_type(step, changes, shapes):
    config = read_config("dab_detr_r50")
    config.train_dataloader.dataset.pipeline = [step]
    cfg = final_config(config, Options(data=shapes, short_side=400))
    assert cfg.train_dataloader.dataset.pipeline == [{**step, **changes}]


def test_mosaic_trains_on_a_data_folder(shapes, tmp_path):
    config = small_config("dab_detr_r50")
    images = config.train_dataloader.dataset
    mixing = [dict(type="Mosaic", img_scale=(64, 64)), images.pipeline[-1]]
    images = {**images, "pipeline": images.pipeline[:2]}
    config.train_dataloader.update(num_workers=0, batch_size=4)
    config.train_dataloader.dataset = dict(
        type="MultiImageMixDataset", dataset=images, pipeline=mixing
    )
    config.train_cfg.max_epochs = 1
    runner = train(config, Options(data=shapes, work_dir=tmp_path, short_side=32))
    assert runner.train_dataloader.dataset[0]["inputs"].shape == (3, 64, 64)
    assert Detector(tmp_path / "epoch_1.pth").classes == ("circle", "square", "triangle")


SETTINGS = {
    "train_cfg.max_iters": 600,
    "train_cfg.val_interval": 70,
    "train_dataloader.batch_size": 8,
    "default_hooks.checkpoint.interval": 9,
    "model.num_queries": 150,
    "model.test_cfg.max_per_img": 7,
}


@settings(max_examples=10)
@given(st.lists(st.sampled_from(sorted(SETTINGS)), unique=True))
def test_the_users_settings_win_wherever_and_in_whatever_order_they_stand(shapes, paths):
    overrides, in_file = {path: SETTINGS[path] for path in paths}, read_config(RECIPE)
    in_file.merge_from_dict(overrides)
    cfg = final_config(read_config(RECIPE), Options(data=shapes, overrides=overrides))
    assert final_config(in_file, Options(data=shapes)).to_dict() == cfg.to_dict()
    assert final_config(cfg, Options(data=shapes)).to_dict() == cfg.to_dict()
    found = cfg.to_dict()
    cfg.merge_from_dict(overrides)
    assert cfg.to_dict() == found


def test_the_plan_follows_the_users_number_of_steps(shapes):
    options = Options(data=shapes, overrides={"train_cfg.max_iters": 600})
    cfg = final_config(read_config(RECIPE), options)
    assert cfg.train_cfg.val_interval == cfg.default_hooks.checkpoint.interval == 150


@pytest.mark.parametrize("num_boxes, num_queries", [(200, 300), (10_000, 5000)])
def test_the_plan_has_queries_for_a_crowd_as_far_as_memory_allows(num_boxes, num_queries, tmp_path):
    image = dict(id=1, file_name="a.png", width=900, height=900)
    boxes = [dict(image_id=1, category_id=1, bbox=[0, 0, 9, 9])] * num_boxes
    coco = dict(images=[image], annotations=boxes, categories=[dict(id=1, name="cell")])
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations/train.json").write_text(json.dumps(coco))
    model = final_config(read_config(RECIPE), Options(data=tmp_path)).model
    assert model.num_queries == model.test_cfg.max_per_img == num_queries


@pytest.mark.parametrize("own_merging", [False, True])
def test_tta_keeps_as_many_detections_as_asked(own_merging, checkpoints, shapes):
    config, checkpoint = small_config("dab_detr_r50"), read_checkpoint(checkpoints("dab_detr_r50"))
    if own_merging:
        config.tta_model = dict(type="DetTTAModel", tta_cfg=dict(max_per_img=100))
    cfg = final_config(config, Options(data=shapes, tta=True, max_detections=500), checkpoint)
    assert cfg.model.tta_cfg.max_per_img == cfg.model.module.test_cfg.max_per_img == 500
    assert cfg.test_evaluator.max_detections == 500


def test_a_test_is_at_the_checkpoints_size_unless_one_is_given(shapes, tmp_path):
    main(command := fine_tuning(RECIPE, shapes, tmp_path))
    saved_config = (tmp_path / f"{RECIPE}.py").read_bytes()
    main(["test", RECIPE, str(tmp_path / "best.pth"), *command[2:6], *command[7:]])
    assert (tmp_path / f"{RECIPE}.py").read_bytes() == saved_config

    def size(config, **options):
        checkpoint = read_checkpoint(tmp_path / "best.pth")
        return inference_size(final_config(config, Options(data=shapes, **options), checkpoint))

    (tmp_path / "own.py").write_text(f"_base_ = {str(CONFIG_DIR / f'{RECIPE}.py')!r}")
    own, scale = read_config(tmp_path / "own.py"), "test_dataloader.dataset.pipeline.1.scale"
    assert size(read_config(RECIPE)) == size(own) == (48, 48)
    assert size(own, short_side=80) == (80, 80)
    assert size(own, overrides={scale: (320, 240)}) == (320, 240)
    own.merge_from_dict({scale: (90, 70)})
    assert size(own) == (90, 70)


@pytest.mark.parametrize("recipe", [RECIPE, "transcenter_finetune"])
def test_a_run_without_validation_gives_a_model_that_runs(recipe, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data", ignore=shutil.ignore_patterns("val*"))
    main(fine_tuning(recipe, data, tmp_path, "--val-share=0", "val_dataloader.num_workers=0"))
    image, best = str(shapes / "images/val_0.png"), tmp_path / "best.pth"
    if recipe == RECIPE:
        runs = Detector(best)
        assert len(runs(image)) and DetInferencer(weights=str(best))(image)["predictions"]
    else:
        runs = Tracker(best)
        assert len(runs.update(image).frame.scores)
    assert min(inference_size(runs.model.cfg)) == 48


def test_a_config_with_no_test_pipeline_at_all_gets_one_at_its_training_size(shapes):
    config = small_config("dab_detr_r50")
    config.val_dataloader = config.test_dataloader = config.test_pipeline = None
    cfg = final_config(config, Options(data=shapes))
    assert inference_size(cfg) in image_sizes(cfg.train_dataloader)
    assert min(inference_size(cfg)) == 64


def test_each_file_is_read_once(checkpoints, shapes, tmp_path, monkeypatch):
    reads, read_bytes, load = Counter(), Path.read_bytes, torch.load
    monkeypatch.setattr(Path, "read_bytes", lambda p: reads.update([p.name]) or read_bytes(p))
    monkeypatch.setattr("torch.load", lambda p, **more: reads.update([p.name]) or load(p, **more))
    main(command := fine_tuning(RECIPE, shapes, tmp_path))
    assert (reads["train.json"], reads["val.json"]) == (1, 1)
    reads.clear()
    main(["test", RECIPE, str(tmp_path / "iter_4.pth"), *command[2:]])
    assert (reads["train.json"], reads["val.json"], reads["iter_4.pth"]) == (0, 1, 1)
