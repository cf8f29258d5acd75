"""The operations of flash-attn that its clients import besides attention, in plain PyTorch."""
