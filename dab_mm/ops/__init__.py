"""The operators that layers call.

The body of each is plain PyTorch, and is its definition. `backends.operator` runs a faster form
from `cpu/` or `cuda/` in its place where there is one. Shapes have the letters of `dab_mm.layers`.
"""

from dab_mm.compat.onednn_cache import forget_descriptions

forget_descriptions()
