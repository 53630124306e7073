"""``dab-mm detect``."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dab_mm.cli import shared


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help=f"an exported .onnx file, or a checkpoint: {shared.CHECKPOINT_HELP}")
    add("inputs", nargs="+", type=Path, metavar="input", help="an image, a video or a folder")
    add("--out", type=Path, required=True, metavar="DIR", help="for detections.json and pictures/")
    add(
        "--score-thr",
        type=shared.score,
        default=0.0,
        help="default: all, and in pictures the checkpoint's threshold, or else 0.3",
    )
    add("--batch-size", type=shared.count, help="default: 8 on a GPU, 1 on a CPU")
    add("--no-pictures", action="store_true", help="write only detections.json")
    add(
        "--explain",
        type=shared.count,
        nargs="?",
        const=1,
        metavar="N",
        help="draw the anchors and attention of each image's best, or Nth best, detection",
    )
    shared.add_model_arguments(parser)
    parser.set_defaults(run=run)


def run(options: Namespace) -> None:
    from dab_mm.commands.detect import detect

    settings = shared.model_settings(options) | dict(batch_size=options.batch_size)
    explain = options.explain and options.explain - 1
    outcome = detect(options.inputs, options.out, not options.no_pictures, explain, **settings)
    shared.finish(*outcome)
