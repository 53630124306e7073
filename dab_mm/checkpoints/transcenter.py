"""The checkpoints of TransCenter's authors, for versions 1 and 2 and for Lite."""

from typing import Any

from mmdet.models.backbones.pvt import pvt_convert
from mmengine import Config

from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.foreign import (
    LEVEL_PROJECTIONS,
    PYRAMID_NECK,
    count_modules,
    rename,
    resnet_settings,
)
from dab_mm.config_files import read_config
from dab_mm.data.config_parts import STAGES, change_sizes, inference_size
from dab_mm.weights import Weights

_NEVER_READ = ("transformer.level_embed_decoder", "transformer.curr_pre_norm")
_PVT = "transformer.pvt_encoder."
_DECODER_LAYER = r"^decoder\.layers\.(\d+)\."
_DETECTION, _TRACKING = (rf"decoder.{name}.layers.\1." for name in ("detection", "tracking"))
_SHARED_RENAMES = [
    (r"\.linear1\.", ".ffn.layers.0.0."),
    (r"\.linear2\.", ".ffn.layers.1."),
    (r"\.norm1\.", ".norms.0."),
    (r"\.norm[23]\.", ".norms.1."),
    (r"\.node_0\.", ".output_block."),
    *((rf"\.node_{index + 1}\.", f".blocks.{index}.") for index in range(3)),
    (r"\.actf\.0\.", ".norm."),
    (r"\.conv_offset_mask\.", ".conv_offset."),
    (r"^hm\.", "bbox_head.heatmap."),
    (r"^reg\.", "bbox_head.box.subcell_offset."),
    (r"^ct_offset\.", "bbox_head.box.box_offset."),
    (r"^wh\.", "bbox_head.box.size."),
    (r"^(bbox_head\..*)\.0\.", r"\1.hidden."),
    (r"^(bbox_head\..*)\.2\.", r"\1.output."),
]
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
    (r"^ida_up\.0\.", "detection_fusion."),
    (r"^ida_up\.1\.", "tracking_fusion."),
    (r"^tracking\.", "bbox_head.displacement."),
    *_SHARED_RENAMES,
]
_V2_RENAMES = [
    (r"^transformer\.linear", "tracking_queries.linear"),
    (r"^transformer\.norm2\.", "tracking_queries.norm."),
    (r"^transformer\.", ""),
    *LEVEL_PROJECTIONS,
    (r"\.self_attn\.", ".self_attn.attn."),
    (r"\.norm2\.", ".self_attn_norm."),
    (r"\.pre_", "."),
    (r"^ida_up\.", "fusion."),
    (r"^ct_offset_reg_wh\.", "bbox_head.box.shared."),
    (r"^ida_up_tracking\.0\.0\.", "displacement_head.query_proj."),
    (r"^ida_up_tracking\.1\.0\.", "displacement_head.previous_proj."),
    (r"^tracking\.0\.", "displacement_head.hidden."),
    (r"^tracking\.2\.", "displacement_head.output."),
    *_SHARED_RENAMES,
]


def read(source: str, weights: Weights, args: dict[str, Any] | None) -> Checkpoint:
    """Without `args`, the training script's options, the released models' are assumed."""
    used = {name: tensor for name, tensor in weights.items() if not name.startswith(_NEVER_READ)}
    weights, args = rename(source, used, _RENAMES), args or {}
    settings = {
        **resnet_settings(weights),
        "backbone.dc5": args.get("dilation", False),
        "encoder.num_layers": count_modules(weights, "encoder.layers"),
        "decoder.num_layers": count_modules(weights, "decoder.detection.layers"),
    }
    for attention, points in (
        ("encoder.layer_cfg.self_attn_cfg", "enc_n_points"),
        ("decoder.layer_cfg.cross_attn_cfg", "dec_n_points"),
    ):
        settings[f"{attention}.num_heads"] = args.get("nheads", 8)
        settings[f"{attention}.num_points"] = args.get(points, 4)
    return _checkpoint(source, weights, _config("r50", args), settings)


def read_v2(source: str, weights: Weights, args: dict[str, Any] | None) -> Checkpoint:
    """Only the input's size and the benchmark are taken from `args`. The tensors tell the rest."""
    encoder = {name.removeprefix(_PVT): x for name, x in weights.items() if name.startswith(_PVT)}
    others = {name: x for name, x in weights.items() if not name.startswith(_PVT)}
    weights, args = rename(source, others, _V2_RENAMES), args or {}
    weights |= {f"backbone.{name}": tensor for name, tensor in pvt_convert(encoder).items()}
    is_lite = "bbox_head.box.shared.output.bias" in weights
    if is_lite:  # their rows are the box offset, the size and the sub-cell offset: ours start there
        for name in ("bbox_head.box.shared.output.weight", "bbox_head.box.shared.output.bias"):
            weights[name] = weights[name].roll(2, 0)

    config = _config("lite" if is_lite else "v2", args)
    if "input_h" in args and (released_size := inference_size(config)):
        loaders = [config[f"{stage}_dataloader"] for stage in STAGES]
        change_sizes(loaders, released_size, (args["input_w"], args["input_h"]))
    attention = config.model.decoder.layer_cfg.cross_attn_cfg
    num_samples = len(weights["decoder.layers.0.cross_attn.attention_weights.bias"])
    settings = {
        **_pvt_settings(weights),
        "decoder.num_layers": count_modules(weights, "decoder.layers"),
        "decoder.layer_cfg.cross_attn_cfg.num_points": (
            num_samples // (attention.num_heads * attention.num_levels)
        ),
    }
    return _checkpoint(source, weights, config, settings)


def _pvt_settings(weights: Weights) -> dict[str, Any]:
    """In every released PVTv2, all heads are as wide as the first stage."""
    stages = [f"backbone.layers.{index}" for index in range(4)]
    widths = [len(weights[f"{stage}.2.bias"]) for stage in stages]
    return {
        "backbone.embed_dims": widths[0],
        "backbone.num_heads": [width // widths[0] for width in widths],
        "backbone.num_layers": [count_modules(weights, f"{stage}.1") for stage in stages],
        "backbone.mlp_ratios": [
            len(weights[f"{stage}.1.0.ffn.layers.0.bias"]) // width
            for stage, width in zip(stages, widths, strict=True)
        ],
        "backbone.init_cfg": None,
        "neck.in_channels": widths,
    }


def _config(version: str, args: dict[str, Any]) -> Config:
    benchmark = "mot20" if args.get("dataset_file") == "mot20" else "mot17"
    return read_config(f"transcenter_{version}_{benchmark}")


def _checkpoint(
    source: str, weights: Weights, config: Config, settings: dict[str, Any]
) -> Checkpoint:
    """`settings` are changes to `config`, as dotted paths below ``model``."""
    num_classes = len(weights["bbox_head.heatmap.output.bias"])
    settings = {**settings, "bbox_head.num_classes": num_classes}
    config.merge_from_dict({f"model.{path}": value for path, value in settings.items()})
    return Checkpoint(source, weights, config.to_dict(), ("person",) if num_classes == 1 else None)
