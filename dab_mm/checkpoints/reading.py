"""Telling whose checkpoint a file is."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from dab_mm.checkpoints import authors, hugging_face, mmdetection, native, transcenter
from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.sources import HUGGING_FACE_FILES, locate
from dab_mm.checkpoints.unpickling import load_pickled
from dab_mm.errors import InputError
from dab_mm.weights import Weights


def read_checkpoint(source: str | Path) -> Checkpoint:
    """Read our file, the authors', MMDetection's or Hugging Face's. No code from it is run."""
    source = str(source)
    path = locate(source)
    try:
        contents: Any = load_file(path) if path.suffix == ".safetensors" else load_pickled(path)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{source}: not a readable checkpoint: {error}") from error
    weights = _weights_in(contents)
    if not weights:
        raise InputError(f"{source}: holds no weights")

    try:
        if path.name in HUGGING_FACE_FILES and (settings := path.with_name("config.json")).exists():
            return hugging_face.read(source, weights, json.loads(settings.read_bytes()))
        if "transformer.decoder.ref_point_head.layers.0.weight" in weights:
            return authors.read(source, weights, contents.get("args"))
        if "transformer.curr_pre.weight" in weights:
            return transcenter.read(source, weights, contents.get("args"))
        if native.KEY in contents.get("meta", {}):
            return native.read(source, weights, contents)
        return mmdetection.read(source, weights, contents)
    except KeyError as error:
        raise InputError(f"{source}: not a model that dab-mm knows: it lacks {error}") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{source}: its config.json is not JSON: {error}") from error


def _weights_in(contents: Any) -> Weights:
    if not isinstance(contents, dict):
        return {}
    state = contents.get("state_dict") or contents.get("model") or contents
    return {
        str(name).removeprefix("module."): tensor
        for name, tensor in (state.items() if isinstance(state, dict) else ())
        if isinstance(tensor, Tensor)
    }
