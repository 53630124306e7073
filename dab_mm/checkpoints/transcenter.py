"""The checkpoints of TransCenter's authors, for their first version."""

from typing import Any

from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.foreign import PYRAMID_NECK, count_modules, rename, resnet_settings
from dab_mm.config_files import read_config
from dab_mm.weights import Weights

_NEVER_READ = ("transformer.level_embed_decoder", "transformer.curr_pre_norm")
_DECODER_LAYER = r"^decoder\.layers\.(\d+)\."
_DETECTION, _TRACKING = (rf"decoder.{name}.layers.\1." for name in ("detection", "tracking"))
_RENAMES = [
    (r"^backbone\.0\.body\.", "backbone."),
    *PYRAMID_NECK,
    (r"^transformer\.linear", "detection_queries.linear"),
    (r"^transformer\.norm2\.", "detection_queries.norm."),
    (r"^transformer\.curr_pre\.", "tracking_queries.linear."),
    (r"^transformer\.", ""),
    (_DECODER_LAYER + r"self_attn\.", _TRACKING + "cross_attn."),
    (_DECODER_LAYER + r"norm2\.", _TRACKING + "norm1."),
    (_DECODER_LAYER + "pre_", _TRACKING),
    (_DECODER_LAYER, _DETECTION),
    (r"\.linear1\.", ".ffn.layers.0.0."),
    (r"\.linear2\.", ".ffn.layers.1."),
    (r"\.norm1\.", ".norms.0."),
    (r"\.norm[23]\.", ".norms.1."),
    (r"^ida_up\.0\.", "detection_fusion."),
    (r"^ida_up\.1\.", "tracking_fusion."),
    (r"\.node_0\.", ".output_block."),
    *((rf"\.node_{index + 1}\.", f".blocks.{index}.") for index in range(3)),
    (r"\.actf\.0\.", ".norm."),
    (r"\.conv_offset_mask\.", ".conv_offset."),
    (r"^hm\.", "bbox_head.heatmap."),
    (r"^reg\.", "bbox_head.box.subcell_offset."),
    (r"^ct_offset\.", "bbox_head.box.box_offset."),
    (r"^wh\.", "bbox_head.box.size."),
    (r"^tracking\.", "bbox_head.displacement."),
    (r"^(bbox_head\..*)\.0\.", r"\1.hidden."),
    (r"^(bbox_head\..*)\.2\.", r"\1.output."),
]


def read(source: str, weights: Weights, args: dict[str, Any] | None) -> Checkpoint:
    """Without `args`, the training script's options, the released models' are assumed."""
    used = {name: tensor for name, tensor in weights.items() if not name.startswith(_NEVER_READ)}
    weights, args = rename(source, used, _RENAMES), args or {}
    num_classes = len(weights["bbox_head.heatmap.output.bias"])
    settings = {
        **resnet_settings(weights),
        "backbone.dc5": args.get("dilation", False),
        "encoder.num_layers": count_modules(weights, "encoder.layers"),
        "decoder.num_layers": count_modules(weights, "decoder.detection.layers"),
        "bbox_head.num_classes": num_classes,
    }
    for attention, points in (
        ("encoder.layer_cfg.self_attn_cfg", "enc_n_points"),
        ("decoder.layer_cfg.cross_attn_cfg", "dec_n_points"),
    ):
        settings[f"{attention}.num_heads"] = args.get("nheads", 8)
        settings[f"{attention}.num_points"] = args.get(points, 4)
    benchmark = "mot20" if args.get("dataset_file") == "mot20" else "mot17"
    config = read_config(f"transcenter_r50_{benchmark}")
    config.merge_from_dict({f"model.{path}": value for path, value in settings.items()})
    return Checkpoint(source, weights, config.to_dict(), ("person",) if num_classes == 1 else None)
