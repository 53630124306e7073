"""Telling whose checkpoint a file is."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from dab_mm.checkpoints import authors, hugging_face, mmdetection, native, transcenter
from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.sources import HUGGING_FACE_FILES, SHARD_INDEX, locate, read_settings
from dab_mm.checkpoints.unpickling import load_pickled
from dab_mm.errors import InputError, some_of
from dab_mm.weights import Weights


def read_checkpoint(source: str | Path) -> Checkpoint:
    """Read our file, the authors', MMDetection's or Hugging Face's. No code from it is run."""
    source = str(source)
    path = locate(source)
    try:
        contents = _load(path)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{source}: not a readable checkpoint: {error}") from error
    weights = _weights_in(contents)
    if not weights:
        raise InputError(f"{source}: holds no weights")
    _require_finite(source, weights)
    _require_finite(source, _weights_in(contents.get("ema_state_dict")))

    try:
        if path.name in HUGGING_FACE_FILES and path.with_name("config.json").exists():
            return hugging_face.read(source, weights, path.parent)
        if "transformer.decoder.ref_point_head.layers.0.weight" in weights:
            return authors.read(source, weights, contents.get("args"))
        if "transformer.curr_pre.weight" in weights:
            return transcenter.read(source, weights, contents.get("args"))
        if "transformer.pvt_encoder.norm1.weight" in weights:
            return transcenter.read_v2(source, weights, contents.get("args"))
        if native.KEY in contents.get("meta", {}):
            return native.read(source, weights, contents)
        return mmdetection.read(source, weights, contents)
    except KeyError as error:
        raise InputError(f"{source}: not a model that dab-mm knows: it lacks {error}") from error


def _load(path: Path) -> Any:
    if path.name.endswith(SHARD_INDEX):
        weights: Weights = {}
        for shard in sorted(set(read_settings(path)["weight_map"].values())):
            weights |= _load(path.with_name(shard))
        return weights
    return load_file(path) if path.suffix == ".safetensors" else load_pickled(path)


def _require_finite(source: str, weights: Weights) -> None:
    # A sum is much quicker than a test of each value, but can overflow.
    suspects = [name for name, tensor in weights.items() if not tensor.sum().isfinite()]
    if names := [name for name in suspects if not weights[name].isfinite().all()]:
        raise InputError(f"{source}: has NaN or infinite weights, in {some_of(names)}")


def _weights_in(contents: Any) -> Weights:
    if not isinstance(contents, dict):
        return {}
    state = contents.get("state_dict") or contents.get("model") or contents
    return {
        str(name).removeprefix("module."): tensor
        for name, tensor in (state.items() if isinstance(state, dict) else ())
        if isinstance(tensor, Tensor)
    }
