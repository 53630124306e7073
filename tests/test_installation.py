"""Importing the package on each stack, and the wheel."""

import shutil
import subprocess
import sys
import zipfile

import mmcv.ops
import pytest
import torch
import torchvision
from helpers import COMPILED_MMCV, ROOT, padded_batch
from mmdet.registry import MODELS
from mmengine.hub import get_config
from torch.testing import assert_close

from dab_mm.background import prefetch


def python(code, *flags, cwd=ROOT):
    return subprocess.run(
        [sys.executable, *flags, "-c", code], capture_output=True, text=True, cwd=cwd
    )


def test_import_is_light_and_is_enough():
    result = python(
        "import sys, dab_mm\n"
        "assert 'torch' not in sys.modules\n"
        "from mmdet.apis import init_detector\n"
        "from mmdet.registry import MODELS\n"
        "print(MODELS.get('dab_mm.DABDETR').__module__, MODELS.get('DABDETR').__module__)"
    )
    expected = ["dab_mm.detection.dab_detr", "mmdet.models.detectors.dab_detr"]
    assert result.stdout.split() == expected, result.stderr


@pytest.mark.current_stack
def test_detect_leaves_transformers_unimported_but_importable(checkpoints, shapes, tmp_path):
    words = "detect", checkpoints("detr_r50"), shapes / "images/val_0.png", "--out", tmp_path
    result = python(
        "import sys, importlib.util, dab_mm.cli\n"
        f"sys.argv[1:] = {list(map(str, words))}\n"
        "dab_mm.cli.main()\n"
        "print('transformers' in sys.modules, bool(importlib.util.find_spec('transformers')))"
    )
    assert result.stdout.split()[-2:] == ["False", "True"], result.stderr


def test_config_with_a_stock_base_loads_before_any_import():
    result = python(
        "from mmengine import Config\n"
        "print(Config.fromfile('configs/examples/from_stock_config.py').model.num_queries)"
    )
    assert result.stdout.split() == ["300"], result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="asks OpenMP through the dynamic linker")
def test_openmp_may_not_shrink_its_teams_once_a_model_is_built():
    result = python(
        "import ctypes, torch\n"
        "openmp = ctypes.CDLL(torch._C.__file__)\n"
        "openmp.omp_set_dynamic(1)\n"
        "import dab_mm.layers, cv2\n"
        "print(openmp.omp_get_dynamic())\n"
        "dab_mm.layers.ResNet(18, base_channels=8)\n"
        "print(openmp.omp_get_dynamic())"
    )
    assert result.stdout.split() == ["1", "0"], result.stderr


def test_missing_mmcv_gets_one_line():
    result = python("from dab_mm.cli import main; main(['demo'])", "-S")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "mmcv" in line and "[lite]" in line


def test_nms():
    boxes = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 9, 9]])
    scores = torch.tensor([0.5, 0.9, 0.7])
    assert mmcv.ops.nms(boxes, scores, 0.6)[1].tolist() == [1, 2, 0]
    assert mmcv.ops.nms(boxes, scores, 0.6, offset=1)[1].tolist() == [1, 2]


def test_roi_align_and_its_gradient():
    features = torch.randn(2, 3, 9, 9, requires_grad=True)
    rois, direction = torch.tensor([[1.0, 1, 2, 13, 11]]), torch.randn(1, 3, 2, 4)
    found = mmcv.ops.roi_align(features, rois, (2, 4), 0.5, 0, "avg", True)
    expected = torchvision.ops.roi_align(features, rois, (2, 4), 0.5, 0, True)
    assert_close(found, expected)
    assert_close(
        *(torch.autograd.grad(output, features, direction) for output in (found, expected))
    )


def test_a_stock_two_stage_detector_runs():
    cfg = get_config("mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py")
    cfg.model.backbone.base_channels, cfg.model.neck.in_channels = 8, [32, 64, 128, 256]
    cfg.model.test_cfg.rcnn.score_thr, cfg.model.test_cfg.rpn.max_per_img = 0.0, 20
    with torch.no_grad():
        samples = MODELS.build(cfg.model).eval()(**padded_batch(), mode="predict")
    assert len(samples[0].pred_instances) == 100


@pytest.mark.skipif(COMPILED_MMCV, reason="compiled mmcv has every operator")
def test_other_operators_say_how_to_get_them():
    with pytest.raises(NotImplementedError, match=r"softnms needs compiled mmcv.*mim install"):
        mmcv.ops.soft_nms(torch.ones(1, 4), torch.ones(1))


def test_wheel_carries_the_configs(tmp_path):
    pytest.importorskip("build")
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "work_dirs", "*.egg-info")
    )
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(tmp_path / "site")
    result = python(
        "from dab_mm.config_files import read_config\n"
        "print(read_config('examples/swapped_parts').filename, read_config('detr_r50').filename)",
        cwd=tmp_path / "site",
    )
    assert result.stdout.count(str(tmp_path / "site/dab_mm/configs")) == 2, result.stderr
    assert (tmp_path / "site/dab_mm/visualization/report.html").exists()


def test_convolutions_stay_right_after_more_shapes_than_are_cached():
    result = python(
        "import os; os.environ['ONEDNN_PRIMITIVE_CACHE_CAPACITY'] = '1300'\n"
        "import random, torch, dab_mm\n"
        "from dab_mm.ops.cpu.convolution_methods import Geometry, OneDNN\n"
        "random.seed(0)\n"
        "for n in random.choices(range(2, 1200), k=6000):\n"
        "    x = torch.ones(1, 16, 2, n).contiguous(memory_format=torch.channels_last)\n"
        "    weight, bias = torch.ones(16, 16, 1, 1), torch.full([16], -20.0)\n"
        "    method = OneDNN(x, weight, Geometry((0, 0), (1, 1), (1, 1), 1))\n"
        "    y = method.output(bias, n % 2, None, False)\n"
        "    assert (y == (0 if n % 2 else -4)).all()\n"
        "    for k in range(1, 1000 * (random.random() < 0.001)):  # other kernels push some out\n"
        "        torch.relu(torch.ones(k).to_mkldnn())"
    )
    assert result.returncode == 0, result.stderr


def test_a_helper_thread_has_no_team_and_the_model_keeps_its_own():
    before = torch.get_num_threads()
    assert list(prefetch(torch.get_num_threads() for _ in range(2))) == [1, 1]
    assert torch.get_num_threads() == before
