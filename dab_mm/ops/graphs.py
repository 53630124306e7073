"""Running a whole network, which a GPU can do without the host's help."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from dab_mm.ops.backends import operator

Forward = Callable[[Tensor, Tensor | None], tuple[Tensor, ...]]

# What a back end keeps of each model's earlier runs. Deleting an entry frees its memory.
RECORDINGS: WeakKeyDictionary = WeakKeyDictionary()


@operator
def run_network(
    images: Tensor, padding: Tensor | None, forward: Forward, model: nn.Module
) -> tuple[Tensor, ...]:
    """`forward` of `images` [B, 3, H, W] and their `padding` [B, H, W].

    It must be the same method of `model` at each call, and must never wait for the host.
    """
    return forward(images, padding)
