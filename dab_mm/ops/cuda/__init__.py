"""The deformable operators on a GPU: our Triton kernel, and those that mmcv was compiled with."""
