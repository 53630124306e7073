"""Our registries: children of mmengine's, under the scope ``dab_mm``."""

from collections.abc import Mapping
from typing import Any

import mmdet.registry
import mmengine.registry
from mmengine.registry import Registry

from dab_mm.errors import InputError

PartConfig = Mapping[str, Any]


def _child(parent: Registry, *modules: str) -> Registry:
    locations = [f"dab_mm.{module}" for module in modules]
    return Registry(parent.name, parent=parent, scope="dab_mm", locations=locations)


MODELS = _child(mmengine.registry.MODELS, "detection", "tracking")
DATASETS = _child(mmengine.registry.DATASETS, "data.coco_dataset", "data.clip_datasets")
DATA_SAMPLERS = _child(mmengine.registry.DATA_SAMPLERS, "data.clip_datasets")
TRANSFORMS = _child(
    mmengine.registry.TRANSFORMS,
    "data.frame_transforms",
    "data.loading",
    "data.resizing",
    "data.window",
)
METRICS = _child(mmengine.registry.METRICS, "evaluation.coco_metric", "evaluation.mot_metric")
OPTIMIZERS = _child(mmengine.registry.OPTIMIZERS, "tracking.optimizer")
HOOKS = _child(
    mmengine.registry.HOOKS,
    "training.best",
    "training.progress",
    "training.saving",
    "training.steadiness",
    "training.weights_hook",
    "visualization.hook",
)
RUNNERS = _child(mmengine.registry.RUNNERS, "training.runner")
WEIGHT_INITIALIZERS = _child(mmengine.registry.WEIGHT_INITIALIZERS, "checkpoints.backbone")


def build_part(config: PartConfig | None, **defaults: Any) -> Any:
    """Build a part of one of our models from its config, laid over `defaults`.

    A bare type name means our part where we have one, so that a stock config runs on the fast
    path. ``mmdet.X`` asks for the stock part.
    """
    settings = {**defaults, **(config or {})}
    return mmdet.registry.MODELS.build({**settings, "type": _ours_first(settings["type"])})


def build_layer(config: PartConfig, base: type, **defaults: Any) -> Any:
    """Build a layer of an encoder or a decoder: `base`, or the subclass that `config` names."""
    name = config.get("type", base)
    kind = mmdet.registry.MODELS.get(_ours_first(name)) if isinstance(name, str) else name
    if isinstance(kind, type) and not issubclass(kind, base):
        raise InputError(
            f"layer_cfg.type is {name}, but this layer must be a {base.__name__}, or a subclass "
            f"of it. Import it from {base.__module__}"
        )
    return build_part(config, type=base, **defaults)


def _ours_first(name: Any) -> Any:
    return f"dab_mm.{name}" if name in MODELS.module_dict else name
