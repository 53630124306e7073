"""Releasing the memory that the CPU's kernels keep between calls."""

import sys


def empty_cache() -> None:
    """Release the CPU memory that is kept for reuse, as `torch.cuda.empty_cache` does for a GPU.

    Tensors that are still in use are not affected. The next call of a model allocates anew.
    """
    # If the kernels were never imported, they hold nothing.
    memory = sys.modules.get("dab_mm.ops.cpu.memory")
    if memory is not None:
        memory.empty_cache()
