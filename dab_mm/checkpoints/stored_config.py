"""Making a checkpoint's config safe to build from.

A registry imports any dotted `type` and any `_scope_`, so both are a way to run code.
"""

import copy
from typing import Any

import mmdet.registry as stock
from mmengine.registry import Registry

from dab_mm import registry as ours
from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.config_files import read_config
from dab_mm.errors import InputError

_REGISTRIES = [
    *(ours.MODELS, ours.DATASETS, stock.MODELS, stock.TASK_UTILS, stock.TRANSFORMS),
    *(stock.DATASETS, stock.DATA_SAMPLERS),
]
# Weights come from the checkpoint, so nothing is fetched to initialise them.
_DROPPED_KEYS = {"_scope_", "init_cfg", "pretrained"}


def inference_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The stored model and test data loader, of registered types only, on our runtime settings."""
    if checkpoint.config is None:
        raise _ask_for_config(checkpoint, checkpoint.why_no_config)
    stored = {key: checkpoint.config.get(key) for key in ("model", "test_dataloader")}
    stored = copy.deepcopy(stored)
    if unknown := _clean(stored):
        raise _ask_for_config(checkpoint, f"its config names the unregistered type {unknown[0]!r}")
    return read_config("_base_/runtime").to_dict() | stored


def _ask_for_config(checkpoint: Checkpoint, reason: str) -> InputError:
    return InputError(f"{checkpoint.source}: {reason}. Give a config, such as dab_detr_r50")


def _clean(value: Any) -> list[Any]:
    """Drop `_DROPPED_KEYS` at every depth, and return the types that are not registered."""
    unknown = []
    if isinstance(value, dict):
        for key in _DROPPED_KEYS:
            value.pop(key, None)
        if "type" in value and not any(_has(registry, value["type"]) for registry in _REGISTRIES):
            unknown.append(value["type"])
        value = list(value.values())
    if isinstance(value, list | tuple):
        unknown += [name for item in value for name in _clean(item)]
    return unknown


def _has(registry: Registry, name: Any) -> bool:
    if not isinstance(name, str):
        return False
    registry.import_from_location()
    name = name.removeprefix(f"{registry.scope}.")
    return name in registry.module_dict or name in registry.root.module_dict
