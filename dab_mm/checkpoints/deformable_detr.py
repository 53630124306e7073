"""What transformers' Deformable DETR needs beyond the other DETRs: branches, and levels."""

import re
from typing import Any

from dab_mm.checkpoints.foreign import LEVEL_PROJECTIONS, Renames, count_modules, rename
from dab_mm.weights import Weights

# These follow the renames that all of transformers' DETRs share.
RENAMES: Renames = [
    *LEVEL_PROJECTIONS,
    (r"^reference_points\.", "reference_points_fc."),
    (r"^enc_output\.", "memory_trans_fc."),
    (r"^enc_output_norm\.", "memory_trans_norm."),
    (r"^pos_trans\.", "pos_trans_fc."),
    (r"^(bbox_head\.fc_cls|decoder\.class_embed)\.", "bbox_head.cls_branches."),
    (r"^(bbox_head\.fc_reg|bbox_embed)\.", "bbox_head.reg_branches."),
    *((rf"(reg_branches\.\d+)\.layers\.{index}\.", rf"\1.{2 * index}.") for index in range(3)),
]


def complete(source: str, weights: Weights, settings: dict[str, Any]) -> Weights:
    """Give the renamed `weights` every branch, and the neck's strided levels their names."""
    if not settings["with_box_refine"]:
        weights = rename(source, weights, [(r"_branches\.\d+\.", "_branches.0.")])
    num_branches = count_modules(weights, "decoder.layers") + settings["two_stage"]
    for name in [name for name in weights if "_branches.0." in name]:
        for index in range(1, num_branches):  # a file holds tied branches only once
            weights.setdefault(re.sub(r"(?<=_branches\.)0", str(index), name), weights[name])

    levels = range(count_modules(weights, "neck.convs"))
    strided = [level for level in levels if weights[f"neck.convs.{level}.conv.weight"].shape[2] > 1]
    extras = [
        (rf"^neck\.convs\.{level}\.", f"neck.extra_convs.{index}.")
        for index, level in enumerate(strided)
    ]
    return rename(source, weights, extras)


def model_settings(weights: Weights, settings: dict[str, Any]) -> dict[str, Any]:
    """From the folder's config.json to dotted paths below ``model``."""
    num_levels = len(weights["level_embed"])
    found = {
        "with_box_refine": settings["with_box_refine"],
        "as_two_stage": settings["two_stage"],
        "backbone.out_indices": _stages_read(weights),
        "neck.num_outs": num_levels,
        "neck.bias": True,
        "encoder.layer_cfg.self_attn_cfg.num_levels": num_levels,
        "encoder.layer_cfg.self_attn_cfg.num_points": settings["encoder_n_points"],
        "decoder.layer_cfg.cross_attn_cfg.num_levels": num_levels,
        "decoder.layer_cfg.cross_attn_cfg.num_points": settings["decoder_n_points"],
    }
    if settings["two_stage"]:
        found["num_queries"] = settings["two_stage_num_proposals"]
    return found


def _stages_read(weights: Weights) -> tuple[int, ...]:
    """The ResNet's stages that the neck reads, told by their widths."""
    last_conv = "conv3" if "backbone.layer1.0.conv3.weight" in weights else "conv2"
    widths = [len(weights[f"backbone.layer{stage}.0.{last_conv}.weight"]) for stage in (1, 2, 3, 4)]
    levels = range(count_modules(weights, "neck.convs"))
    read = {weights[f"neck.convs.{level}.conv.weight"].shape[1] for level in levels}
    return tuple(index for index, width in enumerate(widths) if width in read)
