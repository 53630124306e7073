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
    add("--score-thr", type=shared.score, help="the score that starts and continues a track")
    add("--frame-rate", type=float, help="default: the input's, or else 30")
    add("--no-video", action="store_true", help="write only NAME.txt")
    add("--explain", action="store_true", help="film TransCenter's heatmap and displacements too")
    shared.add_model_arguments(parser)
    parser.set_defaults(run=run)


def run(options: Namespace) -> None:
    from dataclasses import replace

    from dab_mm.apis.track_files import ReadyDetections, track_footage
    from dab_mm.apis.tracker import Tracker
    from dab_mm.data import mot_sequences
    from dab_mm.data.footage import open_footage

    source, ready = Path(options.input), Path(options.checkpoint).suffix.lower() == ".txt"
    if options.frame_rate is not None and not 0 < options.frame_rate < 10_000:
        raise InputError(f"--frame-rate can't be {options.frame_rate}")
    if ready and options.classes:
        raise InputError("--classes is for checkpoints, not for ready detections")
    frameless = ready and mot_sequences.is_sequence(source) and not mot_sequences.has_frames(source)
    footage = None if frameless else open_footage(options.input)
    rate = options.frame_rate or (
        footage.frame_rate if footage else mot_sequences.frame_rate(source)
    )

    tracker: Tracker | ReadyDetections
    if ready:
        tracker = ReadyDetections(Path(options.checkpoint), options.score_thr, rate)
        footage = footage or tracker.blank_footage(source.absolute().name)
    else:
        tracker = Tracker(**shared.model_settings(options), frame_rate=rate)
    assert footage is not None
    if options.explain and not hasattr(getattr(tracker, "model", None), "tracking_fusion"):
        raise InputError(
            "--explain needs a TransCenter checkpoint. For a detector, see dab-mm detect"
        )

    video = not (options.no_video or frameless)
    outputs = [options.out / f"{footage.name}{suffix}" for suffix in (".txt", ".mp4")[: 1 + video]]
    for given in (source, Path(options.checkpoint)):
        if given.resolve() in map(Path.resolve, outputs):
            raise InputError(f"{given}: the results would be written over it. Choose another --out")
    footage = replace(footage, frame_rate=rate)
    faults = track_footage(tracker, footage, options.out, video, options.explain)
    shared.finish(f"Wrote {' and '.join(str(path) for path in outputs if path.exists())}", faults)
