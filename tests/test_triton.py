"""The Triton kernel without a GPU: interpreted, and compiled."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT

triton = pytest.importorskip("triton")


@pytest.mark.parametrize(
    "names", ["exactly or finite or half", pytest.param("equals", marks=pytest.mark.slow)]
)
def test_the_operators_tests_pass_in_the_interpreter(names):
    chosen = f"({names}) and not dtype1"
    command = [sys.executable, "-m", "pytest", "-sk", chosen, "tests/test_deformable_ops.py"]
    env = {**os.environ, "TRITON_INTERPRET": "1", "DAB_MM_BACKEND": "triton"}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "run on dab-mm's Triton kernel" in result.stdout and "CPU kernel" not in result.stdout


@pytest.mark.parametrize("name", ["_forward", "_backward"])
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    "value_type, channels, samples", [("fp32", 32, (8, 4, 4)), ("bf16", 256, (1, 1, 1))]
)
def test_it_compiles(name, architecture, value_type, channels, samples, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from dab_mm.ops.cuda import gather_kernel as gather_triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    value, weights = torch.empty(1, 1, samples[0], channels), torch.empty(1, 1, *samples)
    constants = gather_triton.constants(value, weights, normalised=channels == 32)
    kernel = getattr(gather_triton, name)
    types = dict.fromkeys(kernel.arg_names, "*fp32") | dict.fromkeys(constants, "constexpr")
    types |= dict(value=f"*{value_type}", levels="*i64", rows="i32", queries="i32", cells="i32")
    source = triton.compiler.ASTSource(kernel, types, constants)
    code = triton.compile(
        source, GPUTarget("cuda", architecture, 32), dict(enable_fp_fusion=True)
    ).asm
    assert code["cubin"] and f"sm_{architecture}" in code["ptx"]
    assert ("atom." in code["ptx"] or "red." in code["ptx"].replace("shared.", "")) == (
        name == "_backward"
    )
