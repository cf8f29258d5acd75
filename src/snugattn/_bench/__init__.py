"""Measures speed, memory and error beside PyTorch's kernels. Uses only the public functions."""
