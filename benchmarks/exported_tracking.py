"""Track the same footage with a checkpoint and with its export, and compare their tracks and times.

The routes take turns on each frame, so that a change in the machine's load affects all alike.
"""

import argparse
import time
from itertools import islice

import numpy as np

import dab_mm
from dab_mm.data.footage import open_footage
from dab_mm.exported.runtimes import RUNTIMES

WARM_UP_FRAMES = 2


def agreement(clip: list[dab_mm.Tracks], expected: list[dab_mm.Tracks]) -> str:
    pairs = list(zip(clip, expected, strict=True))
    if differing := sum(not np.array_equal(a.ids, b.ids) for a, b in pairs):
        return f"other ids in {differing} frames"
    distance = max(abs(a.boxes - b.boxes).max(initial=0) for a, b in pairs)
    return f"the same ids, and {sum(map(len, clip))} boxes within {distance:.4f} pixels"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage")
    parser.add_argument("checkpoint")
    parser.add_argument("exports", nargs="+")
    parser.add_argument("--frames", type=int, default=50)
    parser.add_argument("--cpu-time", action="store_true", help="instead of the time on the clock")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter

    footage = open_footage(options.footage)
    settings = dict(device="cpu", frame_rate=footage.frame_rate)
    trackers = {"PyTorch": dab_mm.Tracker(options.checkpoint, **settings)}
    for path in options.exports:
        for runtime in RUNTIMES:
            trackers[f"{path} in {runtime}"] = dab_mm.Tracker(path, runtime=runtime, **settings)

    clips: dict[str, list] = {name: [] for name in trackers}
    seconds: dict[str, list] = {name: [] for name in trackers}
    for frame in islice(footage.frames, options.frames):
        for name, tracker in trackers.items():
            start = clock()
            clips[name].append(tracker.update(frame.pixels))
            seconds[name].append(clock() - start)

    print("| Route | ms a frame | Beside PyTorch |\n|---|--:|---|")
    for name, clip in clips.items():
        milliseconds = 1000 * np.median(seconds[name][WARM_UP_FRAMES:])
        print(f"| {name} | {milliseconds:.0f} | {agreement(clip, clips['PyTorch'])} |")


if __name__ == "__main__":
    main()
