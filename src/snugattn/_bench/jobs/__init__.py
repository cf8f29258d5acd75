"""Whole jobs: steps of real models, timed with PyTorch's attention and with ours."""
