"""``dab-mm track``."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from dab_mm.association.settings import TrackerSettings
from dab_mm.cli import shared
from dab_mm.errors import InputError

# --score-thr means more than the field, and only a data set has public detections.
_SETTINGS = [
    field for field in fields(TrackerSettings) if field.name not in ("score_thr", "public")
]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="TransCenter's, a detector's, or ready detections in a .json or .txt")
    add(
        "footage",
        nargs="+",
        help="a video, a folder of frames, a MOTChallenge sequence, a folder of any of these, "
        "an rtsp:// or http(s):// URL, or a camera's number",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="for NAME.txt, .csv and .mp4")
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
    group = parser.add_argument_group(
        "the tracker's settings", "A checkpoint may have defaults of its own."
    )
    for setting in _SETTINGS:
        text = f"{setting.metadata['help']}; default: {setting.default}".replace("%", "%%")
        group.add_argument(f"--{setting.name.replace('_', '-')}", help=text, **_form_of(setting))
    parser.set_defaults(run=run)


def _form_of(setting: Field) -> dict[str, Any]:
    if setting.type is bool:
        return dict(action=BooleanOptionalAction)
    if setting.type is str:
        return dict(choices=setting.metadata["choices"])
    return dict(type=setting.type, metavar="N" if setting.type is int else "X")


def run(options: Namespace) -> None:
    from dab_mm.commands.track import track

    if options.frame_rate is not None and not 0 < options.frame_rate < 10_000:
        raise InputError(f"--frame-rate can't be {options.frame_rate}")
    settings = shared.model_settings(options)
    settings |= {setting.name: getattr(options, setting.name) for setting in _SETTINGS}
    video, explain = not options.no_video, options.explain
    shared.finish(
        *track(options.footage, options.out, video, explain, options.frame_rate, **settings)
    )
