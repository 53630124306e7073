"""Making a checkpoint's config safe to build from.

A registry imports any dotted `type` and any `_scope_`, so both are a way to run code.
"""

import copy
from typing import Any

import mmdet.registry as stock

from dab_mm import registry as ours
from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.config_files import read_config
from dab_mm.data.inference_pipeline import ensure_test_pipeline
from dab_mm.errors import InputError

_REGISTRIES = [
    *(ours.MODELS, ours.DATASETS, ours.DATA_SAMPLERS, ours.TRANSFORMS),
    *(stock.MODELS, stock.DATASETS, stock.DATA_SAMPLERS, stock.TRANSFORMS, stock.TASK_UTILS),
]
# Some of its other classes evaluate an argument, or run a config file that one names.
_SAFE_IN_MMDET = (
    "mmdet.datasets.",
    *(f"mmdet.models.{kind}." for kind in ("backbones", "necks", "layers", "losses")),
    *(f"mmdet.models.{kind}." for kind in ("data_preprocessors", "task_modules.assigners")),
    *(f"mmdet.models.detectors.{name}" for name in ("detr", "dab_detr", "conditional")),
    *(f"mmdet.models.dense_heads.{name}" for name in ("detr", "dab_detr", "conditional")),
)
# Weights come from the checkpoint, so nothing is fetched to initialise them, and the file
# chooses no storage back end.
_DROPPED_KEYS = {"_scope_", "init_cfg", "pretrained", "backend_args", "file_client_args"}


def inference_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The stored model and test data loader, of registered types only, on our runtime settings."""
    if checkpoint.config is None:
        raise _ask_for_config(checkpoint, checkpoint.why_no_config)
    config = copy.deepcopy(checkpoint.config)
    ensure_test_pipeline(config)
    stored = {key: config[key] for key in ("model", "test_dataloader")}
    if unknown := _clean(stored):
        reason = f"its config names {unknown[0]!r}, which is not a registered part of our models"
        raise _ask_for_config(checkpoint, reason)
    return read_config("_base_/runtime").to_dict() | stored


def _ask_for_config(checkpoint: Checkpoint, reason: str) -> InputError:
    is_whole_model = any("bbox_head." in name for name in checkpoint.weights)
    example = "the one in its work folder" if checkpoint.config else "dab_detr_r50"
    hint = f". Give a config, such as {example}" if is_whole_model else ""
    return InputError(f"{checkpoint.source}: {reason}{hint}")


def _clean(value: Any) -> list[Any]:
    """Drop `_DROPPED_KEYS` at every depth, and return the types that can't be trusted."""
    unknown = []
    if isinstance(value, dict):
        for key in _DROPPED_KEYS:
            value.pop(key, None)
        if "type" in value and not _is_safe(value["type"]):
            unknown.append(value["type"])
        value = list(value.values())
    if isinstance(value, list | tuple):
        unknown += [name for item in value for name in _clean(item)]
    return unknown


def _is_safe(name: Any) -> bool:
    if not isinstance(name, str):
        return False
    name = name.removeprefix("mmengine.")
    for registry in _REGISTRIES:
        registry.import_from_location()
        registered = registry.root.module_dict | registry.module_dict
        if part := registered.get(name.removeprefix(f"{registry.scope}.")):
            module = part.__module__
            return not module.startswith("mmdet.") or module.startswith(_SAFE_IN_MMDET)
    return False
