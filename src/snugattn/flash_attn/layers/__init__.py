"""The layers of flash-attn that its clients import, in plain PyTorch."""
