"""HOTA, MOTA and IDF1 from TrackEval, on rows in memory: no file is read or written."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dab_mm.compat import import_trackeval
from dab_mm.data.clip import ClipInfo
from dab_mm.data.limits import MAX_IDS_PER_CLIP
from dab_mm.data.mot_file import in_frame
from dab_mm.errors import InputError

METRICS = ("HOTA", "CLEAR", "Identity")
# MMDetection's name for each figure, and TrackEval's.
_FIGURES = {
    "HOTA": {name: name for name in ("HOTA", "AssA", "DetA")},
    "CLEAR": {name: name for name in ("MOTA", "MOTP", "IDSW", "Frag", "MT", "ML")}
    | {name: f"CLR_{name}" for name in ("TP", "FP", "FN")},
    "Identity": {name: name for name in ("IDF1", "IDTP", "IDFN", "IDFP", "IDP", "IDR")},
}
# TrackEval scores only pedestrians, so each class takes that part in turn.
_PARTS = {"pedestrian": 1, "background": 3, "distractor": 8}

Figures = dict[str, float]


class TrackedClip(NamedTuple):
    info: ClipInfo
    truth: np.ndarray
    results: np.ndarray


class Scores(NamedTuple):
    """Ratios are fractions. Over several classes, all their boxes count alike."""

    overall: Figures
    by_clip: dict[str, Figures]
    by_class: dict[str, Figures]


def score_clips(
    clips: Sequence[TrackedClip], metrics: Sequence[str] = METRICS, iou_threshold: float = 0.5
) -> Scores:
    trackeval = import_trackeval()
    settings = {"THRESHOLD": iou_threshold, "PRINT_CONFIG": False}
    scorers = {name: getattr(trackeval.metrics, name)(dict(settings)) for name in metrics}
    results = {}
    for clip in clips:
        for category, class_name in clip.info.class_names.items():
            data = _preprocessed(trackeval, clip, category)
            scored = {name: scorer.eval_sequence(data) for name, scorer in scorers.items()}
            results[clip.info.name, class_name] = scored

    def combined(keys: Iterable[tuple[str, str]]) -> Figures:
        chosen = {key: results[key] for key in keys}
        figures: Figures = {}
        for name, scorer in scorers.items():
            total = scorer.combine_sequences({key: scored[name] for key, scored in chosen.items()})
            figures |= {ours: float(np.mean(total[its])) for ours, its in _FIGURES[name].items()}
        return figures

    by_clip, by_class = (
        {
            name: combined(key for key in results if key[axis] == name)
            for name in dict.fromkeys(key[axis] for key in results)
        }
        for axis in (0, 1)
    )
    return Scores(combined(results) if results else {}, by_clip, by_class)


def _preprocessed(trackeval: Any, clip: TrackedClip, category: int) -> dict[str, Any]:
    """One class of one clip, after TrackEval's own removal of predictions on distractors."""
    truth, results = clip.truth.copy(), clip.results[clip.results["category"] == category]
    of_class = truth["category"] == category
    is_distractor = np.isin(truth["category"], clip.info.distractors) | (of_class & truth["crowd"])
    truth["category"] = np.select(
        [is_distractor, of_class],
        [_PARTS["distractor"], _PARTS["pedestrian"]],
        _PARTS["background"],
    )
    # It takes memory for every id up to the highest, and wants them distinct across classes.
    is_object = of_class & (truth["score"] != 0)
    truth["id"] = np.where(is_object, _ranks(truth["id"]), len(truth) + np.arange(len(truth)))
    results["id"] = _ranks(results["id"])
    if len(np.unique(truth["id"][is_object])) + len(np.unique(results["id"])) > MAX_IDS_PER_CLIP:
        raise InputError(f"{clip.info.name}: over {MAX_IDS_PER_CLIP:,} true and tracked ids")
    if not is_distractor.any():
        truth = truth[is_object]

    # Its constructor would look for files.
    dataset = object.__new__(trackeval.datasets.MotChallenge2DBox)
    dataset.benchmark, dataset.do_preproc = "MOT17", True
    dataset.valid_class_numbers = list(_PARTS.values())
    dataset.class_name_to_class_id = defaultdict(lambda: _PARTS["distractor"], _PARTS)

    frames = np.union1d(truth["frame"], results["frame"])  # an empty frame changes no figure
    gts, preds = ([in_frame(rows, frame) for frame in frames] for rows in (truth, results))
    raw: dict[str, Any] = dict(
        seq=clip.info.name,
        num_timesteps=len(frames),
        gt_ids=[gt["id"] for gt in gts],
        gt_dets=[gt["box"] for gt in gts],
        gt_classes=[gt["category"] for gt in gts],
        gt_extras=[{"zero_marked": gt["score"]} for gt in gts],
        tracker_ids=[pred["id"] for pred in preds],
        tracker_dets=[pred["box"] for pred in preds],
        tracker_classes=[np.ones(len(pred), int) for pred in preds],
        tracker_confidences=[pred["score"] for pred in preds],
    )
    similarities = map(dataset._calculate_similarities, raw["gt_dets"], raw["tracker_dets"])
    return dataset.get_preprocessed_seq_data(
        {**raw, "similarity_scores": list(similarities)}, "pedestrian"
    )


def _ranks(ids: np.ndarray) -> np.ndarray:
    return np.unique(ids, return_inverse=True)[1]
