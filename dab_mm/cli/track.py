"""``dab-mm track``."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dab_mm.cli import shared
from dab_mm.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="TransCenter's, a detector's, or ready detections in a .txt")
    add("input", help="a video, a folder of frames, a MOTChallenge sequence, or a camera's number")
    add("--out", type=Path, required=True, metavar="DIR", help="for NAME.txt and NAME.mp4")
    add(
        "--score-thr",
        type=shared.score,
        help="track only boxes of at least this score; default: start tracks at the checkpoint's "
        "threshold, or else the tracker's",
    )
    add("--frame-rate", type=float, help="default: the input's, or else 30")
    add("--no-video", action="store_true", help="leave out NAME.mp4")
    add("--explain", action="store_true", help="film TransCenter's heatmap and displacements too")
    shared.add_model_arguments(parser)
    parser.set_defaults(run=run)


def run(options: Namespace) -> None:
    from dab_mm.commands.track import track

    if options.frame_rate is not None and not 0 < options.frame_rate < 10_000:
        raise InputError(f"--frame-rate can't be {options.frame_rate}")
    settings = shared.model_settings(options)
    video, explain = not options.no_video, options.explain
    shared.finish(
        *track(options.input, options.out, video, explain, options.frame_rate, **settings)
    )
