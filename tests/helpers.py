"""Small models and batches."""

import re
import runpy
import sys
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.hub import get_config
from mmengine.structures import InstanceData
from PIL import Image
from released.make import DETECTOR

from dab_mm.compat import import_trackeval
from dab_mm.config_files import read_config
from dab_mm.data.config_parts import STAGES, change_sizes, inference_size, with_short_side

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
COMPILED_MMCV = import_module("mmcv._ext").__file__.endswith(tuple(EXTENSION_SUFFIXES))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")


def stock_config(family):
    """MMDetection's own config of `family`, without dropout or downloads."""
    if family == "DABDETR":
        cfg = read_config("examples/from_stock_config")
    elif family == "ConditionalDETR":
        cfg = get_config("mmdet::conditional_detr/conditional-detr_r50_8xb2-50e_coco.py")
    else:
        cfg = get_config("mmdet::detr/detr_r50_8xb2-150e_coco.py")
    cfg.model.type = family
    cfg.model.backbone.init_cfg = None
    _replace(cfg.model, dropout=0.0, attn_drop=0.0, ffn_drop=0.0)
    return cfg


def shrunk(cfg: Config, **settings) -> Config:
    """`cfg` with a narrow model of 3 classes. `settings` are dotted paths below ``model``."""
    _replace(cfg.model, embed_dims=32, feedforward_channels=48, num_heads=4, num_layers=3)
    _replace(cfg.model, num_feats=16, out_channels=32, in_channels=[256], num_classes=3)
    _replace(cfg.model, num_queries=12, max_per_img=12)
    cfg.model.backbone.update(base_channels=8, init_cfg=None)
    cfg.merge_from_dict({f"model.{path}": value for path, value in settings.items()})
    return cfg


def set_short_side(cfg, short_side):
    size, loaders = inference_size(cfg), [cfg.get(f"{stage}_dataloader") for stage in STAGES]
    change_sizes(loaders, size, with_short_side(size, short_side))


def small_config(name):
    """Any of our configs for 64-pixel images and 3 classes, reporting all that it finds."""
    cfg = read_config(name)
    set_short_side(cfg, 64)
    if name.startswith(("transcenter_v2", "transcenter_lite")):
        narrow_v2(cfg.model)
    if "tracker" in cfg.model:
        cfg.model.test_cfg.update(score_thr=0, max_per_img=5)
        cfg.model.tracker.update(score_thr=0, birth_thr=0, confirm_frames=1)
        return cfg
    if "backbones" in cfg.model.backbone:
        return _with_small_frozen_backbones(cfg)
    in_channels = [channels // 8 for channels in cfg.model.neck.in_channels]
    _replace(shrunk(cfg).model, in_channels=in_channels, num_layers=2)
    _replace(cfg.model.neck, num_groups=4)
    return cfg


def narrow_v2(model):
    _replace(model, embed_dims=32, feedforward_channels=48, num_groups=4, num_classes=3)
    _replace(model, hidden_dims=16, hidden_channels=16)
    model.backbone.update(embed_dims=8, num_layers=[1] * 4, drop_path_rate=0, init_cfg=None)
    model.neck.update(in_channels=[8, 16, 40, 64], out_channels=32)
    model.fusion.out_channels, model.decoder.num_layers = 16, 2


def grow_boxes(weights):
    """Of a TransCenter: a box without area is not tracked."""
    for branch in ("size", "shared"):
        if (bias := weights.get(f"bbox_head.box.{branch}.output.bias")) is not None:
            bias[-2:] += 10


def _with_small_frozen_backbones(cfg):
    resnet, dinov2 = backbones = cfg.model.pop("backbone").backbones
    resnet.update(base_channels=2, stage_blocks=(1, 1, 1), init_cfg=None)
    dinov2.update(embed_dims=8, num_heads=2, num_layers=1, out_indices=(0,), init_cfg=None)
    cfg.model.backbone = {}
    _replace(shrunk(cfg).model, in_channels=[16, 32 + 8], num_layers=2, num_groups=4)
    cfg.model.backbone = dict(type="dab_mm.FrozenBackbones", backbones=backbones)
    return cfg


def _replace(config, **values):
    for key, value in config.items():
        if key in values:
            config[key] = values[key]
        elif isinstance(value, dict):
            _replace(value, **values)


def build(cfg, **overrides):
    return MODELS.build({**cfg.copy().model.to_dict(), **overrides})


def small_model(name="dab_detr_r50", **settings):
    return randomised(build(shrunk(read_config(name), **settings)))


@torch.no_grad()
def randomised(model):
    """`model` with no tensor left at a value that would hide a fault, such as zero or one."""
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.7, 1.3)
        elif tensor.is_floating_point():
            spread = 0.1 if tensor.dim() == 1 else 0.5 / tensor[0].numel() ** 0.5
            tensor.add_(torch.randn_like(tensor) * spread)
    return model


def padded_batch(sizes=((96, 160), (130, 70)), box_counts=(3, 2), num_classes=3):
    """Arguments for a model's `forward`."""
    images = torch.zeros(len(sizes), 3, *map(max, zip(*sizes, strict=True)))
    samples = []
    for image, (height, width), count in zip(images, sizes, box_counts, strict=True):
        image[:, :height, :width] = torch.randn(3, height, width)
        sample = DetDataSample(
            metainfo=dict(
                img_shape=(height, width),
                batch_input_shape=tuple(images.shape[2:]),
                scale_factor=(0.5, 0.4),
            )
        )
        corners = torch.rand(count, 2, 2).sort(1).values * torch.tensor([width, height])
        labels = torch.randint(num_classes, (count,))
        sample.gt_instances = InstanceData(bboxes=corners.flatten(1), labels=labels)
        samples.append(sample)
    return dict(inputs=images, data_samples=samples)


def losses_and_gradients(model, batch):
    model.train().zero_grad()
    losses = model(**batch, mode="loss")
    sum(losses.values()).backward()
    trained = [item for item in model.named_parameters() if item[1].requires_grad]
    return losses, {name: parameter.grad for name, parameter in trained}


def assert_same_gradients(found, expected, tolerance=1e-3):
    """Each tensor within `tolerance` of its norm. Some are zero but for rounding: a key's bias."""
    assert found.keys() == expected.keys()
    rounding = 1e-7 * max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= tolerance * gradient.norm() + rounding, name


def write_sequence(folder, truth, frames=3, images="img1/{:06}.jpg", first=1, size=(64, 48)):
    """A MOTChallenge sequence of blank frames. `truth` is the text of gt.txt, or None."""
    for number in range(first, first + frames):
        (path := folder / images.format(number)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size).save(path)
    if truth is not None:
        (folder / "gt").mkdir(parents=True)
        (folder / "gt/gt.txt").write_text(truth)
    return folder


def trackeval_scores(truth, results, lengths):
    """From TrackEval's own reading of the files, by MOT17's rules."""
    trackeval = import_trackeval()
    files = dict(GT_FOLDER=str(truth), TRACKERS_FOLDER=str(results.parent), SEQ_INFO=lengths)
    dataset = trackeval.datasets.MotChallenge2DBox(
        dict(files, TRACKER_SUB_FOLDER="", SKIP_SPLIT_FOL=True, TRACKERS_TO_EVAL=[results.name])
    )
    metrics = [trackeval.metrics.HOTA(), trackeval.metrics.CLEAR(), trackeval.metrics.Identity()]
    evaluator = trackeval.Evaluator(dict(PLOT_CURVES=False, LOG_ON_ERROR=None))
    found = evaluator.evaluate([dataset], metrics)[0]["MotChallenge2DBox"][results.name]
    found = found["COMBINED_SEQ"]["pedestrian"]
    hota = found["HOTA"]["HOTA"].mean()
    return dict(HOTA=hota, MOTA=found["CLEAR"]["MOTA"], IDF1=found["Identity"]["IDF1"])


def run_script(path, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", list(map(str, (path, *arguments))))
        runpy.run_path(str(path), run_name="__main__")


def run_stock_tool(name, *arguments):
    run_script(files("mmdet") / f".mim/tools/{name}.py", *arguments)


TRACKER = [
    *("model.backbone.init_cfg=None", "model.backbone.base_channels=2"),
    *("model.backbone.stage_blocks=(1,1,1)", "model.neck.in_channels=[2,4,8]"),
    *("model.decoder.num_layers=1", "model.test_cfg.max_per_img=5"),
    *(f"model.{name}_thr=0" for name in ("test_cfg.score", "tracker.score", "tracker.birth")),
    *(setting for setting in DETECTOR if not setting.startswith("model.")),
]


def fine_tuning(recipe, data, work_dir, *words):
    """The command that trains a tiny form of a recipe. `words` are flags, or KEY=VALUE settings."""
    flags = [str(word) for word in words if not re.match(r"[\w.]+=", str(word))]
    options = [*(DETECTOR if "detr" in recipe else TRACKER), "log_level=WARNING"]
    options += [word for word in map(str, words) if word not in flags]
    where = ["--data", str(data), "--work-dir", str(work_dir), "--short-side=48"]
    return ["train", recipe, *where, *flags, "--cfg-options", *options]


def saved(path):
    return torch.load(path, weights_only=True)
