"""The host's side of each pass: its buffers, its grids and its kernels' arguments, as a `Program`."""
