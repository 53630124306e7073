"""Score and time our tracker beside MMDetection's ByteTracker, which needs `lap`."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import dab_mm  # noqa: F401

# isort: split
import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

from dab_mm.data import mot_file, mot_sequences
from dab_mm.evaluation.mot_scores import TrackedClip, score_clips


def detections(sequence: Path) -> Iterator[DetDataSample]:
    rows, rate = mot_file.read_rows(sequence / "det/det.txt"), mot_sequences.frame_rate(sequence)
    for index in range(rows["frame"].max()):
        found = mot_file.in_frame(rows, index + 1)
        pred = InstanceData(
            bboxes=torch.tensor(mot_file.corners(found)).float(),
            scores=torch.tensor(found["score"].tolist()),
            labels=torch.zeros(len(found), dtype=torch.long),
        )
        yield DetDataSample(pred_instances=pred, metainfo=dict(frame_id=index, frame_rate=rate))


def compare_trackers(folder: Path) -> Iterator[str]:
    configs = [dict(type="dab_mm.TransCenterTracker")]
    configs.append(dict(type="ByteTracker", motion=dict(type="KalmanFilter"), num_frames_retain=30))
    yield "| Tracker | HOTA | MOTA | IDF1 | ms a frame |\n|---|--:|--:|--:|--:|"
    for config in configs:
        tracker, clips, times = MODELS.build(config), [], []
        for sequence in mot_sequences.find_sequences(folder):
            rows = []
            for number, sample in enumerate(list(detections(sequence)), 1):
                start = time.perf_counter()
                tracks = tracker.track(sample)
                times.append(1000 * (time.perf_counter() - start))
                tracks = tracks.numpy()
                columns = tracks.instances_id, tracks.bboxes, tracks.scores, mot_file.PERSON
                rows.append(mot_file.result_rows(number, *columns))
            truth = mot_sequences.read_truth(sequence / "gt/gt.txt", sequence.name)
            clips.append(TrackedClip(*truth, np.concatenate(rows)))
        scores = score_clips(clips).overall
        figures = " | ".join(f"{100 * scores[name]:.1f}" for name in ("HOTA", "MOTA", "IDF1"))
        yield f"| {config['type']} | {figures} | {np.mean(times):.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "labels", type=Path, help="MOTChallenge sequences with truth and detections"
    )
    init_default_scope("mmdet")
    print(*compare_trackers(parser.parse_args().labels), sep="\n")
