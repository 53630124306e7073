"""The checkpoints of the authors of DAB-DETR, DAB-Deformable-DETR and Conditional DETR."""

from typing import Any

from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.foreign import (
    COCO_CLASSES,
    COCO_ROWS,
    PLAIN_BOX_MLP,
    PYRAMID_NECK,
    classifier_rows,
    config_for,
    cut_to_coco_classes,
    rename,
)
from dab_mm.weights import Weights

_SHARED = [
    (r"^backbone\.0\.body\.", "backbone."),
    (r"^input_proj\.", "neck.convs.0.conv."),
    (r"^(refpoint|query)_embed\.", "query_embedding."),
    (r"^class_embed\.", "bbox_head.fc_cls."),
    (r"^(transformer\.decoder\.)?bbox_embed\.", "bbox_head.fc_reg."),
    (r"^transformer\.", ""),
    (r"\.linear1\.", ".ffn.layers.0.0."),
    (r"\.activation\.", ".ffn.layers.0.1."),
    (r"\.linear2\.", ".ffn.layers.1."),
    (r"\.norm1\.", ".norms.0."),
    (r"\.norm2\.", ".norms.1."),
    (r"\.norm3\.", ".norms.2."),
    (r"^decoder\.norm\.", "decoder.post_norm."),
]
_CONDITIONAL_ATTENTION = [
    (r"^(encoder\.layers\.\d+\.self_attn)\.", r"\1.attn."),
    (r"\.sa_", ".self_attn."),
    (r"\.ca_", ".cross_attn."),
]
_RENAMES = {
    "dab_detr": [*_SHARED, *_CONDITIONAL_ATTENTION],
    "conditional_detr": [*_SHARED, *_CONDITIONAL_ATTENTION, *PLAIN_BOX_MLP],
    "dab_deformable_detr": [
        *PYRAMID_NECK,
        (r"^tgt_embed\.", "content_embedding."),
        (r"(\.decoder\.layers\.\d+)\.norm1\.", r"\1.norms.1."),
        (r"(\.decoder\.layers\.\d+)\.norm2\.", r"\1.norms.0."),
        (r"(\.decoder\.layers\.\d+\.self_attn)\.", r"\1.attn."),
        *_SHARED,
    ],
}


def read(source: str, weights: Weights, args: dict[str, Any] | None) -> Checkpoint:
    """`args` are the training script's options, which some files have been stripped of."""
    family = "conditional_detr" if "query_embed.weight" in weights else "dab_detr"
    if "transformer.level_embed" in weights:
        family = "dab_deformable_detr"
    checkpoint = Checkpoint(source, rename(source, weights, _RENAMES[family]))
    if classifier_rows(checkpoint.weights) == COCO_ROWS:
        cut_to_coco_classes(checkpoint.weights)
        checkpoint.classes = COCO_CLASSES
    if not args:
        checkpoint.why_no_config = (
            "it stores no options, and its tensors don't show whether the backbone is DC5"
        )
        return checkpoint
    checkpoint.config = config_for(
        family,
        checkpoint.weights,
        num_heads=(args["nheads"], args["nheads"]),
        # The deformable model stores an activation and temperatures, but ignores them.
        activation=args["transformer_activation"] if family == "dab_detr" else "relu",
        dropout=args["dropout"],
        settings=_settings(family, weights, args),
    )
    return checkpoint


def _settings(family: str, weights: Weights, args: dict[str, Any]) -> dict[str, Any]:
    settings = {
        "backbone.dc5": args["dilation"],
        "bbox_head.aux_loss": args.get("aux_loss", True),
    }
    if family == "conditional_detr":
        return settings
    # The decoder holds the box MLP only when it moves the anchors.
    iter_update = any(name.startswith("transformer.decoder.bbox_embed.") for name in weights)
    settings |= {
        "decoder.iter_update": iter_update,
        "with_random_refpoints": args.get("random_refpoints_xy", False),
        "test_cfg.max_per_img": args.get("num_select", 300),
    }
    if family == "dab_detr":
        temperatures = args["pe_temperatureH"], args["pe_temperatureW"]
        return {**settings, "positional_encoding.temperature": temperatures}
    return settings | {
        "encoder.layer_cfg.self_attn_cfg.num_points": args["enc_n_points"],
        "decoder.layer_cfg.cross_attn_cfg.num_points": args["dec_n_points"],
    }
