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
_CLASSIFIER = "bbox_head.fc_cls."
_BRANCHES = "bbox_head.cls_branches"
COCO_ROWS = 91  # one for each category id
_UNUSED_IDS = [0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83]
COCO_IDS = [row for row in range(COCO_ROWS) if row not in _UNUSED_IDS]

# The three layers of the box MLP, by the names that MMDetection gives them in two of the models.
PLAIN_BOX_MLP = [
    (r"^bbox_head\.fc_reg\.layers\.0\.", "bbox_head.reg_ffn.layers.0.0."),
    (r"^bbox_head\.fc_reg\.layers\.1\.", "bbox_head.reg_ffn.layers.1."),
    (r"^bbox_head\.fc_reg\.layers\.2\.", "bbox_head.fc_reg."),
]
# Deformable DETR's projections of its levels.
LEVEL_PROJECTIONS = [
    (r"^input_proj\.(\d)\.0\.", r"neck.convs.\1.conv."),
    (r"^input_proj\.(\d)\.1\.", r"neck.convs.\1.gn."),
]
PYRAMID_NECK = [*LEVEL_PROJECTIONS, (r"^neck\.convs\.3\.", "neck.extra_convs.0.")]  # of four levels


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


def classifier_rows(weights: Weights) -> int:
    for name, tensor in weights.items():
        if name.startswith((_CLASSIFIER, _BRANCHES)):
            return len(tensor)
    raise KeyError(f"{_CLASSIFIER}weight")


def is_objectness(name: str, weights: Weights) -> bool:
    """Whether this tensor is of the classifier with which a two-stage Deformable DETR ranks its
    proposals. Its first row stands for any object, and its others for nothing.
    """
    if "pos_trans_fc.weight" not in weights:
        return False
    return name.startswith(f"{_BRANCHES}.{count_modules(weights, _BRANCHES) - 1}.")


def cut_to_coco_classes(weights: Weights) -> None:
    """Keep each classifier's rows for the 80 used ids, and DETR's for "no object"."""
    rows = COCO_IDS
    if classifier_rows(weights) > COCO_ROWS:  # a softmax, in which the unused rows still count
        rows = [*COCO_IDS, COCO_ROWS]
        classifier = [weights[f"{_CLASSIFIER}{name}"] for name in ("weight", "bias")]
        weights["bbox_head.unused_classes"] = torch.column_stack(classifier)[_UNUSED_IDS]
    for name, tensor in weights.items():
        if name.startswith((_CLASSIFIER, _BRANCHES)):
            weights[name] = tensor[: len(rows)] if is_objectness(name, weights) else tensor[rows]


def config_for(
    family: str,
    weights: Weights,
    *,
    num_heads: tuple[int, int],
    activation: str,
    dropout: float,
    settings: dict[str, Any],
) -> dict[str, Any]:
    """Our config ``FAMILY_r50``, fitted to `weights`, which have MMDetection's names.

    The arguments are what their shapes don't show. `num_heads` is the encoder's and the decoder's;
    `settings` are dotted paths below ``model``.
    """
    width = len(weights["neck.convs.0.conv.weight"])
    projections = [f"neck.convs.{index}" for index in range(count_modules(weights, "neck.convs"))]
    found = {
        **resnet_settings(weights),
        "neck.in_channels": [weights[f"{name}.conv.weight"].shape[1] for name in projections],
        "neck.out_channels": width,
        "positional_encoding.num_feats": width // 2,
        "bbox_head.embed_dims": width,
        "bbox_head.num_classes": classifier_rows(weights) - (family == "detr"),
    }
    if "num_queries" not in settings:
        found["num_queries"] = len(weights["query_embedding.weight"])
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
    found["decoder.layer_cfg.cross_attn_cfg"] = attention

    config = read_config(f"{family}_r50")
    for changes in (found, _dab_settings(weights) if family == "dab_detr" else {}, settings):
        config.merge_from_dict({f"model.{path}": value for path, value in changes.items()})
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
