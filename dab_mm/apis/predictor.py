"""Opening a checkpoint or an exported model, so that both are used in the same way."""

from collections.abc import Iterable, Sequence
from functools import partial
from logging import WARNING
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from dab_mm.compat import require_stack
from dab_mm.data.clip import common_name
from dab_mm.errors import InputError, some_of
from dab_mm.exported.detector import ExportedDetector
from dab_mm.exported.reading import Export, is_export, read_export
from dab_mm.exported.runtimes import NetworkLoader, load_network
from dab_mm.inference.appearance import Embed
from dab_mm.inference.decoding import ScoredBoxes
from dab_mm.inference.resizing import Size
from dab_mm.log import log

if TYPE_CHECKING:
    import torch
    from mmengine import Config

    from dab_mm.association.frames import Frame, TrackedBoxes
    from dab_mm.association.online import OnlineTracker


class Predictor(Protocol):
    """A model with all that goes before and after it. Sizes are (width, height)."""

    classes: tuple[str, ...]
    score_thr: float | None  # the threshold that a fine-tuning stored
    trained_size: Size | None  # the limits within which its own config resizes images
    training_image_size: Size | None  # the usual one's long and short side, before resizing
    is_tracker: bool
    is_on_cpu: bool

    @property
    def model(self) -> Any:
        """A checkpoint's MMDetection model, or None."""

    def prepare(self, image: np.ndarray, /) -> Any:
        """A BGR image [H, W, 3] as `predict` takes it. This may run on another thread."""

    def predict(self, batch: Sequence[Any]) -> list[ScoredBoxes]:
        """A detector's boxes of every class, in the pixels of each original image."""

    def predict_with_appearance(self, image: np.ndarray) -> tuple[ScoredBoxes, Embed | None]:
        """The same for one BGR image, with a function that embeds any boxes in that image."""


class FrameTracker(Protocol):
    """What a predictor that `is_tracker` has in the place of `prepare` and `predict`."""

    @property
    def tracker(self) -> "OnlineTracker": ...

    def track(
        self, image: np.ndarray, frame_id: int, frame_rate: float
    ) -> "tuple[TrackedBoxes, Frame]":
        """A BGR frame's tracks, and what the tracker was given to find them."""


def open_predictor(
    checkpoint: str | Path,
    config: "str | Path | Config | None" = None,
    device: "str | torch.device | None" = None,
    precision: str = "fp32",
    short_side: int | None = None,
    runtime: str | None = None,
    to_track: bool = False,
) -> Predictor:
    """The arguments are `Detector`'s. PyTorch is imported only for a checkpoint.

    With `to_track`, an export also gives the inner tensors that a tracker needs.
    """
    if short_side is not None and not (isinstance(short_side, Integral) and short_side > 0):
        raise InputError(f"a short side must be a whole number from 1, not {short_side!r}")
    if is_export(checkpoint):
        if config is not None:
            raise InputError(f"{checkpoint}: an exported model takes no config")
        export = read_export(checkpoint)
        load = partial(load_network, export.path, runtime, str(device or "cpu"), precision)
        if to_track:
            return _open_to_track(export, load, short_side)
        if export.is_tracker:
            raise InputError(f"{checkpoint}: is a tracker, for Tracker and dab-mm track")
        if export.description.is_of_first_format:
            message = f"{checkpoint}: is an older export, which stores no NMS or limit on boxes"
            log(f"{message}. Export its checkpoint again to get the same boxes", WARNING)
        return ExportedDetector(export, load(), short_side)
    if runtime is not None:
        raise InputError(f"{checkpoint}: a runtime can be chosen only for an exported .onnx file")
    require_stack()
    from dab_mm.apis.checkpoint_predictor import CheckpointPredictor

    return CheckpointPredictor(checkpoint, config, device, precision, short_side)


def _open_to_track(export: Export, load: NetworkLoader, short_side: int | None) -> Any:
    from dab_mm.exported.transcenter import ExportedTransCenter  # a detector starts without SciPy

    if not (appearance := export.description.appearance):
        lacking = "appearance or its own settings" if export.is_tracker else "appearance"
        message = f"{export.path}: is an older export, so it tracks without {lacking}"
        log(f"{message}. Export its checkpoint again to get the same tracks", WARNING)
    if export.is_tracker:
        return ExportedTransCenter(export, load, short_side)
    network = load(extra_outputs=[appearance] if appearance else [])
    return ExportedDetector(export, network, short_side)


def labels_of(names: Iterable[str] | None, classes: Sequence[str], source: object) -> list[int]:
    labels = {common_name(name): label for label, name in enumerate(classes)}
    if names is None:
        return list(range(len(classes)))
    wanted = list(map(common_name, [names] if isinstance(names, str) else names))
    if unknown := [name for name in wanted if name not in labels]:
        raise InputError(
            f"{source} has no class {some_of(map(repr, unknown))}. Give each name by itself, "
            f"from: {some_of(classes, 100)}"
        )
    return sorted({labels[name] for name in wanted})
