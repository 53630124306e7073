"""The back end for any CUDA device. The other two add deformable operators to it."""

from dab_mm.ops.cuda.graphs import run_network
from dab_mm.ops.cuda.resnet import resnet_features

__all__ = ["resnet_features", "run_network"]
