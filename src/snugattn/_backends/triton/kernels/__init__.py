"""Portable Triton kernels.

Each has three levels: a kernel finds its place and owns the stores, the loop in walk.py visits the tiles that it can
see, and a tile function does the arithmetic. Importing any module here imports Triton.
"""
