"""From a model to the description that its export carries."""

from typing import Any

from mmdet.models.data_preprocessors import DetDataPreprocessor, TrackDataPreprocessor

from dab_mm.apis.export import APPEARANCE, FINEST_LEVEL, TRACK_FEATURES
from dab_mm.data.config_parts import datasets_of, dicts_in, type_of
from dab_mm.detection.canvas import CanvasPreprocessor
from dab_mm.detection.detector import TransformerDetector
from dab_mm.exported.description import Description, Preprocessing, Tracking, TrackQueries
from dab_mm.inference.centres import TEST_CFG
from dab_mm.inference.resizing import RESIZING_STEPS
from dab_mm.tracking import BaseTransCenter, TransCenterTracker, TransCenterV2

_STEPS_THAT_KEEP_PIXELS = (
    *("LoadImage", "LoadImageFromFile", "LoadAnnotations", "LoadTrackAnnotations"),
    *("TransformBroadcaster", "PackDetInputs", "PackTrackInputs"),
)
_LOADING_THAT_KEEPS_PIXELS = dict(to_float32=False, color_type="color")


def describe(model: Any) -> Description:
    """`model` is from `load_model`."""
    steps = list(filter(type_of, dicts_in(datasets_of(model.cfg, "test")[0].pipeline)))
    known = ("Resize", "ResizeWithin") if isinstance(model, TransformerDetector) else RESIZING_STEPS
    resize = next((step for step in steps if _name_of(step) in known), None)
    others = [type_of(step) for step in steps if step is not resize and not _keeps_pixels(step)]
    test_cfg = model.test_cfg or {}
    return Description(
        classes=list(model.dataset_meta["classes"]),
        preprocessing=_preprocessing(model, resize),
        activation="sigmoid" if getattr(model.bbox_head, "use_sigmoid", True) else "softmax",
        max_per_img=test_cfg.get("max_per_img"),
        nms_iou=test_cfg.get("nms_iou"),
        score_thr=model.best_score_thr,
        training_image_size=model.training_image_size,
        unsupported=others + _own_code_around_the_network(model),
        appearance=_appearance(model),
        tracking=_tracking(model) if isinstance(model, BaseTransCenter) else None,
    )


def _appearance(model: Any) -> str:
    if isinstance(model, TransCenterV2) and not model.test_cfg["embeddings_from_backbone"]:
        return "features"  # one of the outputs
    return APPEARANCE


def _tracking(model: Any) -> Tracking | None:
    if not isinstance(model.tracker, TransCenterTracker):
        return None
    test_cfg = {name: model.test_cfg[name] for name in TEST_CFG}
    if isinstance(model, TransCenterV2):
        queries = TrackQueries(FINEST_LEVEL, TRACK_FEATURES, model.decoder.embed_dims)
        return Tracking(model.tracker.settings, test_cfg, _doubles_size(model.fusion), queries)
    return Tracking(model.tracker.settings, test_cfg, _doubles_size(model.detection_fusion))


def _doubles_size(fusion: Any) -> bool:
    return getattr(fusion, "doubles_size", False)  # a user's own may not say


def _preprocessing(model: Any, resize: dict[str, Any] | None) -> Preprocessing:
    settings, preprocessor = model.cfg.model.data_preprocessor, model.data_preprocessor
    canvas = None
    if isinstance(preprocessor, CanvasPreprocessor):
        canvas = dict(size=preprocessor.size, boxes_on_canvas=preprocessor.boxes_on_canvas)
    return Preprocessing(
        channel_order="RGB" if settings.get("bgr_to_rgb") or settings.get("rgb_to_bgr") else "BGR",
        mean=settings.get("mean"),
        std=settings.get("std"),
        resize=resize and dict(resize),
        canvas=canvas,
        pad_size_divisor=settings.get("pad_size_divisor", 1),
        pad_value=settings.get("pad_value", 0),
    )


def _name_of(step: dict[str, Any]) -> str:
    return type_of(step).rpartition(".")[2]


def _keeps_pixels(step: dict[str, Any]) -> bool:
    is_plain = all(step.get(key, x) == x for key, x in _LOADING_THAT_KEEPS_PIXELS.items())
    return is_plain and _name_of(step) in _STEPS_THAT_KEEP_PIXELS


def _own_code_around_the_network(model: Any) -> list[str]:
    """The methods that prepare images or decode boxes, where they aren't the ones that we know."""
    stock = (DetDataPreprocessor.forward, TrackDataPreprocessor.forward)
    methods = [type(model.data_preprocessor).forward, type(model).predict]
    if isinstance(model, TransformerDetector):
        methods += [type(model.bbox_head).predict, type(model.bbox_head).predict_by_feat]
    else:
        methods += [type(model.tracker).track]
    return [
        method.__qualname__
        for method in methods
        if method not in stock and not method.__module__.startswith("dab_mm.")
    ]
