"""The back end of our Triton kernel."""

from functools import partial

from dab_mm.ops.cuda import gather_kernel
from dab_mm.ops.gather_autograd import sum_samples_on

sum_samples = partial(sum_samples_on, gather_kernel)
