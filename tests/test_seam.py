"""The kernels are invisible to autograd, hooks and counters, and may be absent or broken."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, assert_same_gradients, padded_batch, randomised, small_model
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from dab_mm.layers import FFN, MLP, ModulatedDeformConv, MultiScaleDeformableAttention, ResNet
from dab_mm.layers.deformable_encoder import DeformableLayer
from dab_mm.ops import backends
from dab_mm.ops.attention import attend
from dab_mm.ops.backends import Backend, choose_backend
from dab_mm.ops.memory import recomputed
from dab_mm.tracking.fusion import FusionBlock
from dab_mm.tracking.head import Branch

pytestmark = pytest.mark.skipif(
    choose_backend(torch.zeros(1)) is not Backend.NUMBA, reason="needs the CPU's kernels"
)


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Use every kernel, at any size and on any x86 processor. Lists the kernels that were run."""
    from dab_mm.ops.cpu import kernels

    monkeypatch.setattr("dab_mm.ops.cpu.support.USE_OWN_PRODUCT", True)
    monkeypatch.setattr("dab_mm.ops.cpu.linear._SMALLEST_PRODUCT", 0)
    names, run = [], kernels.run_in_parallel

    def noted(kernel, *arguments):
        names.append(kernel.__module__.rpartition(".")[2])
        run(kernel, *arguments)

    monkeypatch.setattr(kernels, "run_in_parallel", noted)
    return names


def explicit_attention(query, key, value, allowed, dropout):
    scores = query @ key.mT / query.shape[-1] ** 0.5
    scores = scores if allowed is None else scores.masked_fill(~allowed, -torch.inf)
    return scores.softmax(-1) @ value


@contextmanager
def plain_pytorch():
    """With an attention that has a second derivative, which PyTorch's fused one lacks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DAB_MM_BACKEND", "pytorch")
        patch.setattr(F, "scaled_dot_product_attention", explicit_attention)
        yield


def detector():
    """A whole model with heads that are wide enough for the attention kernel."""
    attentions = ["encoder.layer_cfg.self", "decoder.layer_cfg.self", "decoder.layer_cfg.cross"]
    settings = {f"{name}_attn_cfg.num_heads": 1 for name in attentions}
    settings |= {"backbone.stage_blocks": (1, 1, 1, 1), "backbone.frozen_stages": -1}
    model, batch = small_model(**settings).eval(), padded_batch(((64, 96), (70, 40)))

    def logits(images):
        return model(images, batch["data_samples"], mode="tensor")[0]

    return model, logits, batch["inputs"]


def part(make, *shape):
    module = randomised(make())
    module.eval()
    return module, module, torch.randn(shape)


def resnet():
    module, _, images = part(partial(ResNet, 18, stage_blocks=(2, 1, 1, 1)), 1, 3, 40, 48)
    return module, lambda x: module(x)[1], images


def deformable_attention():
    module, _, x = part(partial(MultiScaleDeformableAttention, 32, 2, 1), 2, 20, 32)
    where = dict(reference_points=torch.rand(2, 20, 1, 2), key_padding_mask=torch.rand(2, 20) < 0.3)
    return module, partial(module, spatial_shapes=[(4, 5)], **where), x


def deformable_layer():
    attention = dict(embed_dims=32, num_heads=2, num_levels=1)
    make = partial(DeformableLayer, dict(embed_dims=32), self_attn_cfg=attention)
    module, _, x = part(make, 2, 20, 32)
    values, reference = torch.randn(2, 20, 2, 16), torch.rand(2, 20, 1, 2)
    return module, lambda x: module(values, [(4, 5)], x, x, reference), x


IN_PLACE = dict(type="ReLU", inplace=True)
DENSE = {
    "MLP": partial(part, partial(MLP, 32, 64, 32), 9, 32),
    "FFN": partial(part, partial(FFN, 32, 64, act_cfg=IN_PLACE), 2, 9, 32),
    "ResNet": resnet,
    "heatmap branch": partial(part, partial(Branch, 64, 64, 2), 1, 64, 9, 10),
    "branch with SiLU": partial(part, partial(Branch, 64, 64, 2, dict(type="SiLU")), 1, 64, 9, 10),
    "DAB-DETR": detector,
}
DEFORMABLE = {
    "deformable attention": deformable_attention,
    "deformable convolution": partial(part, partial(ModulatedDeformConv, 32, 32), 2, 32, 5, 6),
    "fusion block": partial(part, partial(FusionBlock, 32, 32), 2, 32, 5, 6),
    "deformable layer": deformable_layer,
}
MODELS = DENSE | DEFORMABLE


def gradients(module, run, x, penalised=False):
    x = x.clone().requires_grad_()
    loss = run(x).sin().sum()
    if penalised:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    tensors = {name: p for name, p in module.named_parameters() if p.requires_grad} | dict(x=x)
    found = torch.autograd.grad(loss, list(tensors.values()), allow_unused=True)
    return {
        name: torch.zeros_like(tensor) if gradient is None else gradient
        for (name, tensor), gradient in zip(tensors.items(), found, strict=True)
    }


@pytest.mark.parametrize("name", MODELS)
def test_a_gradient_penalty_is_as_in_plain_pytorch(name, launched):
    penalty = partial(gradients, *MODELS[name](), penalised=True)
    try:
        with plain_pytorch():
            expected = penalty()
    except RuntimeError:  # where `grid_sample` has no second derivative
        assert name in DEFORMABLE
        with pytest.raises(RuntimeError, match="grid_sampler_2d_backward"):
            penalty()
    else:
        assert not launched
        assert_same_gradients(penalty(), expected)
    assert launched


def test_a_recorded_backward_pass_drops_the_same_attention_weights():
    inputs = [torch.randn(2, count, 2, 32, requires_grad=True) for count in (7, 9, 9)]
    padding, attn_mask = torch.rand(2, 9) < 0.3, torch.rand(7, 9) < 0.3
    attn_mask[0] = True
    loss = attend(*inputs, padding, 0.4, attn_mask).sin().sum()
    recorded = torch.autograd.grad(loss, inputs, create_graph=True)
    assert_close(recorded, torch.autograd.grad(loss, inputs))


@pytest.mark.parametrize("name", DENSE)
def test_forward_mode_agrees_with_the_kernels_backward_pass(name):
    _, run, x = DENSE[name]()
    tangent = torch.randn_like(x)
    with forward_ad.dual_level():
        pushed = forward_ad.unpack_dual(run(forward_ad.make_dual(x, tangent))).tangent
    assert_close(torch.func.jvp(run, (x,), (tangent,))[1], pushed)
    (pulled,) = torch.autograd.grad(run(x.requires_grad_()), x, pushed.detach())
    assert_close((pulled * tangent).sum(), pushed.square().sum(), rtol=1e-3, atol=0)


def test_vmap_and_batched_gradients():
    _, run, x = DENSE["MLP"]()
    assert_close(torch.func.vmap(run)(x), run(x))
    jacobian = partial(torch.autograd.functional.jacobian, run, x[:2])
    assert_close(jacobian(vectorize=True), jacobian())


@pytest.mark.parametrize("name", ["FFN", "ResNet", "deformable convolution", "DAB-DETR"])
def test_flops_are_counted_as_in_plain_pytorch(name, monkeypatch):
    _, run, x = MODELS[name]()

    def count():
        with FlopCounterMode(display=False) as counter:
            run(x.clone().requires_grad_()).sum().backward()
        return counter.get_total_flops()

    found = count()
    monkeypatch.setenv("DAB_MM_BACKEND", "pytorch")
    assert found == count() > 0
    if name == "FFN":  # two layers, each with one product forward and two backward
        assert found == 2 * 3 * (2 * 18 * 32 * 64)


def seen_by_hooks(module, run, x, register, backward):
    """What each call of a hook got last, as it is after the run, and as it was at the call."""
    kept, copies = [], []

    def keep(hooked, *arguments):
        tensor = arguments[-1]
        tensor = tensor[0] if isinstance(tensor, tuple) and tensor else tensor
        if torch.is_tensor(tensor):
            kept.append(tensor.detach())
            copies.append(tensor.detach().clone())

    handle = register(keep)
    try:
        with torch.set_grad_enabled(backward):
            output = run(x.clone().requires_grad_())
        if backward:
            output.sin().sum().backward()
    finally:
        handle.remove()
    return kept, copies


HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize(
    "name, path",
    [
        ("MLP", "layers.0"),
        ("FFN", "layers.0.0"),
        ("FFN", "layers.0.1"),
        ("FFN", "layers.0.2"),
        ("ResNet", "layer1.1.conv1"),
        ("ResNet", "layer1.0"),
        ("heatmap branch", "hidden"),
        ("heatmap branch", "output"),
        ("branch with SiLU", "activation"),
        ("deformable attention", "value_proj"),
        ("deformable layer", "ffn.layers.1"),
        ("fusion block", "norm"),
    ],
)
def test_a_hook_sees_and_keeps_the_plain_tensors(name, path, kind):
    module, run, x = MODELS[name]()
    register = getattr(module.get_submodule(path), f"register_{kind}")
    watch = partial(seen_by_hooks, module, run, x, register, backward="backward" in kind)
    with plain_pytorch():
        _, expected = watch()
    assert len(expected) == 1
    assert_close(watch()[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", HOOKS[:2])
def test_a_global_hook_sees_every_module_of_a_model(kind):
    register = getattr(all_modules, f"register_module_{kind}")
    watch = partial(seen_by_hooks, *detector(), register, backward=False)
    with plain_pytorch():
        expected = watch()
    assert_close(watch(), expected, atol=1e-3, rtol=1e-3)


def test_a_layer_of_the_users_is_called():
    class Doubled(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    model, _, x = DENSE["MLP"]()
    model.layers[0] = Doubled(32, 64)
    assert_close(model(x), model.layers[1](model.layers[0](x).relu()))


def test_turning_onednn_off_turns_the_kernels_off(launched):
    with torch.backends.mkldnn.flags(enabled=False):
        gradients(*detector())
    assert not launched


@pytest.mark.parametrize("name", ["DAB-DETR", "ResNet", "deformable convolution"])
def test_other_processors_use_the_librarys_product(name, launched, monkeypatch):
    monkeypatch.setattr("dab_mm.ops.cpu.support.USE_OWN_PRODUCT", False)
    case = MODELS[name]()
    with plain_pytorch():
        expected = gradients(*case)
    assert_same_gradients(gradients(*case), expected)
    assert set(launched) <= {"gather_kernel"}


def forget_backends():
    backends._load.cache_clear()
    backends._chosen.cache_clear()


@pytest.fixture
def warnings(monkeypatch):
    """The messages about failed kernels. The failures are forgotten afterwards."""
    messages = []
    monkeypatch.setattr(backends, "_failed_kernels", set())
    monkeypatch.setattr(backends, "_reported", set())
    monkeypatch.setattr(backends, "print_log", lambda message, *_: messages.append(message))
    yield lambda: [message for message in messages if "Plain PyTorch runs" in message]
    forget_backends()


@pytest.mark.parametrize("name", ["DAB-DETR", "deformable convolution", "deformable attention"])
@pytest.mark.parametrize("broken", ["", "backward"], ids=["every kernel", "backward kernels"])
def test_a_kernel_that_cant_be_compiled_is_named_once(name, broken, warnings, monkeypatch):
    from dab_mm.ops.cpu import kernels

    def run_or_fail(kernel, *arguments, run=kernels.run_in_parallel):
        if broken in kernel.__name__:
            raise AttributeError("Numba has changed")
        run(kernel, *arguments)

    module, run, x = MODELS[name]()
    with plain_pytorch():
        expected = gradients(module, run, x)
    monkeypatch.setattr(kernels, "run_in_parallel", run_or_fail)
    for _ in range(2):
        assert_same_gradients(gradients(module, recomputed(run), x), expected)
    (message,) = warnings()
    assert "Numba has changed" in message


def test_kernels_that_cant_be_imported_are_named_once(warnings, launched, monkeypatch):
    monkeypatch.setitem(sys.modules, "dab_mm.ops.cpu.operators", None)
    forget_backends()
    gradients(*detector())
    assert len(warnings()) == 1 and not launched


def test_the_users_error_does_not_turn_a_kernel_off(warnings, launched):
    model, _, x = DENSE["MLP"]()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(x[:, :16])
    model(x)
    assert launched and not warnings()


def copy_of_package(folder, *left_out):
    ignore = shutil.ignore_patterns("__pycache__", *left_out)
    shutil.copytree(ROOT / "dab_mm", folder / "dab_mm", ignore=ignore)
    (folder / "configs").symlink_to(ROOT / "configs")


def python(code, folder, **variables):
    environment = {**os.environ, "PYTHONPATH": str(folder), **variables}
    code += f"\nimport dab_mm; assert dab_mm.__file__.startswith({str(folder)!r})"
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


PARITY = """
import os, sys, pytest
def run_parity_tests():
    files = [{root!r} + f"/tests/test_{{name}}.py" for name in ("stock_parity", "transcenter")]
    chosen = "(test_detections and DABDETR) or (sparse_inference and 3-True)"
    assert pytest.main([*files, "-q", "-p", "no:cacheprovider", "-k", chosen]) == 0
    assert "numba" not in sys.modules

os.environ["DAB_MM_BACKEND"] = "pytorch"
run_parity_tests()

del os.environ["DAB_MM_BACKEND"]
os.rename("dab_mm/ops/cpu", "gone")
run_parity_tests()
from dab_mm.ops import backends
assert backends._reported == {{backends.Backend.NUMBA}}
"""


@pytest.mark.current_stack
def test_parity_needs_neither_the_kernels_nor_numba(tmp_path):
    copy_of_package(tmp_path)
    output = python(PARITY.format(root=str(ROOT)), tmp_path)
    assert output.count("2 passed") == 2


@pytest.mark.current_stack
def test_a_read_only_package_and_home(tmp_path):
    """Files stand where the caches' folders would go, which stops the superuser too."""
    copy_of_package(tmp_path)
    home = tmp_path / "home"
    for path in (home, tmp_path / "dab_mm/ops/cpu/__pycache__"):
        path.touch()
    code = (
        "import os; os.environ.pop('NUMBA_CACHE_DIR', None)\n"
        "import torch; from dab_mm.ops.deformable import multi_scale_deformable_attn as attend\n"
        "points, weights = torch.full([1, 1, 1, 1, 1, 2], 0.5), torch.ones(1, 1, 1, 1, 1)\n"
        "assert (attend(torch.ones(1, 4, 1, 16), [(2, 2)], points, weights) == 1).all()"
    )
    output = python(code, tmp_path, HOME=str(home), XDG_CACHE_HOME=str(home))
    assert "run on dab-mm's CPU kernel" in output and "Plain PyTorch" not in output
