"""What an exported file says about itself: all that running it needs besides the network."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from math import ceil
from typing import Any

import numpy as np

from dab_mm.association.settings import TrackerSettings
from dab_mm.inference.centres import STRIDE, TEST_CFG, Shape
from dab_mm.inference.decoding import Decoding
from dab_mm.inference.resizing import Resizing, Size, scaled

METADATA_ERRORS = (AttributeError, KeyError, TypeError, ValueError)
# A heatmap's scores are lower than a detector's, for which the tracker's defaults are meant.
_UNKNOWN_TRACKER = TrackerSettings(score_thr=0.3, birth_thr=0.4)


@dataclass(frozen=True)
class Preprocessing:
    """From a picture to the network's input. The defaults are for files that lack a value."""

    channel_order: str  # RGB or BGR
    mean: list[float] | None
    std: list[float] | None
    resize: dict[str, Any] | None  # the step of the test pipeline, as its config has it
    canvas: dict[str, Any] | None = None  # `size` and `boxes_on_canvas`
    pad_size_divisor: int = 1
    pad_value: float = 0

    def __post_init__(self) -> None:
        _require(self.channel_order in ("RGB", "BGR"), "channel_order")
        _require(np.isfinite(np.broadcast_to(self.mean or 0, 3)).all(), "mean")
        _require((np.broadcast_to(self.std or 1, 3) > 0).all(), "std")
        _require(_is_count(self.pad_size_divisor), "pad_size_divisor")
        _require(self.resizing, "resize")
        _require(np.isfinite(self.pad_value), "pad_value")
        if self.canvas:
            _require(self.canvas.keys() == {"size", "boxes_on_canvas"}, "canvas")
            _require(list(map(_is_count, self.canvas["size"])) == [True, True], "canvas")

    @property
    def resizing(self) -> Resizing:
        return Resizing.of(self.resize) if self.resize else Resizing()

    def scaled_by(self, factor: float) -> "Preprocessing":
        """With every size in pixels multiplied by `factor`."""
        resize, canvas = self.resize, self.canvas
        if resize and (scale := self.resizing.scale):
            resize = resize | dict(scale=scaled(scale, factor))
        if canvas:
            canvas = canvas | dict(size=scaled(canvas["size"], factor))
        return replace(self, resize=resize, canvas=canvas)

    def normalised(self, image: np.ndarray) -> np.ndarray:
        """From a BGR image [H, W, 3] to the network's values [3, H, W]."""
        channels = image[..., ::-1] if self.channel_order == "RGB" else image
        planes = np.array(channels.transpose(2, 0, 1), np.float32, order="C")
        planes -= np.array(self.mean or 0, np.float32).reshape(-1, 1, 1)
        planes /= np.array(self.std or 1, np.float32).reshape(-1, 1, 1)
        return planes

    def padded(self, images: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Normalised images as one batch [B, 3, H, W], and its mask of padding [B, H, W]."""
        largest = np.array([image.shape[1:] for image in images]).max(0)
        height, width = largest + np.mod(-largest, self.pad_size_divisor)
        canvas: Size = self.canvas["size"] if self.canvas else (0, 0)
        shape = max(height, canvas[1]), max(width, canvas[0])
        if len(images) == 1 and images[0].shape[1:] == shape:  # the usual case needs no copy
            return images[0][None], np.zeros((1, *shape), bool)
        batch = np.zeros((len(images), 3, *shape), np.float32)
        batch[..., :height, :width] = self.pad_value
        padding = np.ones((len(images), *shape), bool)
        for index, image in enumerate(images):
            rows, columns = map(slice, image.shape[1:])
            batch[index, :, rows, columns] = image
            padding[index, rows, columns] = False
        return batch, padding


@dataclass(frozen=True)
class TrackQueries:
    """Version 2's inner tensors that carry its tracks from one frame to the next."""

    level: str  # [B, D, h, w]: the current frame's finest
    features: str  # [B, N, D]: the previous frame's finest level, at the `previous_centres`
    depth: int  # D


@dataclass(frozen=True)
class Tracking:
    """What surrounds a TransCenter's network. The defaults are for files that don't say."""

    tracker: TrackerSettings = _UNKNOWN_TRACKER
    test_cfg: dict[str, Any] = field(default_factory=TEST_CFG.copy)
    doubles_size: bool = True  # the maps are upsampled from twice their stride
    track_queries: TrackQueries | None = None

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Tracking":
        test_cfg, queries = values["test_cfg"], values["track_queries"]
        return cls(
            tracker=TrackerSettings(**values["tracker"]),
            test_cfg={name: type(usual)(test_cfg[name]) for name, usual in TEST_CFG.items()},
            doubles_size=values["doubles_size"],
            track_queries=queries and TrackQueries(**queries),
        )

    def map_shape(self, input_shape: Shape) -> Shape:
        """The height and width of the output maps."""
        factor = 2 if self.doubles_size else 1
        height, width = (factor * ceil(side / (factor * STRIDE)) for side in input_shape)
        return height, width


@dataclass(frozen=True)
class Description:
    """Each field is a key of the file's metadata, whose value is JSON.

    The first exports had only the first three. The defaults are for files that lack the others.
    """

    classes: list[str]
    preprocessing: Preprocessing
    activation: str  # sigmoid or softmax
    max_per_img: int | None = None
    nms_iou: float | None = None
    score_thr: float | None = None  # with the best F1 on the data that it was fine-tuned for
    training_image_size: Size | None = None  # the usual one's long and short side
    unsupported: list[str] | None = None  # parts of the checkpoint that only PyTorch can run
    appearance: str | None = None  # the inner tensor [B, D, h, w] that tells objects apart
    tracking: Tracking | None = None

    def __post_init__(self) -> None:
        _require(isinstance(self.classes, list) and self.classes, "classes")
        _require(self.activation in ("sigmoid", "softmax"), "activation")
        _require(self.max_per_img is None or _is_count(self.max_per_img), "max_per_img")
        _require((self.nms_iou or 0) >= 0, "nms_iou")
        _require(0 <= (self.score_thr or 0) <= 1, "score_thr")
        size = self.training_image_size or (1, 1)
        _require(len(size) == 2 and all(map(_is_count, size)), "training_image_size")

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "Description":
        """Raises one of `METADATA_ERRORS` if a value is missing or malformed."""
        names = [field.name for field in fields(cls) if field.name in metadata]
        values = {name: json.loads(metadata[name]) for name in names}
        values["preprocessing"] = Preprocessing(**values["preprocessing"])
        if values.get("tracking"):
            values["tracking"] = Tracking.from_json(values["tracking"])
        return cls(**values)

    def to_metadata(self) -> dict[str, str]:
        return {name: json.dumps(value) for name, value in asdict(self).items()}

    @property
    def is_of_first_format(self) -> bool:
        return self.unsupported is None

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.activation == "sigmoid", self.max_per_img, self.nms_iou)


def _require(is_valid: object, name: str) -> None:
    if not is_valid:
        raise ValueError(f"its {name} is not valid")


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0
