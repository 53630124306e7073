"""DAB-DETR R50 through each way of calling it, beside MMDetection's own tools and functions.

A tool or a command is timed from the start of its process to the end.
"""

import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import cycle, repeat
from pathlib import Path

from harness import OURS, Outputs, Row, Steps

# isort: split
import torch
from detectors import COMPARED, DAB, STOCK_CONFIGS, checkpoint, exported
from mmdet.apis import inference_detector, init_detector
from mmengine.hub import get_config
from PIL import Image

import dab_mm
from dab_mm.data.shapes import write_shapes

IMAGES, SIDES = 24, (640, 480)
MMDET = Path(find_spec("mmdet").origin).parent
# MMDetection's tools need the stand-in for compiled mmcv too.
STOCK_TOOL = (
    "import sys, runpy, dab_mm; del sys.argv[0]; runpy.run_path(sys.argv[0], None, '__main__')"
)
STOCK_DETECT = (
    "import sys, dab_mm; from mmdet.apis import DetInferencer; _, config, weights, images, out = "
    "sys.argv; DetInferencer(config, weights)(images, out_dir=out, no_save_pred=False)"
)


def rows(folder: Path) -> Iterator[Row]:
    for name, work, steps, warm_up in (
        (f"Training tool, an epoch of {IMAGES} images", _train, 1, 0),
        (f"Test tool, {IMAGES} images", _test, 1, 0),
        (f"Command line, {IMAGES} images with pictures", partial(_detect, "images"), 1, 0),
        ("Start-up: the command line on one image", partial(_detect, "images/val_0.png"), 3, 0),
        ("Start-up: the same with an exported model", _detect_exported, 3, 0),
        ("Python API, an image file", _call, 9, 2),
    ):
        scopes = {OURS: "dab_mm", "stock": "mmdet"}
        contenders = {who: partial(work, folder, scope) for who, scope in scopes.items()}
        yield Row(name, contenders, steps, warm_up, tolerance=1e-3)


def _files(folder: Path, scope: str) -> tuple[Path, Path]:
    """The stock config on drawn images, with the model of `scope`, and its weights."""
    weights = checkpoint(DAB, folder) / "model.pth"
    if not (annotations := folder / "annotations/val.json").exists():
        write_shapes(folder, "val", IMAGES, seed=0)
        coco = json.loads(annotations.read_text())
        for image in coco["images"]:  # on a canvas of a photograph's size
            path = folder / "images" / image["file_name"]
            Image.open(path).crop((0, 0, *SIDES)).save(path)
            image["width"], image["height"] = SIDES
        classes = torch.load(weights, weights_only=True, mmap=True)["meta"]["dataset_meta"][
            "classes"
        ]
        first = coco["categories"][0]["id"]
        coco["categories"] = [dict(id=id, name=name) for id, name in enumerate(classes, first)]
        annotations.write_text(json.dumps({"info": {}, **coco}))

    cfg = get_config(STOCK_CONFIGS[DAB])
    cfg.model.type, cfg.model.backbone.init_cfg = f"{scope}.DABDETR", None
    classes = [category["name"] for category in json.loads(annotations.read_text())["categories"]]
    data = dict(data_root=None, ann_file=str(annotations), metainfo=dict(classes=classes))
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        loader.dataset.update(data, data_prefix=dict(img=f"{folder}/images"))
    cfg.train_dataloader.dataset.pipeline = [  # the same sizes for both, whatever their seeds
        *cfg.train_pipeline[:3],
        dict(type="Resize", scale=(800, 608), keep_ratio=True),
        cfg.train_pipeline[-1],
    ]
    cfg.test_evaluator.update(ann_file=str(annotations), outfile_prefix=f"{folder}/{scope}/found")
    cfg.val_dataloader = cfg.val_cfg = cfg.val_evaluator = None
    cfg.train_cfg.max_epochs, cfg.load_from, cfg.work_dir = 1, str(weights), f"{folder}/{scope}"
    cfg.dump(folder / f"{scope}.py")
    return folder / f"{scope}.py", weights


def _process(arguments: list, read: Callable[[], Outputs] = lambda: None) -> Steps:
    def run() -> Outputs:
        command = [sys.executable, *map(str, arguments)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(done.stderr)
        return read()

    return repeat(run)


def _tool(name: str, scope: str) -> list:
    stock = ["-c", STOCK_TOOL, MMDET / f".mim/tools/{name}.py"]
    return ["-m", "dab_mm", name] if scope == "dab_mm" else stock


def _scores(pattern: str, folder: Path) -> Outputs:
    """The best of all the scores in some JSON files."""
    text = "".join(path.read_text() for path in folder.glob(pattern))
    numbers = ",".join(re.findall(r'"scores?": \[?([\d.e, -]*\d)', text))
    return [torch.tensor(json.loads(f"[{numbers}]")).topk(COMPARED).values]


def _train(folder: Path, scope: str) -> Steps:
    return _process([*_tool("train", scope), _files(folder, scope)[0]])


def _test(folder: Path, scope: str) -> Steps:
    read = partial(_scores, "found.bbox.json", folder / scope)
    return _process([*_tool("test", scope), *_files(folder, scope)], read)


def _detect(images: str, folder: Path, scope: str, model: Path | None = None) -> Steps:
    (config, weights), inputs = _files(folder, scope), folder / images
    out = folder / scope / inputs.stem
    if scope == "dab_mm":
        model_arguments = [model] if model else ["--config", config, weights]
        command = ["-m", "dab_mm", "detect", *model_arguments, inputs, "--out", out]
    else:
        command = ["-c", STOCK_DETECT, config, weights, inputs, out]
    return _process(command, partial(_scores, "**/*.json", out))


def _detect_exported(folder: Path, scope: str) -> Steps:
    return _detect("images/val_0.png", folder, scope, exported(DAB, folder))


def _call(folder: Path, scope: str) -> Steps:
    config, weights = map(str, _files(folder, scope))
    if scope == "dab_mm":
        detect = dab_mm.Detector(weights, config, "cpu")
    else:
        model = init_detector(config, weights, device="cpu")

        def detect(image: str) -> object:
            return inference_detector(model, image).pred_instances

    def step(image: Path) -> Outputs:
        return [torch.as_tensor(detect(str(image)).scores)]

    return (partial(step, image) for image in cycle(sorted(folder.glob("images/*"))))
