"""The commands on a simulated accelerator, against the CPU, and what they launch and wait for."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import product
from typing import NamedTuple
from unittest.mock import patch

import device_runs
import numpy as np
import pytest
import torch
from helpers import assert_same_gradients, saved
from simulated_device import IS_SUPPORTED, NAME, as_on_apple, as_on_cuda, counting
from torch.testing import assert_close

from dab_mm import Detector
from dab_mm.config_files import read_config
from dab_mm.layers.frozen import FrozenBackbones
from dab_mm.training.config import Options, final_config

pytestmark = pytest.mark.skipif(
    not IS_SUPPORTED,
    reason="this PyTorch is too old to be given a device that is written in Python",
)

# The launches of a training step and of a tracked frame, before any work on their waits.
LAUNCHES = {
    "dab_detr_r50": (2335, 345),
    "dn_dab_detr_r50": (2725, 345),
    "conditional_detr_r50": (2076, 293),
    "detr_r50": (1544, 254),
    "dab_deformable_detr_r50": (2548, 565),
    "dab_detr_finetune": (3335, 557),
    "dab_dinov2_finetune": (2411, 611),
    "transcenter_demo": (1898, 881),
    "transcenter_r50_mot17": (9644, 1749),
    # These came later, and had so many then.
    "dino_r50": (3358, 630),
    "deformable_detr_r50": (2311, 531),
    "deformable_detr_r50_refine": (2397, 538),
    "deformable_detr_r50_two_stage": (2949, 614),
    "transcenter_v2_mot17": (3226, 623),
}
MODELS = [*LAUNCHES]


def sweep(*choices, quick):
    """Every combination of `choices`. All but the `quick` ones, named as by pytest, are slow."""
    return [
        pytest.param(*case, marks=() if "-".join(case) in quick else pytest.mark.slow)
        for case in product(*choices)
    ]


def call_within(conditions, function, *arguments):
    with conditions():
        return function(*arguments)


@pytest.fixture(scope="module")
def simulate():
    """Calls a function in the device's process. A fork would lack the scorer's threads."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, device_runs.start_simulation) as process:
        yield lambda *call, like=as_on_cuda: process.submit(call_within, like, *call).result()


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    @cache
    def case(name):
        return device_runs.prepare(name, tmp_path_factory.mktemp(name))

    return case


@pytest.fixture(scope="module")
def results_on_cpu(cases, tmp_path_factory):
    @cache
    def results(name):
        # Only a CPU trains on frozen features in bfloat16, which would blunt the comparison.
        with (
            patch.object(FrozenBackbones, "forward", FrozenBackbones._joined_maps),
            patch("mmengine.device.utils.DEVICE", "cpu"),
        ):
            return device_runs.run_commands(cases(name), tmp_path_factory.mktemp(name), "fp32")

    return results


# The simulation itself


def evaluate(expression):
    """Its value on the host, and its counts. `x` and `index` are on the device."""
    host = torch.arange(8.0).view(2, 4)
    x, index = host.to(NAME), torch.tensor([1, 0], device=NAME)
    names = dict(globals(), host=host, x=x, index=index)
    with counting() as counts:
        value = eval(expression, names)
    return value.cpu() if torch.is_tensor(value) else value, counts


def assign(tensor, index, value):
    tensor[index] = value


def under_autocast(dtype, function, *arguments):
    with torch.autocast(NAME, dtype):
        return function(*arguments)


def trained_weights(device):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.ReLU(inplace=True)
    model, images = torch.nn.Sequential(*layers).to(device), torch.randn(2, 1, 5, 5).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(2):
        maps = model(images).clone()
        maps[:, 0, 1:] *= 2
        maps.square().mean().backward()
        optimizer.step()
    assert maps.device.type == device
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def test_the_simulation_computes_real_values(simulate):
    assert_close(simulate(trained_weights, NAME), trained_weights("cpu"))


@pytest.mark.parametrize(
    "expression",
    [
        *("x + host", "host * x", "x @ host.T", "torch.cat([x, host])", "host[index]"),
        *("x.gather(0, torch.zeros(1, 4).long())", "torch.zeros(()).add_(x.sum())"),
        "assign(x, index, host)",
    ],
)
def test_the_simulation_refuses_to_mix_devices(simulate, expression):
    with pytest.raises(RuntimeError, match="two devices"):
        simulate(evaluate, expression)


@pytest.mark.parametrize(
    "expression", ["x.double()", "host.double().to(NAME)", "x.sum(dtype=torch.float64)"]
)
def test_the_simulation_can_refuse_float64(simulate, expression):
    assert simulate(evaluate, expression)[0].dtype == torch.float64
    with pytest.raises(TypeError, match="float64"):
        simulate(evaluate, expression, like=as_on_apple)


@pytest.mark.parametrize(
    ("expression", "launches", "wait"),
    [
        ("x.T[1:].unsqueeze(0)", 0, None),
        ("(x + 1).sum() * torch.tensor(2.0)", 3, None),
        ("x[index]", 1, None),
        ("assign(x, x > 2, 0)", 2, None),
        ("host.to(NAME, non_blocking=True)", 1, None),
        ("x.cpu()", 1, "read"),
        ("x.tolist()", 1, "read"),
        ("bool(x.any())", 2, "read"),
        ("x.nonzero()", 1, "shape"),
        ("x[x > 2]", 2, "shape"),
        ("index.unique()", 1, "shape"),
        ("torch.ops.torchvision.nms(x, x[:, 0], 0.5)", 1, "shape"),
        ("host.to(NAME)", 1, "upload"),
        ("x.new_tensor([1, 2])", 1, "upload"),
        ("torch.tensor(1, device=NAME)", 1, "upload"),
        ("x[:, [0, 2]]", 2, "upload"),
        ("x[torch.tensor([0])]", 1, "upload"),
        ("assign(x, index, 0)", 1, "upload"),
    ],
)
def test_the_simulation_counts(simulate, expression, launches, wait):
    _, counts = simulate(evaluate, expression)
    assert counts.launches == launches
    assert [wait in reason for reason in counts.waits] == ([True] if wait else [])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_simulation_autocasts_as_cuda_does(simulate, dtype):
    def dtype_of(call):
        return simulate(evaluate, f"under_autocast({dtype}, {call})")[0].dtype

    assert dtype_of("torch.matmul, x, x.T") == dtype
    assert dtype_of(f"torch.softmax, x.to({dtype}), 0") == torch.float32
    assert dtype_of(f"torch.relu, x.to({dtype})") == dtype


# The commands


class Tolerance(NamedTuple):
    """How far a result may be from the CPU's in float32."""

    dtype: torch.dtype
    loss: float  # as a share
    gradients: float  # as a share of their norm
    metric: float  # AP or HOTA, out of 1
    score: float
    pixels: float
    strays: float  # the share of objects that may differ, where rounding decides a near tie


TOLERANCES = dict(
    fp32=Tolerance(torch.float32, 1e-4, 1e-3, 1e-3, 1e-3, 0.02, 0),
    fp16=Tolerance(torch.float16, 0.005, 0.15, 0.05, 0.002, 0.1, 0.05),
    bf16=Tolerance(torch.bfloat16, 0.02, 0.3, 0.1, 0.01, 0.5, 0.25),
)


def assert_same_objects(found, expected, tolerance):
    """Both have rows of image, label, score and box, in any order."""
    errors = np.abs(found[:, None, :7] - expected[:, :7])
    is_same = (errors <= [0, 0, tolerance.score, *[tolerance.pixels] * 4]).all(2)
    for has_partner in (is_same.any(0), is_same.any(1)):
        assert has_partner.mean() >= 1 - tolerance.strays


def assert_each_gradient_is_same(found, expected):
    """Except those that are only rounding, as for a bias before a batch norm."""
    least = 1e-4 * max(gradient.norm() for gradient in expected.values())
    real = {index: gradient for index, gradient in expected.items() if gradient.norm() > least}
    assert_same_gradients({index: found[index] for index in real}, real)


def joined(tensors):
    return {"all": torch.cat([tensor.flatten() for tensor in tensors.values()])}


@pytest.mark.parametrize(
    ("name", "precision"),
    sweep(MODELS, TOLERANCES, quick=["dn_dab_detr_r50-fp16", "transcenter_demo-fp32"]),
)
def test_the_commands_give_the_cpus_results(
    simulate, cases, results_on_cpu, name, precision, tmp_path
):
    """Only float16's loss scaling needs CUDA. All else runs within the limits of Apple's GPUs."""
    case, expected, tolerance = cases(name), results_on_cpu(name), TOLERANCES[precision]
    like = as_on_cuda if precision == "fp16" else as_on_apple
    found = simulate(device_runs.run_commands, case, tmp_path, precision, like=like)

    for command, run in found.runs.items():
        assert tolerance.dtype in run.dtypes, command
        assert run.losses == pytest.approx(expected.runs[command].losses, tolerance.loss), command
        assert run.scores == pytest.approx(expected.runs[command].scores, abs=tolerance.metric)
    assert [len(found.runs[command].losses) for command in ("train", "resume")] == [1, 1]
    assert all(max(found.runs[command].scores) > 0 for command in ("train", "resume", "test"))
    assert_same_gradients(joined(found.moments), joined(expected.moments), tolerance.gradients)
    assert_same_objects(found.tracks, expected.tracks, tolerance)
    if not case.is_tracker:
        assert_same_objects(found.detections, expected.detections, tolerance)
    assert np.shape(found.explanations) == np.shape(expected.explanations)
    assert len(found.explanations) == 3
    if precision == "fp32":  # in half precision, another of two like detections may be the best
        assert_each_gradient_is_same(found.moments, expected.moments)
        assert_close(found.tracks, expected.tracks, rtol=0, atol=tolerance.pixels)  # ids too
        assert np.abs(np.subtract(found.explanations, expected.explanations, dtype=int)).mean() < 1


def test_the_demo_runs_without_float64(simulate, tmp_path):
    run = simulate(device_runs.run_demo, tmp_path, like=as_on_apple)
    assert torch.float32 in run.dtypes
    assert len(run.losses) == 4 and np.isfinite(run.losses).all()
    assert len([*tmp_path.glob("pictures/*.png")]) == 8
    assert (tmp_path / "tracking/tracks.mp4").is_file()


@pytest.mark.slow
def test_a_checkpoint_is_fine_tuned_within_a_time(simulate, cases, tmp_path):
    case = cases("dab_detr_r50")
    run = simulate(device_runs.fine_tune_for_a_moment, case, tmp_path, like=as_on_apple)
    assert torch.float32 in run.dtypes
    assert run.losses and np.isfinite(run.losses).all()
    assert run.scores[0] > 0.5  # of the start, whose own boxes are the truth
    assert (tmp_path / "best.pth").is_file()


def find_squares(case, device=None):
    return Detector(case.checkpoint, device=device, classes=["square"])(case.first_frame)


def test_nms_and_a_choice_of_classes_work_on_apples_gpus(simulate, cases):
    """There, mmengine refuses to index an `InstanceData` with a tensor."""
    case = cases("dab_detr_finetune")
    found, expected = simulate(find_squares, case, like=as_on_apple), find_squares(case, "cpu")
    assert set(found.names) == {"square"}
    assert_close(found.boxes, expected.boxes, rtol=0, atol=0.02)


def test_amp_is_bfloat16_on_apples_gpus(shapes):
    """There, mmengine's wrapper for float16 can't be built."""
    with patch("mmengine.device.utils.DEVICE", "mps"):
        cfg = final_config(read_config("dab_detr_r50"), Options(shapes, amp=True))
    assert (cfg.model.precision, cfg.optim_wrapper.type) == ("bf16", "OptimWrapper")


@pytest.mark.parametrize("name", sweep(MODELS, quick=["dino_r50"]))
def test_a_run_in_float16_survives_skipped_steps(simulate, cases, name, tmp_path):
    run = simulate(device_runs.train_through_overflows, cases(name), tmp_path)
    assert np.isfinite(run.losses).tolist() == [True, True, False, True]
    assert np.isfinite(run.scores).all()
    last = saved(tmp_path / "step_4.pth")
    assert {int(state["step"]) for state in last["optimizer"]["state"].values()} == {2}
    assert all(tensor.isfinite().all() for tensor in last["state_dict"].values())


# Waits and launches

QUICK = ["dab_detr_finetune", "transcenter_demo"]


@pytest.mark.parametrize("name", sweep(MODELS, quick=QUICK))
def test_a_training_step_seldom_waits(simulate, cases, name, tmp_path):
    step, with_logs = simulate(device_runs.count_a_training_step, cases(name), tmp_path)
    assert len(step.waits) <= (4 if cases(name).is_tracker else 2), step.waits
    assert len(with_logs.waits) == len(step.waits) + 1, with_logs.waits  # one read of all losses
    assert 0 < step.launches <= LAUNCHES[name][0]


@pytest.mark.parametrize("name", sweep(MODELS, quick=QUICK))
def test_a_tracked_frame_seldom_waits(simulate, cases, name):
    frame = simulate(device_runs.count_a_tracked_frame, cases(name))
    assert 1 <= len(frame.waits) <= (2 if cases(name).is_tracker else 3), frame.waits
    assert frame.launches <= LAUNCHES[name][1]
