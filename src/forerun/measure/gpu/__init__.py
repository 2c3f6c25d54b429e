"""Checks and benchmarks of the CUDA backend, on seeded random weights. Its modules need torch and Triton."""
