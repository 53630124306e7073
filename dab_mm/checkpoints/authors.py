"""The checkpoints of DAB-DETR's authors (IDEA-Research/DAB-DETR)."""

from typing import Any

from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.foreign import (
    COCO_CLASSES,
    COCO_ROWS,
    config_for,
    cut_to_coco_classes,
    rename,
)
from dab_mm.weights import Weights

_RENAMES = [
    (r"^backbone\.0\.body\.", "backbone."),
    (r"^input_proj\.", "neck.convs.0.conv."),
    (r"^refpoint_embed\.", "query_embedding."),
    (r"^class_embed\.", "bbox_head.fc_cls."),
    (r"^(transformer\.decoder\.)?bbox_embed\.", "bbox_head.fc_reg."),
    (r"^transformer\.", ""),
    (r"^(encoder\.layers\.\d+\.self_attn)\.", r"\1.attn."),
    (r"\.sa_", ".self_attn."),
    (r"\.ca_", ".cross_attn."),
    (r"\.linear1\.", ".ffn.layers.0.0."),
    (r"\.activation\.", ".ffn.layers.0.1."),
    (r"\.linear2\.", ".ffn.layers.1."),
    (r"\.norm1\.", ".norms.0."),
    (r"\.norm2\.", ".norms.1."),
    (r"\.norm3\.", ".norms.2."),
    (r"^decoder\.norm\.", "decoder.post_norm."),
]


def read(source: str, weights: Weights, args: dict[str, Any] | None) -> Checkpoint:
    """`args` are the training script's options, which some files have been stripped of."""
    # The decoder holds the box MLP only when it moves the anchors.
    iter_update = any(name.startswith("transformer.decoder.bbox_embed.") for name in weights)
    checkpoint = Checkpoint(source, rename(source, weights, _RENAMES))
    if len(weights["class_embed.bias"]) == COCO_ROWS:
        cut_to_coco_classes(checkpoint.weights)
        checkpoint.classes = COCO_CLASSES
    if not args:
        checkpoint.why_no_config = (
            "it stores no options, and its tensors don't show whether the backbone is DC5"
        )
        return checkpoint
    checkpoint.config = config_for(
        checkpoint.weights,
        num_heads=(args["nheads"], args["nheads"]),
        activation=args["transformer_activation"],
        dropout=args["dropout"],
        settings={
            "backbone.dc5": args["dilation"],
            "positional_encoding.temperature": (args["pe_temperatureH"], args["pe_temperatureW"]),
            "decoder.iter_update": iter_update,
            "with_random_refpoints": args.get("random_refpoints_xy", False),
            "bbox_head.aux_loss": args.get("aux_loss", True),
            "test_cfg.max_per_img": args.get("num_select", 300),
        },
    )
    return checkpoint
