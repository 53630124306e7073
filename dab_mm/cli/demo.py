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
    from dab_mm.commands import demo

    folder, tracker_folder = options.out, options.out / "tracking"
    demo.claim(folder, tracker_folder)
    metrics = demo.run_detection_demo(folder, options.iterations)
    metrics |= demo.run_tracking_demo(tracker_folder, options.iterations)
    score = {name.split("/")[1]: f"{100 * value:.1f}" for name, value in metrics.items()}
    print(
        f"\nDetector, on {demo.NUM_IMAGES['val']} unseen images: "
        f"AP {score['bbox_mAP']}, AP50 {score['bbox_mAP_50']}\n"
        f"  Pictures: {folder / demo.PICTURES}\n  Checkpoint: {folder / demo.CHECKPOINT}\n"
        f"Tracker, on {demo.CLIPS['val'][0]} unseen clips: "
        f"HOTA {score['HOTA']}, MOTA {score['MOTA']}, IDF1 {score['IDF1']}\n"
        f"  Clip: {tracker_folder / demo.CLIP}\n  Checkpoint: {tracker_folder / demo.CHECKPOINT}"
    )
