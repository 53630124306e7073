"""Making a checkpoint's config safe to build from.

A registry imports any dotted `type` and any `_scope_`, so both are a way to run code.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import mmdet.registry as stock

from dab_mm import registry as ours
from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.config_files import read_config
from dab_mm.data.inference_pipeline import ensure_test_pipeline
from dab_mm.errors import InputError, some_of
from dab_mm.own_parts import IMPORT_HINT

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
_KNOWN_PACKAGES = ("dab_mm", "mmcv", "mmdet", "mmengine", "torch", "torchvision")
_OUTSIDE_THE_NETWORK = ("init_cfg", "loss", "test_cfg", "train_cfg")


def inference_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The stored model and test data loader, of registered types only, on our runtime settings."""
    if checkpoint.config is None:
        raise _ask_for_config(checkpoint, checkpoint.why_no_config)
    config = copy.deepcopy(checkpoint.config)
    ensure_test_pipeline(config)
    stored = {key: config[key] for key in ("model", "test_dataloader")}
    unknown = _clean(stored)
    if refused := [name for name in unknown if not _awaits_import(name)]:
        reason = f"its config names {refused[0]!r}, which is not a registered part of our models"
        raise _ask_for_config(checkpoint, reason)
    if unknown:
        names = some_of(map(repr, dict.fromkeys(unknown)), limit=10)
        reason = f"its config names {names}, which no imported module registers"
        raise InputError(f"{checkpoint.source}: {reason}. {IMPORT_HINT}")
    return read_config("_base_/runtime").to_dict() | stored


def own_modules(config: Any) -> list[str]:
    """The user's modules, by name, that have registered a type that `config` holds."""
    parts = filter(None, map(_registered, _types_in(config)))
    return list(dict.fromkeys(part.__module__ for part in parts if _is_users(part)))


def require_own_parts(checkpoint: Checkpoint, model: Mapping[str, Any]) -> None:
    """Refuse a `model` config that has no part of the user's, if the checkpoint's network has one.

    Such a part may change the outputs without having a tensor of its own, so no shape shows it.
    """
    trained_with = _own_network_parts((checkpoint.config or {}).get("model"))
    if trained_with and not _own_network_parts(model):
        raise InputError(
            f"{checkpoint.source}: it was trained with {some_of(map(repr, trained_with))}, which "
            "the config lacks. Use the config in its work folder, with --import MODULE"
        )


def _own_network_parts(model: Any) -> list[str]:
    names = dict.fromkeys(_types_in(model, skipped=_OUTSIDE_THE_NETWORK))
    return [name for name in names if _awaits_import(name) or _is_users(_registered(name))]


def _types_in(value: Any, skipped: tuple[str, ...] = ()) -> Iterator[str]:
    """At every depth, except below a key that starts with one of `skipped`."""
    if isinstance(value, Mapping):
        if isinstance(value.get("type"), str):
            yield value["type"]
        value = [item for key, item in value.items() if not str(key).startswith(skipped)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _types_in(item, skipped)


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
    if not (part := _registered(name)):
        return False
    return not part.__module__.startswith("mmdet.") or part.__module__.startswith(_SAFE_IN_MMDET)


def _awaits_import(name: Any) -> bool:
    """Whether importing a module of the user's could register it. Other scopes are never used."""
    is_in_scope = isinstance(name, str) and name.rpartition(".")[0] in ("", *_KNOWN_PACKAGES)
    return is_in_scope and not _registered(name)


def _is_users(part: Any) -> bool:
    return bool(part) and part.__module__.partition(".")[0] not in _KNOWN_PACKAGES


def _registered(name: Any) -> Any:
    """The class of that name, or None. `Registry.get` would import whatever the name says."""
    if not isinstance(name, str):
        return None
    name = name.removeprefix("mmengine.")
    for registry in _REGISTRIES:
        registry.import_from_location()
        registered = registry.root.module_dict | registry.module_dict
        if part := registered.get(name.removeprefix(f"{registry.scope}.")):
            return part
    return None
