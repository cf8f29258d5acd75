"""Gluon kernels for sm_90. A program is a few groups of four warps, each with code of its own, that meet at barriers.

One group has the copy engine (TMA) fetch tiles into shared memory. The others own 64 rows each, and start matrix
products (wgmma) that run while they do other work. Scores and statistics are those of the `folded` portable kernels.
"""
