"""Benchmarks. A speed is a ratio taken in one run, with the limit of the machine beside it."""
