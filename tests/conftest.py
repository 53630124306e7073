import gc
from functools import cache

import pytest
import torch
from hypothesis import settings
from shortcuts import skip_chores

from dab_mm.compat.telemetry import switch_off_telemetry  # dab_mm makes mmdet importable

switch_off_telemetry()  # for the tests and the docs that import a runtime themselves

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded_mmdet_scope():
    from mmengine.registry import init_default_scope

    init_default_scope("mmdet")
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def without_chores():
    with pytest.MonkeyPatch.context() as patch:
        skip_chores(patch)
        yield


@pytest.fixture(scope="session", autouse=True)
def autograd_without_threads():
    """The first backward pass starts a thread for each GPU, and no forked child can train then.

    It must come before any export or compilation, after which PyTorch counts a fake GPU.
    """
    torch.ones((), requires_grad=True).backward()


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Keeps all that earlier tests have imported out of the garbage collector's searches."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton lists its objects as leaked


@pytest.fixture(autouse=True)
def bfloat16_on_any_cpu(monkeypatch):
    monkeypatch.setattr("dab_mm.layers.network.cpu_suits_bfloat16", lambda: True)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A COCO-style folder of a few drawn images."""
    from dab_mm.data.shapes import write_shapes

    folder = tmp_path_factory.mktemp("shapes")
    write_shapes(folder, "train", 8, seed=0)
    write_shapes(folder, "val", 4, seed=1)
    return folder


@pytest.fixture(scope="session")
def moving_shapes(tmp_path_factory):
    """A MOTChallenge folder of a few short drawn clips."""
    from dab_mm.data.shapes import write_moving_shapes

    folder = tmp_path_factory.mktemp("moving_shapes")
    for seed, name in enumerate(["train/a", "train/b", "val/c", "val/d"]):
        write_moving_shapes(folder / name, 4, seed)
    return folder


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """From a config's name to a checkpoint of its narrowed model, with random weights."""
    from helpers import build, grow_boxes, randomised, small_config
    from mmengine.registry import init_default_scope

    from dab_mm.checkpoints import native

    @cache
    def checkpoint(name):
        init_default_scope("mmdet")
        torch.manual_seed(0)
        cfg, path = small_config(name), tmp_path_factory.mktemp(name) / "model.pth"
        weights = randomised(build(cfg)).state_dict()
        grow_boxes(weights)
        native.write(path, weights, cfg.to_dict(), ("circle", "square", "triangle"))
        return path

    return checkpoint


@pytest.fixture(scope="session")
def exports(checkpoints):
    """From a config's name to the export of its checkpoint in `checkpoints`. Don't change the file.

    Each export is slow, so the quick tests share that of ``dab_detr_finetune``.
    """
    pytest.importorskip("onnxscript")
    from dab_mm.commands.export import export

    @cache
    def exported(name):
        path = checkpoints(name).parent / "exported/model.onnx"
        export(str(checkpoints(name)), path)
        return path

    return exported
