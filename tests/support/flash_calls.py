"""Random calls in flash-attn's terms, and what its manual says that they mean, spelt out as dense tensors."""

import itertools
import random
from dataclasses import dataclass, field

import pytest
import torch

from .accuracy import Definition, assert_accurate
from .draws import sometimes
from .sites import Site, needs_interpreter

PLACES = [
    pytest.param(Site("cpu", None), id="cpu"),
    pytest.param(Site("cpu", "triton"), id="interpreter", marks=needs_interpreter),
    pytest.param(Site("cuda", None), id="gpu", marks=pytest.mark.gpu),
    pytest.param(Site("cuda", "tiled"), id="gpu-tiled", marks=pytest.mark.gpu),
]


def chances(place, count, few=False):
    """Seeded sources of chance. The kernels get fewer, since each call may be a compile or be interpreted."""
    if place.interpreted or place == ("cuda", None):
        count = 1 if few else 2 if place.interpreted else 5
    for seed in range(count):
        torch.manual_seed(seed)
        yield random.Random(seed)


def int32(numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def running(lengths):
    return [0, *itertools.accumulate(lengths)]


@dataclass
class Call:
    """The sizes and options of a call. Sequence s has `queries[s]` queries and `keys[s]` keys."""

    queries: list
    keys: list
    heads: int = 2
    key_heads: int = 2
    size: int = 16
    dtype: torch.dtype = torch.float32
    options: dict = field(default_factory=dict)
    unbounded_from: int | None = None  # flash-attn 2 takes a side of this many keys for no bound

    def normal(self, *shape):
        return torch.randn(*shape, self.size).to(self.dtype)

    def packed_operands(self):
        """q, k, v and the output's gradient, as (tokens, heads, head size)."""
        rows, columns = (sum(self.queries), self.heads), (sum(self.keys), self.key_heads)
        return [self.normal(*shape) for shape in (rows, columns, columns, rows)]

    def _seen(self, queries, keys):
        """One sequence's visible keys, and their distances."""
        ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
        left, right = self.options.get("window_size", (-1, -1))
        visible = ahead <= 0 if self.options.get("causal") else torch.ones_like(ahead, dtype=torch.bool)
        for side, distances in ((left, -ahead), (right, ahead)):
            if side >= 0 and (self.unbounded_from is None or side < self.unbounded_from):
                visible &= distances <= side
        return visible, ahead.abs()

    def definition(self, q, k, v, d_out, dropout_factors=None):
        """All the sequences as one block-diagonal call. The tensors are (tokens, heads, head size)."""
        visible = torch.zeros(len(q), len(k), dtype=torch.bool)
        slopes = self.options.get("alibi_slopes")
        penalties = None if slopes is None else torch.zeros(self.heads, len(q), len(k))
        spans = (itertools.starmap(slice, itertools.pairwise(running(x))) for x in (self.queries, self.keys))
        for index, (rows, columns) in enumerate(zip(*spans, strict=True)):
            visible[rows, columns], distances = self._seen(self.queries[index], self.keys[index])
            if slopes is not None:
                penalties[:, rows, columns] = slopes.expand(len(self.keys), -1)[index, :, None, None] * distances
        return Definition(
            *(x.transpose(0, 1)[None] for x in (q, k, v, d_out)),
            visible,
            scale=self.options.get("softmax_scale"),
            softcap=self.options.get("softcap") or None,
            penalties=penalties,
            dropout_factors=dropout_factors,
        )

    def check(self, operands, out, lse=None, gradients=(), *, empty_row=torch.inf, dropout_factors=None):
        """Holds results in the dense or the packed layout to the accuracy rule."""
        assert out.is_contiguous()
        assert out.dtype == self.dtype
        named = zip(("output", "query", "key", "value"), (out, *gradients), strict=False)
        results = {name: x.flatten(0, -3).transpose(0, 1)[None] for name, x in named}
        if lse is not None:
            assert lse.shape == (*out.shape[:-3], self.heads, out.shape[-3])
            assert (lse.dtype, lse.requires_grad) == (torch.float32, False)
            assert not (lse == -empty_row).any()
            results["lse"] = lse.movedim(-2, 0).flatten(1).nan_to_num(torch.nan, -torch.inf, -torch.inf)[None]
        assert_accurate(self.definition(*operands, dropout_factors), results)


def random_call(chance, place, *, dense, same_lengths=False, same_heads=False, without=()):
    count, longest = chance.randint(1, 3), 20 if place.interpreted else chance.choice([12, 70])

    def lengths():
        if dense:
            return [chance.randint(1, longest)] * count
        return [chance.randint(1, longest), *[chance.choice([0, 1, chance.randint(0, longest)]) for _ in range(count)]]

    queries = lengths()
    keys = queries if same_lengths or sometimes(chance, 3) else lengths()
    key_heads = chance.randint(1, 2)
    heads = key_heads * (1 if same_heads else chance.choice([1, 3]))
    kinds = [(torch.float16, 32), (torch.bfloat16, 24), (torch.float32, 10), (torch.float32, 264)]
    dtype, size = chance.choice(kinds if place.backend != "triton" else kinds[::2])
    makers = {
        "causal": lambda: True,
        "window_size": lambda: tuple(chance.choice([-1, 0, chance.randint(1, longest)]) for _ in range(2)),
        "softmax_scale": lambda: chance.uniform(0.02, 0.2),
        "softcap": lambda: chance.choice([0.0, 1.5, 30.0]),
        "alibi_slopes": lambda: torch.rand((len(keys), heads)[chance.randint(0, 1) :]) / 8,
    }
    options = {name: make() for name, make in makers.items() if name not in without and sometimes(chance)}
    return Call(queries, keys, heads, key_heads, size, dtype, options, max(keys))


def turned(x, cos, sin, interleaved=False):
    """Rotary embedding of (..., heads, head size) in float64, as a product of complex numbers."""
    pairs, x = cos.shape[-1], x.double()
    real, imaginary = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    if not interleaved:
        real, imaginary = slice(pairs), slice(pairs, 2 * pairs)
    product = torch.complex(x[..., real], x[..., imaginary]) * torch.complex(cos.double(), sin.double()).unsqueeze(-2)
    result = x.clone()
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result
