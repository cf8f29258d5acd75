"""What flash-attn has as Triton kernels. Here they are plain PyTorch, and run on any device."""
