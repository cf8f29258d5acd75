"""Calls on a KV cache, built page by page from each sequence's own keys, which are the reference."""

import itertools
from dataclasses import dataclass

import torch

import snugattn

from .accuracy import Definition, assert_accurate
from .draws import scrambled, sometimes
from .patterns import Pattern
from .sites import or_tiled, served

WILD = (-1, -(2**31), 2**31 - 1, 10**6)


def same_bits(one, other):
    return torch.equal(one.isnan(), other.isnan()) and torch.equal(one.nan_to_num(), other.nan_to_num())


@dataclass
class Scene:
    """Sequences that hold `held` keys and bring `fresh` queries. Every slot that they do not use holds NaN."""

    held: list
    fresh: list
    heads: int = 4
    key_heads: int = 2
    sizes: tuple = (16, 16)
    dtype: torch.dtype = torch.float16
    page_size: int | None = None
    packed: bool = False
    appends: bool = True
    margin: int = 0  # queries of no sequence, at each end of a packed batch
    spare: int = 3  # slots beyond the longest sequence
    integers: torch.dtype = torch.int32
    chance: object = None  # scrambles the strides

    def __post_init__(self):
        self.totals = [held + self.appends * fresh for held, fresh in zip(self.held, self.fresh, strict=True)]
        self.queries = [self._normal(self.heads, fresh, self.sizes[0]) for fresh in self.fresh]
        self.keys, self.values = ([self._normal(self.key_heads, n, size) for n in self.totals] for size in self.sizes)
        self.capacity, count = max(self.totals) + self.spare, len(self.held)
        size = self.page_size or self.capacity
        columns = -(-self.capacity // size) if self.page_size else 1
        order = torch.randperm(count * columns + 2)[2:] if self.page_size else torch.arange(count)
        self.table = order.view(count, columns).tolist()
        shape = count * columns + 2 * bool(self.page_size), self.key_heads, size
        self.caches = [self._blank((*shape, width)) for width in self.sizes]
        self._fill(self.caches, self.held)
        self.arguments = {"lengths": torch.tensor(self.held, dtype=self.integers)}
        if self.page_size:
            pages = [
                [page if column * size < total else WILD[column % len(WILD)] for column, page in enumerate(row)]
                for row, total in zip(self.table, self.totals, strict=True)
            ]
            self.arguments["pages"] = torch.tensor([[*row, 0] for row in pages], dtype=self.integers)[:, :-1]
        self.offsets = [*itertools.accumulate(self.fresh, initial=self.margin)]
        if self.packed:
            self.arguments["q_offsets"] = torch.tensor(self.offsets, dtype=self.integers)
        self.query = self._batch(self.queries)
        for name, rows in (("key", self.keys), ("value", self.values)) if self.appends else ():
            self.arguments[name] = self._batch([x[:, held:] for x, held in zip(rows, self.held, strict=True)])

    def _normal(self, *shape):
        return torch.randn(shape).to(self.dtype)

    def _blank(self, shape):
        def make(sizes):
            return torch.full(sizes, torch.nan, dtype=self.dtype)

        return make(shape) if self.chance is None else scrambled(self.chance, shape, make)

    def _batch(self, rows):
        margin = self._normal(len(rows[0]), self.margin, rows[0].shape[2])
        whole = torch.cat([margin, *rows, margin], 1)[None] if self.packed else torch.stack(rows)
        return self._blank(whole.shape).copy_(whole)

    def _fill(self, caches, counts):
        for cache, rows in zip(caches, (self.keys, self.values), strict=True):
            size = cache.shape[2]
            for pages, sequence, count in zip(self.table, rows, counts, strict=True):
                for page, start in zip(pages, range(0, count, size or 1), strict=False):
                    piece = sequence[:, start : min(start + size, count)]
                    cache[page, :, : piece.shape[1]] = piece

    def call(self, function=snugattn.attention_with_cache, **options):
        return function(self.query, *self.caches, **self.arguments | options)

    def rows(self, result, index):
        """One sequence's share of an output or a log-sum-exp."""
        return result[:, :, self.offsets[index] : self.offsets[index + 1]] if self.packed else result[index, None]

    def check(self, backend=None, bands=(), function=snugattn.attention_with_cache, **options):
        """Makes the call, and holds each sequence to the accuracy rule and the caches to the last bit."""
        pattern, expected = Pattern([*bands]), [cache.clone() for cache in self.caches]
        backend = or_tiled(backend, self.dtype)
        with served() as calls:
            output, lse = self.call(function, mask=pattern.mask(), return_lse=True, backend=backend, **options)
        assert calls.total() == 1
        assert backend is None or calls == {backend: 1} or 0 in (self.query.numel(), self.capacity)
        self._fill(expected, self.totals)
        assert all(map(same_bits, self.caches, expected))
        self.check_results({"output": output, "lse": lse}, pattern, **options)

    def check_results(self, results, pattern=None, indices=None, alibi=None, **options):
        pattern = pattern or Pattern([])
        for index in indices or range(len(self.held)):
            query, key, value = (rows[index][None] for rows in (self.queries, self.keys, self.values))
            visible, distances = pattern.dense(1, query.shape[2], key.shape[2])
            slopes = None if alibi is None else alibi.expand(len(self.held), -1)[index]
            penalties = None if slopes is None else slopes[:, None, None] * distances
            d_output = query.new_zeros(*query.shape[:3], value.shape[3])
            definition = Definition(query, key, value, d_output, visible, penalties=penalties, **options)
            assert_accurate(definition, {name: self.rows(x, index) for name, x in results.items()}, True)
        output = results["output"]
        assert not output[:, :, : self.margin].any()
        assert not output[:, :, output.shape[2] - self.margin :].any()


def check_a_random_call(backend, draws, longest):
    """`draws.kind` settles what the kernels are compiled for."""
    kind, chance = draws
    dtypes = [torch.float16, torch.float32] + [torch.bfloat16] * (torch.empty(0).is_cuda or backend != "triton")
    packed, count, key_heads = sometimes(kind), chance.randint(1, 4), chance.randint(1, 2)
    queries = kind.choice([1, 1, 3, longest // 2])
    scene = Scene(
        held=[chance.choice([0, 1, chance.randint(0, longest), longest]) for _ in range(count)],
        fresh=[chance.choice([0, 1, 1, queries]) if packed else queries for _ in range(count)],
        heads=key_heads * kind.choice([1, 3, 4]),
        key_heads=key_heads,
        sizes=kind.choice([(16, 16), (24, 40), (5, 16), (128, 128)][: 4 if longest > 200 else 3]),
        dtype=kind.choice(dtypes),
        page_size=kind.choice([None, None, 1, 7, 16, 16, 100, 256]),
        packed=packed,
        appends=not sometimes(kind, 4),
        margin=chance.choice([0, 2]) if packed else 0,
        spare=chance.choice([0, 3, longest]),
        integers=kind.choice([torch.int32, torch.int64]),
        chance=chance if sometimes(chance) else None,
    )
    align = chance.choice(["bottom_right"] * 3 + ["top_left"])
    bands = kind.choice([[], [(None, 0, align)], [(chance.randint(0, longest), chance.choice([0, 2]), align)]])
    options = {
        "scale": chance.uniform(0.05, 0.4),
        "softcap": chance.uniform(1.0, 20.0),
        "alibi": torch.rand(chance.choice([(scene.heads,), (count, scene.heads)])) / 8,
        "sinks": torch.randn(scene.heads),
    }
    scene.check(backend, bands, **{name: value for name, value in options.items() if sometimes(kind, 3)})
