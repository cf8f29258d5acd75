"""FlexAttention's arguments, as those of `attention`.

PyTorch's own module is slow to import, so nothing here imports it until a call has brought one of its objects.
"""
