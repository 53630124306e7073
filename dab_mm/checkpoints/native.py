"""Our checkpoints: MMDetection's layout in plain types, plus the config as data and a version."""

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
from dab_mm.files import drafted
from dab_mm.weights import Weights

KEY = "dab_mm"  # in the checkpoint's "meta"
FORMAT_VERSION = 1


def read(source: str, weights: Weights, contents: dict[str, Any]) -> Checkpoint:
    meta = contents["meta"]
    if (version := meta[KEY]["format_version"]) != FORMAT_VERSION:
        raise InputError(
            f"{source}: its format version is {version}, and this dab-mm reads {FORMAT_VERSION}. "
            "Upgrade dab-mm"
        )
    config = meta[KEY]["config"]
    return Checkpoint(
        source, weights, config if "model" in config else None, classes_in(meta), contents
    )


def make_native(contents: dict[str, Any], config: Mapping[str, Any]) -> None:
    """Turn what a runner is about to save into our format, in place."""
    contents["meta"][KEY] = {"format_version": FORMAT_VERSION, "config": config}
    if hub := contents.get("message_hub"):
        # The logger's running averages are objects that new PyTorch refuses to load.
        hub["log_scalars"] = {}
        hub["resumed_keys"] = dict.fromkeys(hub["runtime_info"], True)
    for key in contents.keys() - {"state_dict"}:
        contents[key] = _plain(contents[key])


def write(path: Path, weights: Weights, config: dict[str, Any], classes: tuple[str, ...]) -> None:
    """Write a checkpoint for inference. It appears whole or not at all."""
    # Stock tools run this text, so it is made of nothing but names and literals.
    text = "".join(
        f"{name} = {pformat(value, sort_dicts=False)}\n"
        for name, value in _plain(config).items()
        if isinstance(name, str) and name.isidentifier()
    )
    meta = {"cfg": text, "dataset_meta": {"classes": classes}}
    contents = {"meta": meta, "state_dict": weights}
    make_native(contents, config)
    buffer = BytesIO()  # writing to a file itself, PyTorch would hide why it failed
    torch.save(contents, buffer)
    with drafted(path) as draft:
        draft.write_bytes(buffer.getbuffer())


def _plain(value: Any) -> Any:
    match value:
        case np.ndarray() | np.generic():
            return value.tolist()
        case None | bool() | int() | float() | str() | Tensor():
            return value
        case Mapping():
            return {_plain(key): _plain(item) for key, item in value.items()}
        case list() | range():
            return [_plain(item) for item in value]
        case tuple():
            return tuple(_plain(item) for item in value)
    return str(value)
