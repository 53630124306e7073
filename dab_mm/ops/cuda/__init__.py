"""The faster forms on a GPU: CUDA graphs, cuDNN, our Triton kernel, and compiled mmcv."""
