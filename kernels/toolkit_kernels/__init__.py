"""The same operations three times: `reference` in PyTorch, `gpu` in Triton and `cpu` in Numba."""
