"""Operands and masks for FlexAttention's arguments, and what they mean when spelt out."""

import torch
from torch.nn.attention import flex_attention as flex


def operands(queries=40, keys=56, *, batches=2, heads=4, key_batches=None, key_heads=None, size=16, **like):
    shapes = (batches, heads, queries, size), *[(key_batches or batches, key_heads or heads, keys, size)] * 2
    return [torch.randn(shape, **like).requires_grad_() for shape in shapes]


def causal(batch, head, query, key):
    return query >= key


def distance(score, batch, head, query, key):
    return score + 0.1 * (head + 1) * (key - query)


def grid(query, key):
    sizes = (*query.shape[:3], key.shape[2])
    return torch.meshgrid([torch.arange(size, device=query.device) for size in sizes], indexing="ij")


def dense(query, key, value, score_mod=None, visible=None, scale=None):
    """(output, log-sum-exp, largest score), in float64. `visible` is a tensor or a mask function."""
    group, indices = query.shape[1] // key.shape[1], grid(query, key)
    query, key, value = query.double(), *[x.double().repeat_interleave(group, 1) for x in (key, value)]
    scores = query @ key.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    scores = scores if score_mod is None else score_mod(scores, *indices)
    if visible is not None:
        scores = scores.where(visible(*indices) if callable(visible) else visible, -torch.inf)
    largest = scores.amax(3).detach()
    is_empty = largest == -torch.inf
    scores = scores.masked_fill(is_empty[..., None], 0)
    output = scores.softmax(3).masked_fill(is_empty[..., None], 0) @ value
    return output, scores.logsumexp(3).masked_fill(is_empty, -torch.inf), largest


def assert_near(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


def assert_same_with_gradients(found, expected, leaves):
    upstream = torch.randn_like(found)
    assert_near(found, expected)
    assert_near(*[torch.autograd.grad(x, leaves, upstream.to(x.dtype)) for x in (found, expected)], tolerance=1e-4)


def listing(kinds, block, lengths, mask_mod=None, width=None):
    """A `BlockMask` for a table of empty (0), partial (1) and full (2) blocks. Unused entries of its lists are junk."""
    lists = []
    for kind in (1, 2):
        counts = (kinds == kind).sum(-1, dtype=torch.int32)
        indices = (kinds != kind).int().argsort(dim=-1, stable=True).int()[..., :width]
        places = torch.arange(indices.shape[-1], device=kinds.device)
        lists += [counts, indices.where(places < counts[..., None], (places.int() - 2) * 3)]
    unread = [torch.zeros_like(x) for x in lists]  # the lists of query blocks, on which torch 2.6 insists
    return flex.BlockMask(lengths, *lists, *unread, block, mask_mod or flex.noop_mask)


def visible_in(kinds, block, query, key, mask_mod=None):
    batch, head, row, column = indices = grid(query, key)
    kind = kinds[batch % kinds.shape[0], head % kinds.shape[1], row // block[0], column // block[1]]
    return kind != 0 if mask_mod is None else (kind == 2) | ((kind == 1) & mask_mod(*indices))


def compiled(function, backend="eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)
