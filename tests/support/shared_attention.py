"""Attention that the layers of another module share, as in programs with models of their own."""

from torch.nn import functional

SCALE = None
CALLS = 0


def _fused(query, key, value):
    return functional.scaled_dot_product_attention(query, key, value, scale=SCALE)


def attend(query, key, value, mode="fused"):
    if mode == "fused":
        return _fused(query, key, value)
    return (query @ key.mT).softmax(-1) @ value


def attend_and_count(query, key, value):
    global CALLS
    CALLS += 1
    return functional.scaled_dot_product_attention(query, key, value)


attend_and_count.gain = 2


def attention(*operands):
    _choose_scale()
    return _fused(*operands)


def _choose_scale():
    global SCALE
    SCALE = 0.5 * len(__name__)
