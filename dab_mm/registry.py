"""Our registries: children of mmengine's, under the scope ``dab_mm``."""

from collections.abc import Mapping
from typing import Any

import mmdet.registry
import mmengine.registry
from mmengine.registry import Registry

PartConfig = Mapping[str, Any]


def _child(parent: Registry, location: str) -> Registry:
    return Registry(parent.name, parent=parent, scope="dab_mm", locations=[location])


MODELS = _child(mmengine.registry.MODELS, "dab_mm.detection")
DATASETS = _child(mmengine.registry.DATASETS, "dab_mm.data.coco_dataset")
METRICS = _child(mmengine.registry.METRICS, "dab_mm.evaluation.coco_metric")
HOOKS = _child(mmengine.registry.HOOKS, "dab_mm.checkpoints.hook")
WEIGHT_INITIALIZERS = _child(mmengine.registry.WEIGHT_INITIALIZERS, "dab_mm.checkpoints.backbone")


def build_part(config: PartConfig | None, **defaults: Any) -> Any:
    """Build a part of one of our models from its config, laid over `defaults`.

    A bare type name means our part where we have one, so that a stock config runs on the fast
    path. ``mmdet.X`` asks for the stock part.
    """
    settings = {**defaults, **(config or {})}
    if settings["type"] in MODELS.module_dict:
        settings["type"] = f"dab_mm.{settings['type']}"
    return mmdet.registry.MODELS.build(settings)
