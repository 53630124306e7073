"""The faster forms on a GPU: a folded ResNet, our Triton kernel, and compiled mmcv."""
