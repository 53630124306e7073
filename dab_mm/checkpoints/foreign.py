"""What the readers of foreign files share: renaming, COCO's rows, and a config from the shapes."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from mmdet.datasets import CocoDataset
from mmdet.models import ResNet

from dab_mm.config_files import read_config
from dab_mm.errors import InputError
from dab_mm.weights import Weights

Renames = Sequence[tuple[str, str]]

COCO_CLASSES: tuple[str, ...] = CocoDataset.METAINFO["classes"]
COCO_ROWS = 91  # one for each category id
_UNUSED_IDS = [0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83]
COCO_IDS = [row for row in range(COCO_ROWS) if row not in _UNUSED_IDS]


def rename(source: str, weights: Weights, renames: Renames) -> Weights:
    """Apply each pattern in turn to each name. Names that become one must hold one value."""
    renamed: Weights = {}
    for original, tensor in weights.items():
        name = original
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        if name in renamed and not torch.equal(renamed[name], tensor):
            raise InputError(
                f"{source}: {original} differs from the tensor that it should be tied to"
            )
        renamed[name] = tensor
    return renamed


def cut_to_coco_classes(weights: Weights) -> None:
    """Keep the classifier's rows for the 80 used ids, and DETR's for "no object"."""
    weight, bias = weights["bbox_head.fc_cls.weight"], weights["bbox_head.fc_cls.bias"]
    rows = COCO_IDS
    if len(weight) > COCO_ROWS:  # a softmax, in which the unused rows still count
        rows = [*COCO_IDS, COCO_ROWS]
        weights["bbox_head.unused_classes"] = torch.column_stack([weight, bias])[_UNUSED_IDS]
    weights["bbox_head.fc_cls.weight"], weights["bbox_head.fc_cls.bias"] = weight[rows], bias[rows]


def config_for(
    weights: Weights,
    *,
    num_heads: tuple[int, int],
    activation: str,
    dropout: float,
    settings: dict[str, Any],
) -> dict[str, Any]:
    """Our config for `weights`, which have MMDetection's names.

    The arguments are what their shapes don't show. `num_heads` is the encoder's and the decoder's;
    `settings` are dotted paths below ``model``.
    """
    is_dab = "decoder.ref_point_head.layers.0.weight" in weights
    width, backbone_width = weights["neck.convs.0.conv.weight"].shape[:2]
    found = {
        **resnet_settings(weights),
        **(_dab_settings(weights) if is_dab else {}),
        "num_queries": len(weights["query_embedding.weight"]),
        "neck.in_channels": [backbone_width],
        "neck.out_channels": width,
        "positional_encoding.num_feats": width // 2,
        "bbox_head.embed_dims": width,
        "bbox_head.num_classes": len(weights["bbox_head.fc_cls.bias"]) - (0 if is_dab else 1),
    }
    for part, heads in zip(("encoder", "decoder"), num_heads, strict=True):
        attention = dict(embed_dims=width, num_heads=heads, dropout=dropout)
        found[f"{part}.num_layers"] = count_modules(weights, f"{part}.layers")
        found[f"{part}.layer_cfg.self_attn_cfg"] = attention
        found[f"{part}.layer_cfg.ffn_cfg"] = dict(
            embed_dims=width,
            feedforward_channels=len(weights[f"{part}.layers.0.ffn.layers.0.0.bias"]),
            act_cfg=dict(type={"relu": "ReLU", "prelu": "PReLU", "gelu": "GELU"}[activation]),
            ffn_drop=dropout,
        )
    found |= {f"decoder.layer_cfg.cross_attn_cfg.{key}": value for key, value in attention.items()}

    config = read_config("dab_detr_r50" if is_dab else "detr_r50")
    config.merge_from_dict({f"model.{path}": value for path, value in (found | settings).items()})
    return config.to_dict()


def count_modules(weights: Weights, prefix: str) -> int:
    """The number of numbered modules directly below `prefix`."""
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.")
    return len({found[1] for name in weights if (found := pattern.match(name))})


def resnet_settings(weights: Weights) -> dict[str, Any]:
    blocks = tuple(count_modules(weights, f"backbone.layer{stage}") for stage in (1, 2, 3, 4))
    depths = (50, 101, 152) if "backbone.layer1.0.conv3.weight" in weights else (18, 34)
    depth = next((depth for depth in depths if ResNet.arch_settings[depth][1] == blocks), None)
    return {
        "backbone.depth": depth or depths[0],
        "backbone.stage_blocks": None if depth else blocks,
        "backbone.stem_channels": len(weights["backbone.conv1.weight"]),
        "backbone.base_channels": len(weights["backbone.layer1.0.conv1.weight"]),
        "backbone.init_cfg": None,
    }


def _dab_settings(weights: Weights) -> dict[str, Any]:
    if "decoder.query_scale.weight" in weights:
        query_scale_type = "fix_elewise"
    elif len(weights["decoder.query_scale.layers.1.bias"]) == 1:
        query_scale_type = "cond_scalar"
    else:
        query_scale_type = "cond_elewise"
    return {
        "num_patterns": len(weights.get("patterns.weight", ())),
        "decoder.query_dim": weights["query_embedding.weight"].shape[1],
        "decoder.query_scale_type": query_scale_type,
        "decoder.with_modulated_hw_attn": "decoder.ref_anchor_head.layers.0.bias" in weights,
        "decoder.layer_cfg.cross_attn_cfg.keep_query_pos": (
            "decoder.layers.1.cross_attn.qpos_proj.bias" in weights
        ),
        "bbox_head.bbox_embed_diff_each_layer": "bbox_head.fc_reg.0.layers.0.bias" in weights,
    }
