"""Starting a backbone from pretrained weights."""

from mmdet.models.backbones.pvt import pvt_convert
from mmengine.logging import print_log
from torch import nn

from dab_mm.checkpoints.checkpoint import misfit_error
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.registry import WEIGHT_INITIALIZERS
from dab_mm.weights import misfits, shapes_of


@WEIGHT_INITIALIZERS.register_module()
class PretrainedBackbone:
    """Like mmengine's `Pretrained`, from any checkpoint that we read, a detector's or a
    classifier's. It stops unless the whole backbone is there.
    """

    def __init__(
        self, checkpoint: str, prefix: str = "backbone", map_location: str = "cpu"
    ) -> None:
        self.source = checkpoint
        self.prefix = prefix.removesuffix(".") + "."

    def __call__(self, backbone: nn.Module) -> None:
        stored = read_checkpoint(self.source).weights
        if "patch_embed1.proj.weight" in stored:  # as PVT's authors name it
            stored = pvt_convert(stored)
        weights = {
            name: tensor
            for name in backbone.state_dict()
            if (tensor := stored.get(self.prefix + name, stored.get(name))) is not None
        }
        if faults := misfits(backbone, shapes_of(weights)):
            raise misfit_error(self.source, faults)
        backbone.load_state_dict(weights, strict=False)
        print_log(f"The backbone starts from {self.source}", "current")
