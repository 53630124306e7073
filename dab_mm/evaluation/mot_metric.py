"""MOTChallenge metrics and result files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmdet import evaluation
from mmdet.structures import DetDataSample
from mmengine.dist import all_gather_object, broadcast_object_list, is_main_process
from mmengine.logging import print_log

from dab_mm.compat import import_trackeval
from dab_mm.data.clip import ClipInfo, common_name
from dab_mm.data.mot_file import by_frame, corners, result_rows, write_results
from dab_mm.errors import InputError
from dab_mm.evaluation.mot_scores import TrackedClip, score_clips
from dab_mm.evaluation.report import as_report, as_table
from dab_mm.registry import METRICS


@METRICS.register_module()
class MOTChallengeMetric(evaluation.MOTChallengeMetric):
    """MMDetection's, for our data sets, which say what each clip's classes and distractors are.

    It scores any classes and fractional boxes, and leaves out clips without ground truth. In
    `outfile_prefix` it writes ``NAME.txt`` for each clip, and touches nothing else.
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
                self.results.append((clip, frame.truth, self._rows(frame, clip)))

    def _rows(self, frame: DetDataSample, clip: ClipInfo) -> np.ndarray:
        """The frame's tracks, but for those of classes that the data doesn't label."""
        numbers = {name: number for number, name in clip.class_names.items()}
        categories = [numbers.get(common_name(name), -1) for name in self.dataset_meta["classes"]]
        tracks = frame.pred_track_instances.numpy()
        rows = result_rows(
            frame.frame_number,
            tracks.instances_id,
            tracks.bboxes,
            tracks.scores,
            np.array(categories)[tracks.labels],
        )
        return rows[rows["category"] >= 0]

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
        scored = []
        for _, frames in sorted(frames_by_clip.items()):
            (info, *_), truth, tracks = zip(*frames, strict=True)
            rows = self._postprocessed(np.concatenate(tracks))
            if self.outfile_prefix:
                Path(self.outfile_prefix).mkdir(parents=True, exist_ok=True)
                for name in (info.name, *info.copies):
                    write_results(Path(self.outfile_prefix, f"{name}.txt"), rows)
            if truth[0] is not None:
                scored.append(TrackedClip(info, by_frame(np.concatenate(truth)), rows))
        if self.outfile_prefix:
            print_log(f"The result files are in {self.outfile_prefix}", "current")
        if self.format_only or not scored:
            return {}
        scores = score_clips(scored, self.metrics, self.track_iou_thr)
        report = as_report(scores.overall, sequences=scores.by_clip, classes=scores.by_class)
        print_log(f"\n{as_table(report)}", "current")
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
