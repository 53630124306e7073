"""What runs only on CUDA, against plain PyTorch. The parts that can, run on the CPU too."""

import copy
import math
import warnings
from contextlib import contextmanager

import pytest
import torch
from helpers import assert_same_gradients, build, padded_batch, randomised, small_config
from mmdet.models.backbones import ResNet
from mmdet.structures import TrackDataSample
from mmengine.optim import OptimWrapper
from test_deformable_ops import conv_inputs, torchvision_conv
from torch.testing import assert_close

from dab_mm.ops import backends, deformable
from dab_mm.ops.cpu import gather_kernel
from dab_mm.ops.cuda.resnet import resnet_features

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DETECTORS = ["detr_r50", "dab_detr_r50", "dab_deformable_detr_r50", "dab_dinov2_finetune"]


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("depth", [18, 50])
def test_the_folded_resnet_equals_the_stock_one(device, depth):
    resnet = randomised(ResNet(depth, base_channels=8, frozen_stages=1)).to(device)
    resnet.train()
    images, results = torch.randn(2, 3, 40, 56, device=device), []
    for forward in (resnet_features, lambda images, resnet: resnet(images)):
        resnet.zero_grad()
        maps = forward(images, resnet)
        sum(level.square().mean() for level in maps).backward()
        results.append((maps, {n: x.grad for n, x in resnet.named_parameters() if x.requires_grad}))
    (maps, gradients), (expected_maps, expected_gradients) = results
    with torch.no_grad():
        assert_close(
            [maps, resnet_features(images, resnet)], [expected_maps] * 2, atol=1e-3, rtol=1e-3
        )
    assert_same_gradients(gradients, expected_gradients)


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda sums: sums + 0.01, "differ from PyTorch's"),
        (lambda sums: math.flor, "AttributeError"),
    ],
    ids=["wrong results", "a Triton that lacks a function"],
)
def test_a_triton_kernel_that_fails_its_check_is_given_up(spoil, cause, monkeypatch):
    """With the CPU's kernel in its place."""
    triton_operators = pytest.importorskip("dab_mm.ops.cuda.triton_operators")

    class Spoilt:
        gather_backward = gather_kernel.gather_backward

        def gather(*arguments):
            return spoil(gather_kernel.gather(*arguments))

    messages, cpu = [], torch.device("cpu")
    monkeypatch.setattr(backends, "print_log", lambda message, *_: messages.append(message))
    monkeypatch.setattr(backends, "_reported", set())
    with torch.inference_mode(), torch.autocast("cpu"):
        triton_operators._check(gather_kernel, cpu)
    for _ in range(2):
        with pytest.raises(backends.KernelError):
            triton_operators._check(Spoilt, cpu)
    assert len(messages) == 1 and cause in messages[0]


def test_a_convolution_beside_triton_holds_few_samples(monkeypatch):
    triton_operators = pytest.importorskip("dab_mm.ops.cuda.triton_operators")
    sizes = []

    def counting_linear(samples, *weights):
        sizes.append(samples.numel())
        return torch.nn.functional.linear(samples, *weights)

    monkeypatch.setattr(triton_operators, "_SAMPLES_AT_ONCE", 4000)
    monkeypatch.setattr(
        "dab_mm.ops.cpu.operators.project_samples", triton_operators.project_samples
    )
    monkeypatch.setattr(deformable, "linear", counting_linear)
    inputs = conv_inputs()
    found = deformable.modulated_deform_conv2d(*inputs, padding=1)
    assert_close(found, torchvision_conv(*inputs, padding=1), atol=1e-4, rtol=1e-4)
    assert len(sizes) > 1 and max(sizes) <= 4000


def on_gpu(name):
    return randomised(build(small_config(name))).cuda().eval()


@needs_cuda
@pytest.mark.parametrize("name", DETECTORS)
@torch.no_grad()
def test_a_detector_equals_the_cpus(name):
    model, batch = on_gpu(name), padded_batch()
    expected = copy.deepcopy(model).cpu()(**batch)
    found = model(batch["inputs"].cuda(), batch["data_samples"])
    assert_close(found, expected, atol=1e-3, rtol=1e-3, check_device=False)


@contextmanager
def at_most_waits(limit):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [
        f"{x.filename}:{x.lineno}" for x in caught if "called a synchronizing" in str(x.message)
    ]
    assert 1 <= len(waits) <= limit, waits


def loaded_batch(as_pairs):
    samples = padded_batch([(64, 96)] * 2)["data_samples"]
    images = torch.randint(256, (2, 2, 3, 64, 96), dtype=torch.uint8)
    if not as_pairs:
        return dict(inputs=list(images[:, 0]), data_samples=samples)
    for sample in samples:
        sample.gt_instances.labels.zero_()
        sample.gt_instances.instances_ids = torch.arange(len(sample.gt_instances))
    pairs = [TrackDataSample(video_data_samples=[x, x.clone()]) for x in samples]
    return dict(inputs=list(images), data_samples=pairs)


@needs_cuda
@pytest.mark.parametrize("name", [*DETECTORS[:3], "dn_dab_detr_r50", "transcenter_demo"])
def test_a_training_step_without_clipping_waits_twice_at_most(name):
    model, is_tracker = on_gpu(name).train(), "transcenter" in name
    optimizer = OptimWrapper(torch.optim.AdamW(model.parameters()))
    model.train_step(loaded_batch(is_tracker), optimizer)
    with at_most_waits(2):
        model.train_step(loaded_batch(is_tracker), optimizer)


@needs_cuda
def test_a_tracked_frame_equals_the_cpus_and_waits_twice_at_most():
    model, batch = on_gpu("transcenter_demo"), loaded_batch(as_pairs=True)
    batch = {key: values[:1] for key, values in batch.items()}
    (expected,) = copy.deepcopy(model).cpu().test_step(copy.deepcopy(batch))
    (found,) = model.test_step(copy.deepcopy(batch))
    for frame in (0, 1):
        pair = (dict(x[frame].pred_instances.items()) for x in (found, expected))
        assert_close(*pair, atol=1e-2, rtol=1e-3)
    with at_most_waits(2 * len(found)):
        model.test_step(batch)
