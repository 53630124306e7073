"""The four DETRs as transformers 4 and 5 save them, and backbones from there or from timm."""

import re
from pathlib import Path
from typing import Any

import torch

from dab_mm.checkpoints import deformable_detr
from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.foreign import (
    COCO_CLASSES,
    COCO_IDS,
    COCO_ROWS,
    PLAIN_BOX_MLP,
    classifier_rows,
    config_for,
    cut_to_coco_classes,
    rename,
)
from dab_mm.checkpoints.image_processor import follow_processor
from dab_mm.checkpoints.sources import PROCESSOR_FILES, read_settings
from dab_mm.errors import InputError
from dab_mm.weights import Weights

_RESNET = [
    (
        r"^(\w*detr\.)?(model\.)?backbone\.(conv_encoder\.)?model\.(_backbone\.)?|^resnet\.",
        "backbone.",
    ),
    (r"\.embedder\.embedder\.", ".layer.0."),
    *((rf"\.encoder\.stages\.{index}\.layers\.", f".layer{index + 1}.") for index in range(4)),
    *((rf"\.layer\.{index}\.convolution\.", f".conv{index + 1}.") for index in range(3)),
    *((rf"\.layer\.{index}\.normalization\.", f".bn{index + 1}.") for index in range(3)),
    (r"\.shortcut\.convolution\.", ".downsample.0."),
    (r"\.shortcut\.normalization\.", ".downsample.1."),
]
_DINOV2 = [
    (r"^embeddings\.patch_embeddings\.projection\.", "patch_embed."),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer\.", "layers."),
    (r"\.attention\.output\.dense\.", ".out_proj."),
    (r"\.(attention\.attention|mlp)\.", "."),
    (r"\.layer_(scale\d)\.lambda1", r".\1"),
    (r"^layernorm\.", "norm."),
]
_SHARED = [
    *_RESNET,
    (r"^model\.", ""),
    (r"^input_projection\.", "neck.convs.0.conv."),
    (r"^query_(position|refpoint)_embeddings\.", "query_embedding."),
    (r"^(class_labels_classifier|class_embed)\.", "bbox_head.fc_cls."),
    (r"^(bbox_predictor|decoder\.bbox_embed)\.", "bbox_head.fc_reg."),
    (r"^decoder\.layernorm\.", "decoder.post_norm."),
    (r"\.mlp\.", "."),
    (r"\.fc1\.", ".ffn.layers.0.0."),
    (r"\.activation_fn\.", ".ffn.layers.0.1."),
    (r"\.fc2\.", ".ffn.layers.1."),
    (r"\.(self_attn\.)?self_attn_layer_norm\.", ".norms.0."),
    (r"\.(encoder_attn|cross_attn\.cross_attn)_layer_norm\.", ".norms.1."),
    (r"^(encoder.*)\.final_layer_norm\.", r"\1.norms.1."),
    (r"\.final_layer_norm\.", ".norms.2."),
    (r"\.encoder_attn\.", ".cross_attn."),
    (r"_attn\.o(ut)?_proj\.", "_attn.attn.out_proj."),
]
_RENAMES = {
    "detr": [*_SHARED, *PLAIN_BOX_MLP],
    "conditional_detr": [
        *_SHARED,
        *PLAIN_BOX_MLP,
        (r"^(decoder\..*_attn)\.attn\.", r"\1."),
        (r"\.sa_", ".self_attn."),
        (r"\.ca_", ".cross_attn."),
        (r"\.(q|k)_(content|pos)_", r".\1\2_"),
    ],
    "dab-detr": [
        *_SHARED,
        (r"\.(self|cross)_attn\.output_proj\.", ".out_proj."),
        (r"\.(self|cross)_attn_(q|k)(?:uery|ey)_", r".\2"),
        (r"\.(self|cross)_attn_value_", ".v_"),
    ],
    "deformable_detr": [*_SHARED, *deformable_detr.RENAMES],
}


def read(source: str, weights: Weights, folder: Path) -> Checkpoint:
    settings = read_settings(folder / "config.json")
    model_type = settings.get("model_type") or "timm"
    if reason := _why_no_detector(model_type, weights):  # its backbone may still serve
        renames = _DINOV2 if model_type == "dinov2" else _RESNET
        return Checkpoint(source, rename(source, weights, renames), why_no_config=reason)
    weights = _join_projections(rename(source, weights, _RENAMES[model_type]))
    found = _backbone_settings(source, settings)
    if model_type == "deformable_detr":
        weights = deformable_detr.complete(source, weights, settings)
        found |= deformable_detr.model_settings(weights, settings)

    num_rows = classifier_rows(weights) - (model_type == "detr")
    labels = settings.get("id2label") or {}
    names = [labels.get(str(row), f"LABEL_{row}") for row in range(num_rows)]
    unnamed = all(name.startswith("LABEL_") for name in names)
    classes = None if unnamed else tuple(names)
    if num_rows == COCO_ROWS and (unnamed or tuple(names[i] for i in COCO_IDS) == COCO_CLASSES):
        cut_to_coco_classes(weights)
        classes = COCO_CLASSES

    if model_type == "dab-detr":
        temperatures = settings["temperature_height"], settings["temperature_width"]
        found["positional_encoding.temperature"] = temperatures
        found["with_random_refpoints"] = settings["random_refpoints_xy"]
        if scale := settings.get("sine_position_embedding_scale"):
            found["positional_encoding.scale"] = scale
    config = config_for(
        model_type.replace("-", "_"),
        weights,
        num_heads=(settings["encoder_attention_heads"], settings["decoder_attention_heads"]),
        activation=settings["activation_function"],
        dropout=settings["dropout"],
        settings=found,
    )
    processor = _processor_settings(folder)
    try:
        follow_processor(config, processor)
    except (TypeError, ValueError) as error:
        reason = f"its image processor can't be reproduced, because {error}"
        return Checkpoint(source, weights, None, classes, why_no_config=reason)
    return Checkpoint(source, weights, config, classes)


def _why_no_detector(model_type: str, weights: Weights) -> str | None:
    if model_type not in _RENAMES:
        return f"it is a {model_type} model, not DETR, Conditional, Deformable or DAB-DETR"
    if any(name.startswith("mask_head.") for name in weights):
        return "it is a segmentation model, of which only the backbone can be used"
    if not any(re.search(r"\b(class_labels_classifier|class_embed)\.", name) for name in weights):
        return "it has no classifier, so only its backbone can be used"
    return None


def _processor_settings(folder: Path) -> dict[str, Any]:
    """As in transformers, those nested in a whole processor's file come first."""
    whole, alone = (folder / name for name in PROCESSOR_FILES)
    nested = read_settings(whole).get("image_processor") if whole.exists() else None
    if isinstance(nested, dict):
        return nested
    return read_settings(alone) if alone.exists() else {}


def _join_projections(weights: Weights) -> Weights:
    """PyTorch's attention keeps the query, key and value projections in one tensor."""
    for name in list(weights):
        if found := re.fullmatch(r"(.*)\.q_proj\.(weight|bias)", name):
            attention, kind = found.groups()
            parts = [weights.pop(f"{attention}.{letter}_proj.{kind}") for letter in "qkv"]
            weights[f"{attention}.attn.in_proj_{kind}"] = torch.cat(parts)
    return weights


def _backbone_settings(source: str, settings: dict[str, Any]) -> dict[str, Any]:
    backbone = settings.get("backbone_config") or {}
    if backbone.get("model_type") == "resnet":  # transformers' own, which ignores `dilation`
        strides = (2 if backbone.get("downsample_in_first_stage") else 1, 2, 2, 2)
        style = "caffe" if backbone.get("downsample_in_bottleneck") else "pytorch"
        return {"backbone.strides": strides, "backbone.style": style}
    name = backbone.get("backbone") or settings.get("backbone") or backbone.get("model_type")
    if not re.fullmatch(r"(microsoft/|timm/|tv_)?resnet-?\d+(\..*)?", name or "resnet50"):
        raise InputError(f"{source}: its backbone is {name}, and only plain ResNets are read")
    dilated = backbone.get("output_stride") == 16 if backbone else settings.get("dilation")
    return {"backbone.dc5": bool(dilated)}
