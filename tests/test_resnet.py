"""The folded ResNet stays equal to MMDetection's, whatever is done to it."""

import copy
import pickle

import pytest
import torch
import torchvision
from helpers import assert_same_gradients, randomised
from mmdet.models import ResNet as StockResNet
from torch.testing import assert_close

from dab_mm.layers import ResNet


def narrow(depth=50, **settings):
    model = randomised(ResNet(depth, base_channels=8, **settings))
    model.eval()
    return model


@torch.no_grad()
def assert_same_as_unfolded(model, size=(2, 3, 45, 67)):
    x = torch.randn(size)
    assert_close(model(x), StockResNet.forward(model, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        dict(depth=18),
        dict(depth=18, strides=(1, 1, 2, 2)),
        dict(style="caffe"),
        dict(dc5=True),
        dict(deep_stem=True),
        dict(avg_down=True),
        dict(norm_cfg=dict(type="GN", num_groups=4)),
    ],
    ids=str,
)
def test_variants(settings):
    assert_same_as_unfolded(narrow(**settings))


def test_large_batch_that_is_run_in_parts():
    assert_same_as_unfolded(narrow(18), size=(3, 3, 400, 600))


def test_dc5_is_torchvisions():
    expected = torchvision.models.resnet50(replace_stride_with_dilation=[False, False, True]).eval()
    model = ResNet(50, dc5=True)
    model.eval()
    model.load_state_dict({k: v for k, v in expected.state_dict().items() if k[:3] != "fc."})
    x = torch.randn(1, 3, 96, 128)
    with torch.no_grad():
        features = torch.nn.Sequential(*list(expected.children())[:-2])(x)
        assert (model(x)[-1] - features).norm() < 1e-5 * features.norm()


def take_a_step(model):
    sum(level.mean() for level in model(torch.randn(1, 3, 32, 32))).backward()
    torch.optim.AdamW(model.parameters(), lr=0.01).step()


@pytest.mark.parametrize(
    "change",
    [
        take_a_step,
        lambda model: model.load_state_dict(narrow().state_dict()),
        lambda model: model.layer2[0].conv2.weight.data[3].zero_(),
        lambda model: model.bn1.running_var.data.mul_(2),
    ],
    ids=["training", "load_state_dict", "pruning through .data", "new statistics"],
)
def test_folded_weights_follow_changes(change):
    model = narrow()
    assert_same_as_unfolded(model)
    change(model)
    assert_same_as_unfolded(model)


def test_copies_after_use():
    model = narrow()
    assert_same_as_unfolded(model)
    assert_same_as_unfolded(copy.deepcopy(model))
    assert_same_as_unfolded(pickle.loads(pickle.dumps(model)))


def test_inference_mode_before_training():
    model = narrow(frozen_stages=1)
    with torch.inference_mode():
        assert_same_as_unfolded(model)
        assert_same_as_unfolded(narrow())
    take_a_step(model)
    assert_same_as_unfolded(model)


def test_hooks_see_the_true_activations():
    model, seen = narrow(), []
    model.layer3[1].register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert_same_as_unfolded(model)
    assert_close(*seen, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("norm_eval", [True, False])
def test_gradients_of_weights_norms_and_input(norm_eval):
    model, x = narrow(18, norm_eval=norm_eval), torch.randn(2, 3, 64, 96, requires_grad=True)
    model.train()
    tensors = dict(model.named_parameters(), x=x)
    gradients = []
    for forward in (ResNet.forward, StockResNet.forward):
        loss = sum(level.square().mean() for level in forward(model, x))
        gradients.append(
            dict(zip(tensors, torch.autograd.grad(loss, [*tensors.values()]), strict=True))
        )
    assert_same_gradients(*gradients)
