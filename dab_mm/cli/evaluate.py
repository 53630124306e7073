"""``dab-mm eval``."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path

from dab_mm.cli.shared import add_model_arguments, add_val_share, count, model_settings


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("truth", type=Path, help="a data folder, a COCO file, a data.yaml or a gt.txt")
    add(
        "results",
        help="detections as .json, tracks as .txt, or a folder of them; or a checkpoint or an "
        ".onnx file, to run on the truth's images or sequences",
    )
    add("--json", action="store_true", help="print one JSON object rather than a table")
    add(
        "--report",
        type=Path,
        metavar="DIR",
        help="for detections: write a page of thresholds, curves, confusions and the worst images",
    )
    add(
        "--max-detections",
        type=count,
        default=100,
        metavar="N",
        help="counted for a class in an image; default: COCO's 100",
    )
    add_val_share(parser)
    add_model_arguments(parser)
    parser.set_defaults(run=run, checkpoint=None, score_thr=None, precision=None)


def run(options: Namespace) -> None:
    settings = {name: value for name, value in model_settings(options).items() if value is not None}
    with redirect_stdout(sys.stderr):  # libraries print their progress
        from dab_mm.commands.evaluate import evaluate

        scores = evaluate(
            options.truth,
            options.results,
            options.report,
            options.max_detections,
            options.val_share,
            **settings,
        )
    print(json.dumps(scores) if options.json else scores)
    if options.report and not options.json:
        print(f"The report is {scores['report']}")
