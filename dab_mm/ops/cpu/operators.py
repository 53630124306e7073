"""The back end for x86 CPUs: the operators that have a faster form here."""

from functools import partial

from dab_mm.compat.openmp import keep_teams_whole
from dab_mm.ops.cpu import gather_kernel
from dab_mm.ops.cpu.attention import attend
from dab_mm.ops.cpu.convolution import conv_group_norm, hidden_conv, narrow_conv
from dab_mm.ops.cpu.deformable import project_samples
from dab_mm.ops.cpu.dropout import dropout
from dab_mm.ops.cpu.linear import hidden_layer, linear
from dab_mm.ops.cpu.recycling import float_zeros, norm_relu, upsample
from dab_mm.ops.cpu.resnet import resnet_features
from dab_mm.ops.gather_autograd import sum_samples_on

__all__ = [
    "attend",
    "conv_group_norm",
    "dropout",
    "float_zeros",
    "hidden_conv",
    "hidden_layer",
    "linear",
    "narrow_conv",
    "norm_relu",
    "project_samples",
    "resnet_features",
    "sum_samples",
    "upsample",
]

sum_samples = partial(sum_samples_on, gather_kernel)

keep_teams_whole()
