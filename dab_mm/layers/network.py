"""What every whole model shares: the way from images to encoded tokens, and the precision."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from mmdet.models.necks import ChannelMapper
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper
from torch import Tensor, nn

from dab_mm.compat.openmp import keep_teams_whole
from dab_mm.errors import InputError
from dab_mm.layers.deformable_attention import MultiScaleDeformableAttention
from dab_mm.layers.tokens import ImageTokens, Memory, PyramidTokens
from dab_mm.ops.backends import cpu_suits_bfloat16
from dab_mm.ops.transfer import download
from dab_mm.registry import PartConfig, build_part

PRECISIONS = ("fp32", "bf16")


class BaseNetwork(BaseModel):
    """A backbone and a neck, each built from its config.

    Args:
        precision: With ``bf16`` the model runs under autocast. Weights, boxes and losses stay in
            float32.
    """

    def __init__(
        self,
        backbone: PartConfig,
        neck: PartConfig | None,
        precision: str,
        data_preprocessor: PartConfig | nn.Module | None,
        init_cfg: PartConfig | None,
    ) -> None:
        if isinstance(data_preprocessor, Mapping):
            data_preprocessor = build_part(data_preprocessor)
        super().__init__(data_preprocessor=data_preprocessor, init_cfg=init_cfg)
        keep_teams_whole()
        if precision not in PRECISIONS:
            raise InputError(f"precision must be one of {PRECISIONS}, not {precision!r}")
        self.precision = precision
        self.backbone = build_part(backbone)
        self.neck = build_part(neck) if neck else None

    def train_step(self, data: dict, optim_wrapper: OptimWrapper) -> dict[str, Tensor]:
        """Returns the losses on the host. The runner would wait for a GPU to log each of them."""
        losses = super().train_step(data, optim_wrapper)
        return dict(zip(losses, download(*map(Tensor.detach, losses.values())), strict=True))

    def autocast(self, inputs: Tensor) -> AbstractContextManager:
        """The context in which the model runs in its `precision` on the device of `inputs`."""
        if self.precision == "fp32" or (inputs.is_cpu and not cpu_suits_bfloat16()):
            return nullcontext()
        return torch.autocast(inputs.device.type, torch.bfloat16)

    def extract_feat(self, images: Tensor) -> tuple[Tensor, ...]:
        """From `images` [B, 3, H, W] to feature maps [B, D, h, w], the finest first."""
        return self.apply_neck(self.backbone(images))

    def apply_neck(self, maps: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if isinstance(self.neck, ChannelMapper) and len(self.neck.convs) != len(maps):
            raise InputError(
                f"the backbone gives {len(maps)} levels and the neck takes {len(self.neck.convs)}: "
                "make backbone.out_indices and neck.in_channels equally long"
            )
        return self.neck(maps) if self.neck else maps


class Network(BaseNetwork):
    """A `BaseNetwork` with a positional encoding and an encoder.

    An encoder that has `num_levels` reads all the neck's maps. Any other reads only the last.

    Args:
        default_encoder: The encoder's type, if its config names none.
    """

    def __init__(
        self,
        backbone: PartConfig,
        neck: PartConfig | None,
        positional_encoding: PartConfig,
        encoder: PartConfig,
        default_encoder: str,
        precision: str,
        data_preprocessor: PartConfig | nn.Module | None,
        init_cfg: PartConfig | None,
    ) -> None:
        super().__init__(backbone, neck, precision, data_preprocessor, init_cfg)
        self.positional_encoding = build_part(positional_encoding, type="SinePositionalEncoding")
        self.encoder = build_part(encoder, type=default_encoder)
        self.level_embed = None
        if num_levels := getattr(self.encoder, "num_levels", None):
            self.level_embed = nn.Parameter(torch.randn(num_levels, self.encoder.embed_dims))

    def encode(self, images: Tensor, padding: Tensor | None) -> Any:
        """Encode `images` [B, 3, H, W], whose `padding` [B, H, W] is True outside each image.

        Returns `PyramidTokens` if the encoder reads several levels, and else `ImageTokens`.
        """
        maps = self.extract_feat(images)
        tokens: Memory
        if self.level_embed is None:
            last_map = maps[-1].to(images.dtype)
            tokens = ImageTokens.from_map(last_map, padding, self.positional_encoding)
        else:
            if len(maps) != len(self.level_embed):
                raise InputError(
                    f"the encoder's attention has num_levels={len(self.level_embed)}, and the "
                    f"neck gives {len(maps)} levels"
                )
            levels = [level.to(images.dtype) for level in maps]
            tokens = PyramidTokens.from_maps(
                levels, padding, self.positional_encoding, self.level_embed
            )
        return self.encoder(tokens)


def init_transformer_weights(*modules: nn.Module) -> None:
    """Give every matrix Xavier's initialisation, except in deformable attention."""
    for module in modules:
        for parameter in module.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)
        for part in module.modules():
            if isinstance(part, MultiScaleDeformableAttention):
                part.reset_parameters()
