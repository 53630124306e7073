"""The Numba kernels on any target and any number of threads, and with any state of their cache."""

import importlib.util
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dab_mm.compat import openmp
from dab_mm.ops import backends
from dab_mm.ops.cpu import (
    attention_kernel,
    blocks,
    gather_kernel,
    jit,
    jit_cache,
    kernels,
    products,
    threads,
    winograd,
)

pytestmark = pytest.mark.skipif("avx2" not in jit.CPU_FEATURES, reason="needs an x86 CPU")


def assert_close(found, exact):
    for tensor, reference in zip(found, exact, strict=True):
        assert tensor.shape == reference.shape
        assert (tensor - reference).norm() <= 1e-5 * reference.norm()


def output_and_gradients(function, inputs, grad):
    inputs = [x.to(grad.dtype).detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    return output, *torch.autograd.grad(output, inputs, grad)


def check_products():
    a, b, bias, addend = map(torch.randn, [(23, 600), (160, 600), (160,), (23, 160)])
    exact = (a.double() @ b.double().T + bias + addend).relu()
    assert_close([products.product(a, b.T, bias, addend, relu=True)], [exact])
    assert torch.equal(products.transposed(b), b.T)
    if products.supports_bfloat16(a, b, bias):
        exact = F.linear(a.bfloat16().double(), b.bfloat16().double(), bias.double())
        assert_close([products.bfloat16_product(a, b, bias, relu=False)], [exact])


def check_winograd():
    x, grad = torch.randn(2, 2, 64, 9, 14)
    weight, bias = torch.randn(64, 64, 3, 3), torch.randn(64)
    found = (
        winograd.convolve(x, weight, bias, relu=False),
        winograd.convolve(grad, weight.transpose(0, 1), torch.zeros(64), relu=False, flip=True),
        winograd.weight_gradient(grad, x),
    )
    convolve = partial(F.conv2d, bias=bias.double(), padding=1)
    assert_close(found, output_and_gradients(convolve, (x, weight), grad.double()))


def check_attention():
    """The second image, and one query of the first, have every key masked."""
    inputs = [torch.randn(2, 3, tokens, 32) for tokens in (53, 70, 70)]
    key_padding, attn_mask = torch.rand(2, 70) < 0.3, torch.rand(53, 70) < 0.3
    key_padding[1], attn_mask[5] = True, ~key_padding[0]
    masked = key_padding[:, None, None] | attn_mask

    def plain(query, key, value):
        scores = (query @ key.mT / 32**0.5).masked_fill(masked, -1e30)
        return (scores.softmax(-1) * ~masked) @ value

    def fast(query, key, value):
        return attention_kernel.attend(query, key, value, key_padding, 0.0, attn_mask)

    grad = torch.randn(2, 3, 53, 32)
    found = output_and_gradients(fast, inputs, grad)
    assert_close(found, output_and_gradients(plain, inputs, grad.double()))
    assert not found[0][1].any() and not found[0][0, :, 5].any()


def check_gather():
    """One image, group and level, so that the backward pass has to split the channels."""
    value, levels = torch.randn(1, 35, 1, 48), torch.tensor([[5, 7, 0]])
    points, weights = 1.4 * torch.rand(1, 11, 1, 1, 4, 2) - 0.2, torch.randn(1, 11, 1, 1, 4)

    def plain(value, points, weights):
        image = value.view(1, 5, 7, 48).permute(0, 3, 1, 2)
        samples = F.grid_sample(image, 2 * points.view(1, 11, 4, 2) - 1, align_corners=False)
        return (samples * weights.view(11, 4)).sum(-1).mT[:, :, None]

    grad, grad_value = torch.randn(1, 11, 1, 48), torch.zeros_like(value)
    arguments = value, levels, points, weights, True
    grads = gather_kernel.gather_backward(*arguments, grad, grad_value)
    exact = output_and_gradients(plain, (value, points, weights), grad.double())
    assert_close([gather_kernel.gather(*arguments), grad_value, *grads], exact)


CHECKS = [check_products, check_winograd, check_attention, check_gather]
each_threading = pytest.mark.parametrize("with_openmp", [True, False], ids=["OpenMP", "no OpenMP"])


@pytest.fixture
def use_threads(monkeypatch):
    def use(count, with_openmp=True):
        monkeypatch.setattr(torch, "get_num_threads", lambda: count)
        if not with_openmp:
            monkeypatch.setattr(openmp, "START_TEAM", None)
        elif not openmp.START_TEAM:
            pytest.skip("this PyTorch has no OpenMP")

    return use


@each_threading
@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("check", CHECKS)
def test_kernel_on_any_number_of_threads(monkeypatch, use_threads, check, count, with_openmp):
    def recorded(name):
        original = getattr(threads, name)
        return lambda *arguments: (used.add(name), original(*arguments))[1]

    used = set()
    for name in ("_run_on_openmp", "ThreadPoolExecutor"):
        monkeypatch.setattr(threads, name, recorded(name))
    use_threads(count, with_openmp)
    check()
    expected = "_run_on_openmp" if with_openmp else "ThreadPoolExecutor"
    assert used == ({expected} if count > 1 else set())


@each_threading
def test_a_product_is_left_to_pytorch_without_openmp(monkeypatch, use_threads, with_openmp):
    launches = []
    monkeypatch.setattr(products, "launch", lambda *arguments, layout: launches.append(arguments))
    use_threads(2, with_openmp)
    products.product(torch.ones(8, 8), torch.ones(8, 64))
    assert len(launches) == with_openmp


@numba.njit(nogil=True)
def last_thread_runs_out_of_memory(arrays, thread, num_threads):
    arrays[0][0] = len(np.empty(2**50 if thread == num_threads - 1 else 1))


@each_threading
@pytest.mark.parametrize("count", [1, 5])
def test_running_out_of_memory_on_any_thread_is_raised(use_threads, count, with_openmp):
    use_threads(count, with_openmp)
    with pytest.raises(MemoryError):
        kernels.launch(last_thread_runs_out_of_memory, (torch.zeros(1),))


def test_the_gathers_gradients_need_no_memory_for_idle_threads(monkeypatch, use_threads):
    def bytes_allocated(count):
        sizes = []

        def empty(like, *shape):
            sizes.append(4 * np.prod(shape))
            return like.new_empty(shape)

        monkeypatch.setattr(gather_kernel, "empty", empty)
        use_threads(count, with_openmp=False)
        check_gather()
        return sum(sizes)

    assert bytes_allocated(64) == bytes_allocated(3)  # Its 48 channels make three vectors.


AVX2 = dict(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="+avx2,+fma")


def check_in_new_process(environment, lanes, setup=""):
    script = f"""
import torch
{setup}
import test_kernels
torch.manual_seed(0)
torch.set_num_threads(2)
assert test_kernels.blocks.LANES == {lanes}
for check in test_kernels.CHECKS:
    check()
"""
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}){script}"
    subprocess.run([sys.executable, "-c", script], env=os.environ | environment, check=True)


@pytest.mark.current_stack
def test_the_other_vector_width(tmp_path):
    """The other tests run with this CPU's width, and have left its code in the cache."""
    if blocks.LANES == 64:
        check_in_new_process(AVX2, lanes=16)
    else:  # LLVM splits the wide vectors into the registers that there are.
        setup = "from dab_mm.ops.cpu import jit; jit.CPU_FEATURES.add('avx512f')"
        check_in_new_process(AVX2 | dict(NUMBA_CACHE_DIR=str(tmp_path)), lanes=64, setup=setup)


@pytest.mark.slow
@pytest.mark.parametrize("name, value", [("NUMBA_CPU_NAME", "generic"), ("NUMBA_ENABLE_AVX", "0")])
def test_a_target_without_avx(name, value):
    check_in_new_process({name: value}, lanes=16)


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("", set()),
        ("+avx2,+avx512f,+avx512bf16,-amx-bf16", {"avx2", "avx512f", "avx512bf16"}),
        ("+avx2,+avx512bf16,-avx512f", {"avx2"}),
        ("+avx512f,+avx512bf16,-avx2", set()),
    ],
)
def test_a_feature_is_not_used_without_those_that_it_needs(flags, expected):
    assert jit.usable_features(flags, "+avx2,+avx512f,+avx512bf16,-amx-bf16") == expected


def test_a_target_that_this_cpu_cant_run_is_refused():
    with pytest.raises(ImportError, match="avx512f, which this CPU lacks"):
        jit.usable_features("+avx2,+avx512f", "+avx2,-avx512f")


def execute(path):
    """Run a module anew, as another process would."""
    spec = importlib.util.spec_from_file_location("fresh", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_without_numbas_compiler_the_import_fails(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(ImportError, match="NUMBA_DISABLE_JIT"):
        execute(jit.__file__)


@pytest.mark.parametrize(
    "name, broken, message",
    [
        ("numba.core.codegen.JITCodeLibrary.get_pointer_to_function", lambda *_: 0, "as expected"),
        ("dab_mm.ops.cpu.threads._run_on_openmp", lambda *_: 2, "wrong result"),
    ],
    ids=["no address", "no work done"],
)
def test_a_changed_numba_raises_an_error(monkeypatch, use_threads, name, broken, message):
    monkeypatch.setattr(name, broken)
    monkeypatch.setattr(backends, "_failed_kernels", set())
    monkeypatch.setattr(backends, "_reported", set())
    threads._compile.cache_clear()
    kernels._check_numba.cache_clear()
    use_threads(2)
    with pytest.raises(backends.KernelError) as raised:
        check_products()
    assert message in str(raised.value.__cause__)


@pytest.fixture
def fresh_kernel(tmp_path, monkeypatch):
    """Makes a small kernel anew. Its package, Numba's folder and the home are in `tmp_path`."""
    path = tmp_path / "small.py"
    path.write_text("def triple(x):\n    return 3 * x\n")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module = execute(path)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return lambda: jit.kernel(module.triple)


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(jit_cache, "print_log", lambda message, *_: messages.append(message))
    jit_cache._warn_once.cache_clear()
    return messages


def comes_from_cache(triple, argument=5):
    assert triple(argument) == 3 * argument
    return bool(triple.stats.cache_hits)


def test_a_kernel_is_cached_for_its_types_settings_and_sources(fresh_kernel, monkeypatch):
    assert [comes_from_cache(fresh_kernel()) for _ in range(2)] == [False, True]
    assert not comes_from_cache(fresh_kernel(), 0.5)
    with monkeypatch.context() as patch:
        patch.setattr(numba.config, "BOUNDSCHECK", 1)
        assert not comes_from_cache(fresh_kernel())
    assert comes_from_cache(fresh_kernel())
    monkeypatch.setattr(jit_cache, "_SOURCES_HASH", b"edited")
    assert not comes_from_cache(fresh_kernel())


def test_only_an_edit_to_numba_code_makes_the_cache_stale(tmp_path):
    def matters(name):
        before = jit_cache.hash_sources(tmp_path)
        with (tmp_path / name).open("a") as file:
            file.write("# edited\n")
        return jit_cache.hash_sources(tmp_path) != before

    for path in Path(jit.__file__).parent.glob("*.py"):
        shutil.copy(path, tmp_path)
    assert all(map(matters, ["jit.py", "vectors.py", "blocks.py", "winograd_transforms.py"]))
    assert not matters("memory.py")


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-99], lambda data: data.replace(b"ELF", b"elf")],
    ids=["empty", "cut short", "changed machine code"],
)
def test_a_damaged_cache_file_is_replaced(fresh_kernel, tmp_path, damage):
    fresh_kernel()(1)
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(damage(path.read_bytes()))
    assert [comes_from_cache(fresh_kernel()) for _ in range(2)] == [False, True]


def test_with_nowhere_to_write_kernels_run_and_say_so_once(fresh_kernel, tmp_path, warnings):
    for name in ("cache", "__pycache__", "home"):
        (tmp_path / name).touch()  # Unlike a read-only folder, this stops root too.
    assert [comes_from_cache(fresh_kernel()) for _ in range(2)] == [False, False]
    assert len(warnings) == 1 and "NUMBA_CACHE_DIR" in warnings[0]


def test_a_cache_folder_may_vanish_or_fill_up(fresh_kernel, tmp_path, monkeypatch, warnings):
    def no_space(*_):
        raise OSError("No space left on device")

    triple = fresh_kernel()
    shutil.rmtree(tmp_path / "cache")
    assert triple(1) == 3 and comes_from_cache(fresh_kernel()) and not warnings
    monkeypatch.setattr(Path, "write_bytes", no_space)
    assert triple(0.5) == 1.5 and len(warnings) == 1


def test_the_matrix_product_counts_no_references():
    """Each count is atomic, and the threads would queue for it."""
    compiled = numba.njit(**jit._OPTIONS)(blocks.gemm.py_func)  # a cached one can't be inspected
    matrix = np.ones((6, blocks.LANES), np.float32)
    compiled(matrix, matrix, matrix[0], matrix[:0], False, matrix[:0])
    (signature,) = compiled.signatures
    library = compiled.overloads[signature].library
    code = str(library.get_function(compiled.overloads[signature].fndesc.llvm_func_name))
    assert "fmul" in code and "NRT_incref" not in code
