"""Stand-ins on a CPU for the memory-efficient kernel with cu_seqlens, with the demands and faults of its source.

What the kernel may leave unwritten is NaN.
"""

import math

import torch

from snugattn._backends.tiled import blocks
from snugattn._core import kv_cache

BOTTOM_RIGHT = 2


def _check(tensors, tables):
    for x in tensors:
        assert (len(x), x.dtype, x.shape[2]) == (1, tensors[0].dtype, tensors[0].shape[2])
        assert (x.stride(3), x.stride(2) % 8, x.stride(1) % 8, x.shape[3] % 8, x.data_ptr() % 16) == (1, 0, 0, 0, 0)
    assert all(x.dtype == torch.int32 and x.is_contiguous() for x in tables)
    assert len(tables[0]) == len(tables[1]) <= 65536


def _scores(query, key, mask_type, scale, window, shifts_window=True):
    """Of one sequence, whose tensors are (H, L, D)."""
    queries, keys = query.shape[1], key.shape[1]
    shift = (keys - queries) * (mask_type == BOTTOM_RIGHT)
    assert shift >= 0  # it is unsigned
    assert window is None or (mask_type and window > 0)
    behind = torch.arange(queries)[:, None] - torch.arange(keys)
    scores = (query @ key.mT * scale).masked_fill((behind + shift < 0) & bool(mask_type), -math.inf)
    return scores if window is None else scores.masked_fill(behind + shift * shifts_window >= window, -math.inf)


def _rows(tensor, first, stop):
    assert 0 <= first <= stop <= tensor.shape[1]
    return tensor[0, first:stop].transpose(0, 1)


def _forward(query, key, value, bias, offsets, first_keys, longest, _, dropout, mask_type, with_lse, **settings):
    _check((query, key, value), (offsets, first_keys, settings["seqlen_k"]))
    assert (bias, dropout) == (None, 0)
    output = query.new_full((*query.shape[:3], value.shape[3]), math.nan)
    lse = torch.full((len(offsets) - 1, query.shape[2], (longest + -longest % 32) * with_lse), math.nan)
    for index, keys in enumerate(settings["seqlen_k"].tolist()):
        rows, first = offsets[index : index + 2].tolist(), int(first_keys[index])
        assert rows[1] - rows[0] <= longest
        if keys and rows[1] > rows[0]:
            q, k, v = (x.float() for x in (_rows(query, *rows), *(_rows(x, first, first + keys) for x in (key, value))))
            scores = _scores(q, k, mask_type, settings["scale"], settings["window_size"])
            _rows(output, *rows).copy_(scores.softmax(2) @ v)
            if with_lse:
                lse[index, :, : q.shape[1]] = scores.logsumexp(2)
    return output, lse


def _backward(
    d_output, query, key, value, bias, output, offsets, key_offsets, longest, most_keys, lse, *rest, **settings
):
    _check((query, key, value, output, d_output), (offsets, key_offsets))
    assert output.is_contiguous()
    assert lse.is_contiguous()
    assert (bias, rest[0], lse.shape[2] % 32) == (None, 0, 0)
    assert (0 < longest <= query.shape[1], 0 < most_keys <= key.shape[1]) == (True, True)
    found = [torch.full(x.shape, math.nan, dtype=x.dtype) for x in (query, key, value)]
    for index in range(len(offsets) - 1):
        rows, keys = offsets[index : index + 2].tolist(), key_offsets[index : index + 2].tolist()
        assert (rows[1] - rows[0] <= longest, keys[1] - keys[0] <= most_keys) == (True, True)
        assert (rows[0] == rows[1]) == (keys[0] == keys[1])  # it would divide by zero, or leave dQ unwritten
        if rows[0] == rows[1]:
            continue
        (q, out, d_out), (k, v) = (
            (_rows(x, *rows).float() for x in (query, output, d_output)),
            (_rows(x, *keys).float() for x in (key, value)),
        )
        scores = _scores(q, k, rest[3], settings["scale"], settings["window_size"], shifts_window=False)
        weights = (scores - lse[index, :, : q.shape[1], None]).exp()
        d_scores = weights * (d_out @ v.mT - (d_out * out).sum(2, keepdim=True)) * settings["scale"]
        for total, span, part in zip(
            found, (rows, keys, keys), (d_scores @ k, d_scores.mT @ q, weights.mT @ d_out), strict=True
        ):
            _rows(total, *span).copy_(part)
    return found


def _as_one_batch(tensors):
    """The tensors of a call without cu_seqlens as those of one with them, and the offsets of its queries and keys."""
    offsets = [torch.arange(len(x) + 1, dtype=torch.int32) * x.shape[1] for x in tensors[:2]]
    return [x.flatten(0, 1)[None] for x in tensors], offsets


def forward(query, key, value, bias, offsets, first_keys, longest, *rest, **settings):
    if offsets is not None:
        return _forward(query, key, value, bias, offsets, first_keys, longest, *rest, **settings)
    tensors, offsets = _as_one_batch((query, key, value))
    output, lse = _forward(*tensors, bias, *offsets, query.shape[1], *rest, seqlen_k=offsets[1].diff(), **settings)
    return output.view(*query.shape[:3], -1).clone(), lse


def backward(d_output, query, key, value, bias, output, offsets, key_offsets, *rest, **settings):
    if offsets is not None:
        return _backward(d_output, query, key, value, bias, output, offsets, key_offsets, *rest, **settings)
    (*tensors, output, d_output), offsets = _as_one_batch((query, key, value, output, d_output))
    found = _backward(d_output, *tensors, bias, output, *offsets, *rest, **settings)
    return [gradient.view(x.shape) for gradient, x in zip(found, (query, key, value), strict=True)]


def hide_tables(monkeypatch):
    """Has lengths, offsets, pages and layouts on a CPU treated as on a GPU, where the host does not read them."""
    monkeypatch.setattr(blocks, "on_host", lambda tensor: tensor.is_floating_point())
    monkeypatch.setattr(kv_cache, "check_values", lambda _: None)
