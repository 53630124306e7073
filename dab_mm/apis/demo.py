"""The demo: draw a data set, train on it, score unseen images and draw the detections."""

from pathlib import Path

import mmcv
from mmdet.apis import inference_detector
from mmdet.visualization import DetLocalVisualizer

from dab_mm.apis.data_edits import use_data_folder
from dab_mm.apis.models import load_model
from dab_mm.apis.running import train
from dab_mm.config_files import read_config
from dab_mm.data.shapes import IMAGE_SIDE, write_shapes

NUM_IMAGES = {"train": 4000, "val": 200}
NUM_PICTURES = 8
ZOOM = 5
COLOURS = [(255, 80, 80), (80, 255, 80), (80, 200, 255)]


def run_demo(folder: Path, iterations: int | None = None) -> dict[str, float]:
    """Write ``data/``, ``model.pth`` and ``pictures/`` under `folder`, and return the metrics."""
    for seed, (split, num_images) in enumerate(NUM_IMAGES.items()):
        write_shapes(folder / "data", split, num_images, seed)

    cfg = read_config("dab_detr_demo")
    use_data_folder(cfg, folder / "data")
    cfg.work_dir = str(folder)
    if iterations:
        cfg.train_cfg.max_iters = iterations
    metrics = train(cfg).test()

    checkpoint = folder / cfg.default_hooks.checkpoint.filename_tmpl
    images = [folder / f"data/images/val_{index}.png" for index in range(NUM_PICTURES)]
    _draw_detections(checkpoint, images, folder / "pictures")
    return metrics


def _draw_detections(checkpoint: Path, images: list[Path], folder: Path) -> None:
    model = load_model(checkpoint)
    visualizer = DetLocalVisualizer(line_width=2)
    visualizer.dataset_meta = {**model.dataset_meta, "palette": COLOURS}
    for image in images:
        sample = inference_detector(model, str(image))
        sample.pred_instances.bboxes.mul_(ZOOM).clamp_(max=IMAGE_SIDE * ZOOM - 1)
        pixels = mmcv.imrescale(mmcv.imread(image, channel_order="rgb"), ZOOM)
        out_file = str(folder / image.name)
        visualizer.add_datasample(image.name, pixels, sample, draw_gt=False, out_file=out_file)
