"""Our checkpoints: MMDetection's layout in plain types, plus the config as data and a version."""

from collections import OrderedDict
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from pprint import pformat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.mmdetection import classes_in
from dab_mm.errors import InputError
from dab_mm.weights import UNUSED_CLASSES, Weights

KEY = "dab_mm"  # in the checkpoint's "meta"
FORMAT_VERSION = 1


def read(source: str, weights: Weights, contents: dict[str, Any]) -> Checkpoint:
    meta = contents["meta"]
    if (version := meta[KEY]["format_version"]) != FORMAT_VERSION:
        raise InputError(
            f"{source}: its format version is {version}, and this dab-mm reads {FORMAT_VERSION}. "
            "Upgrade dab-mm"
        )
    config = meta[KEY]["config"] if "model" in meta[KEY]["config"] else None
    score_thr = meta[KEY].get("score_thr")
    if not (score_thr is None or (isinstance(score_thr, int | float) and 0 <= score_thr <= 1)):
        raise InputError(f"{source}: its score_thr is {score_thr!r}, and not between 0 and 1")
    weights = weights | _set_aside_in(contents.get("state_dict"))
    size = _training_image_size(source, meta[KEY])
    notes: dict[str, Any] = dict(score_thr=score_thr, training_image_size=size)
    return Checkpoint(source, weights, config, classes_in(meta), contents, **notes)


def _training_image_size(source: str, notes: dict[str, Any]) -> tuple[int, int] | None:
    match size := notes.get("training_image_size"):
        case None:
            return None
        case [int(long), int(short)] if long >= short > 0:
            return long, short
    raise InputError(f"{source}: its training_image_size is {size!r}, and not two sides")


def notes_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What dab-mm stored of its own, which is nothing in another program's checkpoint."""
    return checkpoint.contents.get("meta", {}).get(KEY, {})


def make_native(contents: dict[str, Any], config: Mapping[str, Any], **notes: Any) -> None:
    """Turn what a runner is about to save into our format, in place."""
    contents["meta"][KEY] = {"format_version": FORMAT_VERSION, "config": config, **notes}
    if hub := contents.get("message_hub"):
        # The logger's running averages are objects that new PyTorch refuses to load.
        hub["log_scalars"] = {}
        hub["resumed_keys"] = dict.fromkeys(hub["runtime_info"], True)
    for key in contents.keys() - {"state_dict"}:
        contents[key] = as_plain_data(contents[key])


def write(
    path: Path, weights: Weights, config: dict[str, Any], classes: tuple[str, ...], **notes: Any
) -> None:
    """Write a checkpoint for inference. `notes` are kept beside its config."""
    # Stock tools run this text, so it is made of nothing but names and literals.
    text = "".join(
        f"{name} = {pformat(value, sort_dicts=False)}\n"
        for name, value in as_plain_data(config).items()
        if isinstance(name, str) and name.isidentifier()
    )
    meta = {"cfg": text, "dataset_meta": {"classes": classes}}
    contents = {"meta": meta, "state_dict": _with_unused_classes_aside(weights)}
    make_native(contents, config, **notes)
    _save(path, contents)


def _with_unused_classes_aside(weights: Weights) -> Weights:
    """Move them into the metadata that PyTorch hands to each module as it loads its tensors.

    Our head finds them there, and MMDetection's DETR gets only the tensors that it knows.
    """
    state: Any = OrderedDict(weights)
    state._metadata = OrderedDict(getattr(weights, "_metadata", {}))
    for name in weights:
        module, _, tensor = name.rpartition(".")
        if tensor == UNUSED_CLASSES:
            state._metadata[module] = {**state._metadata.get(module, {}), tensor: state.pop(name)}
    return state


def _set_aside_in(state: Any) -> Weights:
    return {
        f"{module}.{UNUSED_CLASSES}": notes[UNUSED_CLASSES]
        for module, notes in getattr(state, "_metadata", {}).items()
        if isinstance(notes.get(UNUSED_CLASSES), Tensor)
    }


def write_with_notes(path: Path, checkpoint: Checkpoint, **notes: Any) -> None:
    """Write a checkpoint of ours as it is, but for these notes."""
    meta = {**checkpoint.contents["meta"], KEY: notes_of(checkpoint) | notes}
    _save(path, {**checkpoint.contents, "meta": meta})


def _save(path: Path, contents: dict[str, Any]) -> None:
    buffer = BytesIO()  # writing to a file itself, PyTorch would hide why it failed
    torch.save(contents, buffer)
    path.write_bytes(buffer.getbuffer())


def as_plain_data(value: Any) -> Any:
    match value:
        case np.ndarray() | np.generic():
            return value.tolist()
        case None | bool() | int() | float() | str() | Tensor():
            return value
        case Mapping():
            return {as_plain_data(key): as_plain_data(item) for key, item in value.items()}
        case list() | range():
            return [as_plain_data(item) for item in value]
        case tuple():
            return tuple(as_plain_data(item) for item in value)
    return str(value)
