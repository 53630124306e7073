"""Fine-tuning a checkpoint whole, carrying its classes over, and choosing a model by a trial."""

import pytest
import torch
from helpers import build, padded_batch, saved, small_config, small_model
from hypothesis import given
from hypothesis import strategies as st
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from torchvision.ops import box_convert

from dab_mm import load_model
from dab_mm.checkpoints import native
from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.cli import main
from dab_mm.commands.running import train
from dab_mm.data.config_parts import image_sizes, inference_size
from dab_mm.training import starting, trial
from dab_mm.training.best import history
from dab_mm.training.class_rows import with_classes
from dab_mm.training.config import Options
from dab_mm.training.preparing import training_config

ANIMALS = ("cat", "dog", "bear")
BRIEF = {"train_cfg.max_iters": 2, "train_cfg.val_interval": 2, "log_level": "WARNING"}


@pytest.fixture(scope="module", params=["detr_r50", "dn_dab_detr_r50"])
def trained(request):
    init_default_scope("mmdet")
    return request.param, small_model(request.param).eval()


@given(st.lists(st.sampled_from(ANIMALS), min_size=1, unique=True))
def test_a_class_keeps_its_probabilities_whatever_the_others_are(trained, classes):
    name, old = trained
    new = small_model(name, **{"bbox_head.num_classes": len(classes)}).eval()
    checkpoint, _ = with_classes(Checkpoint("", old.state_dict(), None, ANIMALS), new, classes, {})
    assert not checkpoint.load_into(new, None)

    batch = padded_batch()
    with torch.no_grad():
        before, after = (model(**batch, mode="tensor")[0] for model in (old, new))
    as_probabilities = (lambda x: x.softmax(-1)) if name == "detr_r50" else torch.sigmoid
    expected = as_probabilities(before)[..., [ANIMALS.index(name) for name in classes]]
    torch.testing.assert_close(as_probabilities(after)[..., : len(classes)], expected)


def test_a_new_class_starts_from_its_origins_or_else_afresh():
    old, new = small_model("detr_r50"), small_model("detr_r50", **{"bbox_head.num_classes": 4})
    start = Checkpoint("", old.state_dict(), None, ANIMALS)
    origins = {"raccoon": {"cat": 0.75, "bear": 0.25}}
    carried, account = with_classes(start, new, ["raccoon", "fish", "Cat", "bird"], origins)
    rows, before = carried.weights["bbox_head.fc_cls.weight"], old.bbox_head.fc_cls.weight
    torch.testing.assert_close(rows[0], 0.75 * before[0] + 0.25 * before[2])
    assert torch.equal(rows[1], new.bbox_head.fc_cls.weight[1])
    assert torch.equal(rows[[2, 4]], before[[0, 3]])
    assert torch.equal(carried.weights["bbox_head.unused_classes"][:, :-1], before[[1]])
    assert "raccoon from cat + bear" in account and "nothing: fish, bird" in account


def renamed(path, folder, classes):
    checkpoint = read_checkpoint(path)
    native.write(folder / "start.pth", checkpoint.weights, checkpoint.config, classes)
    return folder / "start.pth"


@pytest.mark.parametrize("name", ["detr_r50", "dab_deformable_detr_r50", "dab_dinov2_finetune"])
def test_a_checkpoint_is_trained_whole_and_its_start_is_scored(name, checkpoints, shapes, tmp_path):
    start = renamed(checkpoints(name), tmp_path, ("square", "blob", "circle"))
    runner = train(start, Options(data=shapes, work_dir=tmp_path / "run", overrides=BRIEF))
    assert [step for step, _ in history(runner, "scores")] == [0, 2]

    before, after = saved(start)["state_dict"], load_model(tmp_path / "run/best.pth").state_dict()
    bias = next(name for name in before if name.startswith("bbox_head.fc_cls") and "bias" in name)
    torch.testing.assert_close(after[bias][:2], before[bias][[2, 0]], atol=1e-3, rtol=0)
    weight = next(name for name in before if name.startswith("encoder.") and "ffn" in name)
    assert not torch.equal(runner.model.state_dict()[weight], before[weight])


def test_a_trackers_checkpoint_is_trained_whole(checkpoints, moving_shapes, tmp_path):
    start = checkpoints("transcenter_demo")
    runner = train(start, Options(data=moving_shapes, work_dir=tmp_path, overrides=BRIEF))
    assert [step for step, _ in history(runner, "scores")] == [0, 2]
    assert load_model(tmp_path / "best.pth").tracker


def test_load_from_keeps_rows_by_name(checkpoints, shapes, tmp_path):
    cfg = small_config("dab_detr_finetune")
    cfg.model.bbox_head.num_classes = 2
    model = build(cfg)
    torch.nn.init.normal_(model.bbox_head.fc_cls[0].weight)
    native.write(tmp_path / "two.pth", model.state_dict(), cfg.to_dict(), ("triangle", "circle"))
    overrides = BRIEF | {"load_from": str(tmp_path / "two.pth"), "optim_wrapper.optimizer.lr": 0}
    runner = train(cfg, Options(data=shapes, work_dir=tmp_path / "run", overrides=overrides))
    rows = runner.model.bbox_head.fc_cls[0].weight
    assert torch.equal(rows[[2, 0]], model.bbox_head.fc_cls[0].weight)
    assert history(runner, "scores")[0][0] == 0


def test_training_that_harms_leaves_the_start_as_the_best(
    checkpoints, shapes, tmp_path, monkeypatch
):
    def validate(loop):
        loop.runner.call_hook("before_val")
        loop.runner.call_hook("before_val_epoch")
        loop.runner.call_hook(
            "after_val_epoch", metrics={"coco/bbox_mAP": 0.5 - loop.runner.iter / 9}
        )
        loop.runner.call_hook("after_val")

    monkeypatch.setattr("mmengine.runner.ValLoop.run", validate)
    train(checkpoints("detr_r50"), Options(data=shapes, work_dir=tmp_path, overrides=BRIEF))
    start, best = saved(checkpoints("detr_r50")), saved(tmp_path / "best.pth")
    assert all(torch.equal(x, best["state_dict"][name]) for name, x in start["state_dict"].items())


@pytest.fixture
def seeing(checkpoints, tmp_path, monkeypatch):
    """Makes the pretrained detector call each shape an animal, with its boxes moved by `shift`."""

    def install(shift):
        def detect(model, pipeline, truth):
            found = {}
            for id in truth.imgs:
                boxes = torch.tensor([box["bbox"] for box in truth.imgToAnns[id]])
                names = [truth.cats[box["category_id"]]["name"] for box in truth.imgToAnns[id]]
                labels = [["triangle", "circle", "square"].index(name) for name in names]
                corners = box_convert(boxes, "xywh", "xyxy") + shift
                scores = torch.full((len(boxes),), 0.8)
                found[id] = InstanceData(bboxes=corners, labels=torch.tensor(labels), scores=scores)
            return found

        monkeypatch.setattr(trial, "_detect", detect)

    start = renamed(checkpoints("detr_r50"), tmp_path, ANIMALS)
    monkeypatch.setattr(starting, "PRETRAINED_DETECTOR", str(start))
    return install


def test_a_detector_that_finds_the_objects_is_kept(seeing, shapes, monkeypatch):
    seeing(shift=0)
    monkeypatch.setattr(starting, "log_once", (said := []).append)
    cfg = training_config(None, Options(data=shapes, overrides=BRIEF))
    assert cfg.load_from == starting.PRETRAINED_DETECTOR and cfg.model.type == "dab_mm.DETR"
    assert cfg.trial.origins == dict(circle={"dog": 1}, square={"bear": 1}, triangle={"cat": 1})
    assert cfg.optim_wrapper.optimizer.lr == pytest.approx(2e-5)
    assert "has AP 100 on 8 training images" in said[0]


def test_other_objects_get_a_new_detector_unless_one_is_named(seeing, shapes):
    seeing(shift=1000)
    options = Options(data=shapes, overrides=BRIEF)
    cfg = training_config(None, options)
    assert cfg.load_from is None and cfg.model.backbone.type == "dab_mm.FrozenBackbones"
    assert cfg.work_dir == f"work_dirs/{shapes.name}"
    named = training_config(starting.PRETRAINED_DETECTOR, options)
    assert named.model.type == "dab_mm.DETR" and named.optim_wrapper.optimizer.lr == 1e-4


@pytest.mark.parametrize("scale, short_side", [(1, 800), (0.1, 400)])
def test_images_are_shrunk_only_around_large_objects(
    seeing, shapes, tmp_path, scale, short_side, monkeypatch
):
    seeing(shift=0)
    monkeypatch.setattr(trial, "get_device", lambda: "cpu")
    monkeypatch.setattr(trial, "small_object_share", lambda truth: (0.03 / scale) ** 2)
    start = read_checkpoint(starting.PRETRAINED_DETECTOR)
    start.config["test_dataloader"]["dataset"]["pipeline"][1]["scale"] = (1333, 800)
    native.write(tmp_path / "large.pth", start.weights, start.config, ANIMALS)
    cfg = training_config(tmp_path / "large.pth", Options(data=shapes, overrides=BRIEF))
    assert min(inference_size(cfg)) == short_side
    assert set(image_sizes(cfg.train_dataloader)) == {inference_size(cfg)}


def test_a_checkpoint_is_not_moved_by_the_run_that_starts_from_it(
    checkpoints, shapes, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "work_dirs" / shapes.name).mkdir(parents=True)
    start = renamed(checkpoints("detr_r50"), folder, ANIMALS)
    cfg = training_config(start, Options(data=shapes, overrides=BRIEF))
    assert cfg.work_dir == f"work_dirs/{shapes.name}_tuned"


@pytest.mark.parametrize(
    "words, message",
    [
        ([], "give the labelled images with --data"),
        (["dab_detr_r5", "--data", "."], "no such config file"),
        (["lost.pth", "--data", "."], "lost.pth: no such file"),
        (["--data", ".", "--minutes", "0"], "above 0"),
        (["--minutes", "1", "--cfg-options", "train_cfg.max_iters=5"], "Give one"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(SystemExit, match=message):
        main(["train", *words])
