"""MOTChallenge metrics and result files."""

from collections.abc import Sequence
from logging import WARNING
from typing import Any

import numpy as np
from mmdet import evaluation
from mmdet.structures import DetDataSample
from mmengine.dist import all_gather_object, broadcast_object_list, is_main_process
from mmengine.logging import print_log

from dab_mm.compat import import_trackeval
from dab_mm.data.clip import Classes, ClipInfo
from dab_mm.data.mot_file import (
    CLASS_NAMES_ENDING,
    by_frame,
    corners,
    result_rows,
    write_class_names,
    write_results,
)
from dab_mm.data.names import match_classes
from dab_mm.errors import InputError
from dab_mm.evaluation.joined_tracks import TrackFile, in_true_classes
from dab_mm.evaluation.joining import RESULTS, TRUTH, Account, count_classes
from dab_mm.evaluation.mot_scores import TrackedClip, score_clips
from dab_mm.evaluation.report import account_report, as_report, as_table, remarks
from dab_mm.outputs import Outputs
from dab_mm.registry import METRICS


@METRICS.register_module()
class MOTChallengeMetric(evaluation.MOTChallengeMetric):
    """MMDetection's, for our data sets, which say what each clip's classes and distractors are.

    It scores any classes and fractional boxes, and leaves out clips without ground truth. In
    `outfile_prefix` it writes ``NAME.txt`` and the class names for each clip, and replaces only
    what it wrote for that clip before.
    """

    def __init__(
        self, outfile_prefix: str | None = None, format_only: bool = False, **settings: Any
    ) -> None:
        import_trackeval()
        super().__init__(**settings)  # it would wipe the folder
        self.outfile_prefix, self.format_only = outfile_prefix, format_only

    def __del__(self) -> None:
        if hasattr(self, "tmp_dir"):  # not after an error in `__init__`
            super().__del__()

    def process(self, data_batch: dict, data_samples: Sequence[dict]) -> None:
        for video in data_samples:
            for frame in video["video_data_samples"]:
                if (clip := frame.get("clip")) is None:
                    raise InputError("dab_mm.MOTChallengeMetric needs one of dab_mm's data sets")
                self.results.append((clip, frame.truth, _rows(frame)))

    def evaluate(self, size: int = 1) -> dict[str, float]:
        frames = [frame for part in all_gather_object(self.results) for frame in part]
        self.results.clear()
        metrics = [self.compute_metrics(frames) if is_main_process() else {}]
        broadcast_object_list(metrics)
        return {f"{self.prefix}/{name}": value for name, value in metrics[0].items()}

    def compute_metrics(self, results: list[tuple]) -> dict[str, float]:
        frames_by_clip: dict[str, list[tuple]] = {}
        for frame in results:
            frames_by_clip.setdefault(frame[0].name, []).append(frame)
        scored, account = [], Account()
        names = dict(enumerate(self.dataset_meta["classes"]))
        for _, frames in sorted(frames_by_clip.items()):
            (info, *_), truth, tracks = zip(*frames, strict=True)
            found = TrackFile(self._postprocessed(np.concatenate(tracks)), names, Classes.NAMED)
            classes = match_classes(names, info.class_names)
            rows = in_true_classes(found, classes, account)
            account.totals[RESULTS] += len(found.rows)
            if self.outfile_prefix:
                tracked = {number: names[label] for label, number in classes.items()}
                _save(self.outfile_prefix, info, rows, tracked)
            if truth[0] is None:
                account.leave_out(RESULTS, len(rows), "in clips without ground truth: not scored")
                continue
            scored.append(TrackedClip(info, by_frame(np.concatenate(truth)), rows))
            _count_truth(account, scored[-1])
        if self.outfile_prefix:
            print_log(f"The result files are in {self.outfile_prefix}", "current")
        if self.format_only or not scored:
            for remark in remarks(account_report(account) | dict(partial=False)):
                print_log(remark, "current")
            return {}
        scores = score_clips(scored, self.metrics, self.track_iou_thr)
        report = as_report(scores.overall, sequences=scores.by_clip, classes=scores.by_class)
        print_log(f"\n{as_table(report | account_report(account))}", "current")
        return scores.overall

    def _postprocessed(self, rows: np.ndarray) -> np.ndarray:
        """After MMDetection's methods, such as `InterpolateTracklets`, which take corners."""
        # That one drops tracks of fewer than three boxes, and fails if none is left.
        lengths = np.unique(rows["id"], return_counts=True)[1]
        if not (self.postprocess_tracklet_methods and (lengths > 2).any()):
            return by_frame(rows)
        categories = dict(zip(rows["id"], rows["category"], strict=True))
        table = np.column_stack([rows["frame"], rows["id"], corners(rows), rows["score"]])
        for method in self.postprocess_tracklet_methods:
            table = method.forward(table)
        frames, ids = table[:, :2].T.astype(int)
        return by_frame(
            result_rows(frames, ids, table[:, 2:6], table[:, 6], [categories[id] for id in ids])
        )


def _rows(frame: DetDataSample) -> np.ndarray:
    """The frame's tracks, with the model's labels as categories."""
    tracks = frame.pred_track_instances.numpy()
    columns = tracks.instances_id, tracks.bboxes, tracks.scores, tracks.labels
    return result_rows(frame.frame_number, *columns)


def _count_truth(account: Account, clip: TrackedClip) -> None:
    categories = clip.truth["category"][clip.truth["score"] != 0].tolist()
    account.totals[TRUTH] += len(categories)
    count_classes(account, TRUTH, categories, clip.info.class_names, {}, "not scored")


def _save(folder: str, info: ClipInfo, rows: np.ndarray, class_names: dict[int, str]) -> None:
    outputs = Outputs(folder, info.source)
    for name in (info.name, *info.copies):
        stem = outputs.free_stem(name, ".txt", CLASS_NAMES_ENDING)
        if stem != name:
            print_log(f"{name}.txt is taken, so its results are in {stem}.txt", "current", WARNING)
        with outputs.writing(stem + CLASS_NAMES_ENDING) as draft:
            write_class_names(draft, class_names)
        with outputs.writing(f"{stem}.txt") as draft:
            write_results(draft, rows)
