"""DINOv2, the joining of frozen backbones, and training several times on each batch."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from helpers import build, randomised, small_config

from dab_mm.commands.running import train
from dab_mm.layers import DINOv2, FrozenBackbones
from dab_mm.training.config import Options


def test_dinov2_equals_that_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=24, num_attention_heads=3, num_hidden_layers=3, image_size=70)
    theirs = randomised(transformers.Dinov2Model(transformers.Dinov2Config(**sizes))).eval()
    theirs.save_pretrained(tmp_path)
    start = dict(type="dab_mm.PretrainedBackbone", checkpoint=str(tmp_path))
    ours = DINOv2(24, 3, 3, out_indices=(0, 2), grid_size=5, init_cfg=start)
    ours.init_weights()

    images = torch.randn(2, 3, 48, 112)
    with torch.no_grad():
        shrunk = F.interpolate(images, (42, 98), mode="bilinear")
        states = theirs(shrunk, output_hidden_states=True).hidden_states
        expected = torch.cat([theirs.layernorm(states[index]) for index in (1, 3)], 2)
        (found,) = ours(images)
    assert found.shape == (2, 48, 3, 7)
    torch.testing.assert_close(found.flatten(2).mT, expected[:, 1:], atol=1e-4, rtol=1e-4)


def test_remembered_features_are_those_of_the_same_pixels_and_are_bounded(monkeypatch):
    monkeypatch.setattr("dab_mm.layers.frozen.REMEMBERED_IMAGES", 4)
    backbone = randomised(build(small_config("dab_dinov2_finetune"))).backbone
    batches = torch.randn(3, 2, 3, 50, 70)
    for batch in [*batches, *batches.flip(0)]:
        found, exact = backbone.train()(batch), backbone.eval()(batch)
        assert [x.shape[2:] for x in found] == [(7, 9), (4, 5)]
        assert all((x - y).norm() < 0.05 * y.norm() for x, y in zip(found, exact, strict=True))
        assert len(backbone._remembered) <= 2


def test_each_batch_is_trained_on_thrice_and_computed_once(shapes, tmp_path, monkeypatch):
    for module in ("layers.frozen", "training.loop"):
        monkeypatch.setattr(f"dab_mm.{module}.REMEMBERED_IMAGES", 4)
    calls = {"forward": [], "_joined_maps": []}
    for name in calls:

        def counted(self, images, name=name, method=getattr(FrozenBackbones, name)):  # noqa: B008
            calls[name] += [float(images.sum())] * self.training
            return method(self, images)

        monkeypatch.setattr(FrozenBackbones, name, counted)
    overrides = {"train_cfg.max_iters": 12, "train_cfg.val_interval": 12, "train_cfg.echoes": 3}
    options = Options(data=shapes, work_dir=tmp_path, overrides=overrides)
    train(small_config("dab_dinov2_finetune"), options)
    assert Counter(calls["forward"]) == dict.fromkeys(calls["_joined_maps"], 3)
    assert len(calls["_joined_maps"]) == 4 and calls["forward"][:2] == calls["forward"][2:4]
