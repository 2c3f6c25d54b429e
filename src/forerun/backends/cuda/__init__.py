"""Triton kernels on torch tensors, replayed as CUDA graphs. Only `choice` may be imported without torch."""
