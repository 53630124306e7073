"""``dab-mm demo``."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("work_dirs/demo"), help="default: %(default)s"
    )
    parser.add_argument("--iterations", type=int, help="train for more or fewer steps")
    parser.set_defaults(run=run)


def run(options: Namespace) -> None:
    from dab_mm.apis.demo import NUM_IMAGES, run_demo

    metrics = run_demo(options.out, options.iterations)
    ap, ap50 = 100 * metrics["coco/bbox_mAP"], 100 * metrics["coco/bbox_mAP_50"]
    print(f"\nOn {NUM_IMAGES['val']} unseen images: AP {ap:.1f}, AP50 {ap50:.1f}")
    print(f"Pictures: {options.out / 'pictures'}\nCheckpoint: {options.out / 'model.pth'}")
