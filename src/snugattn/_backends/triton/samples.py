"""Makes up the small call on which kernels have their first-use check. It must reach the same variant of each."""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core import mask_bits
from ..._core.functions import recording
from ..._core.kv_cache import CacheInputs
from ..._core.problem import Direction, Inputs, Problem
from ..._core.visibility import FAR, Band
from ..base import LARGEST_FUSED_HEAD
from ..runtime.self_check import Sample
from .heuristics.sizes import cdiv
from .variant import HALF_SUM_KEYS, ROW_ALIGNMENT, SCORE_CELL, Access, Build, Role, TableKind, Variant, variant_of

_BATCHES = 2
_LARGEST_HEAD = LARGEST_FUSED_HEAD + 8
_BLOCKED_LENGTH = 4 * SCORE_CELL  # with a ragged end, a first, a middle and a last block of a large head's backward
_ODD_PAGE = 24  # stands for every page size that no kernel is compiled for
_CAPTURED_LENGTH = 97
_LEAST_SIZE, _LEAST_LEARNT_SIZE, _STEEP_LSE = 0.5, 16.0, 256.0
_CPU = torch.device("cpu")


def lengths_for(builds: Sequence[Build], variant: Variant) -> tuple[int, int]:
    """Numbers of queries and keys that fill every pipeline and reach every kind of tile, with ragged ends."""
    tiles = [build.tile for build in builds]
    tiles += [tile.of_dkdv() for tile in tiles if tile.dkdv]
    # These are the tiles that the pipeline does not get.
    spare = 2 if variant.masks or variant.rule or variant.left or variant.packed else 1
    queries = max(tile.queries * (tile.stages + spare) for tile in tiles)
    keys = max(tile.keys * (tile.stages + spare) for tile in tiles)
    if variant.int8:
        keys += HALF_SUM_KEYS
    if any(build.variant.whole_tiles for build in builds):
        step = max(max(tile.queries, tile.keys) for tile in tiles)
        return cdiv(queries, step) * step, cdiv(keys, step) * step
    if any(build.role is Role.D_PRODUCTS for build in builds):
        queries = keys = max(queries, keys, _BLOCKED_LENGTH)
    return queries + 7, keys + (ROW_ALIGNMENT if variant.aligned_keys else 11)


def with_narrow_heads(problem: Problem) -> Problem:
    """The problem with heads that are only just large, for kernels that do not depend on the head."""
    query, key, value = (x._replace(shape=(*x.shape[:3], min(x.shape[3], _LARGEST_HEAD))) for x in problem[:3])
    return problem._replace(query=query, key=key, value=value)


def _captured(kind: recording.TensorKind, generator: torch.Generator) -> Tensor:
    """A tensor for a function. Any index is valid. Its floats are positive, and its integers few, so many are equal."""
    values = torch.rand(
        (3,) * (kind.axes - 1) + (_CAPTURED_LENGTH,) * (kind.axes > 0), generator=generator, device=_CPU
    )
    if kind.dtype == torch.bool:
        return values > 0.25
    return (values + 0.5 if kind.dtype.is_floating_point else values * 4 + 1).to(kind.dtype)


def least_sizes(right: Mapping[str, Tensor]) -> dict[str, float]:
    """What to measure the results of a call with a function against, which may do anything with made-up tensors.

    It may leave a result all but 0, as hiding all keys but one does dQ. It may be NaN, and then nothing can be said. Or
    it may be so steep that the scores' gradient is all rounding.
    """
    if not all(result.isfinite().all() for result in right.values()):
        return dict.fromkeys(right, math.inf)
    found = dict.fromkeys(right, _LEAST_SIZE) | {"learnt": _LEAST_LEARNT_SIZE}
    is_steep = right["lse"].abs().max() > _STEEP_LSE
    return found | dict.fromkeys(("query", "key", "learnt") if is_steep else (), math.inf)


def sample_of(problem: Problem, queries: int, keys: int) -> Sample:
    # Never the same values twice, or a kernel that writes nothing could find the last answer in reused memory.
    generator = torch.Generator().manual_seed(secrets.randbits(63))
    variant = variant_of(problem)
    head_size, value_size = problem.head_size, problem.value_size
    batches, key_heads = 1 if variant.packed else _BATCHES, 1 if variant.grouped else 2

    def normal(*shape: int, dtype: torch.dtype = problem.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=_CPU).to(dtype)

    def table(kind: TableKind) -> Tensor:
        rows, columns = 1 if kind.access is Access.ONE_ROW else cdiv(queries, kind.block), cdiv(keys, kind.block)
        outer = (1, 2) if kind.dtype.is_floating_point else (batches, 1)
        values = normal(*outer, columns, rows).mT if kind.access is Access.SCATTERED else normal(*outer, rows, columns)
        if kind.dtype.is_floating_point:
            return values.to(kind.dtype)
        if kind.block == 1:  # so that some tiles are full and some empty
            values[0, :, : (rows + 1) // 2, : columns // 2] = 1.0
            values[-1, :, rows // 2 :, columns // 2 :] = -1.0
        values[..., 0, 0] = 1.0
        return mask_bits.packed(values > -0.5) if kind.access is Access.BITS else values > -0.5

    def integers(*numbers: int) -> Tensor:
        return torch.tensor(numbers, device=_CPU)

    kinds = (*recording.tensor_kinds(problem.options.rule), *recording.tensor_kinds(problem.options.score))
    tensors = tuple(_captured(kind, generator) for kind in kinds)
    learnt = [tensor.flatten().float() for tensor, kind in zip(tensors, kinds, strict=True) if kind.learnt]
    inputs = Inputs(
        query=normal(batches, 2, queries, head_size),
        key=normal(batches, key_heads, keys, head_size),
        value=normal(batches, key_heads, keys, value_size),
        bias=variant.bias and table(variant.bias),
        sinks=normal(2, dtype=torch.float32) if variant.sinks else None,
        alibi=normal(1, 2, dtype=torch.float32).abs() / 64 if variant.alibi else None,
        lengths=integers(keys - 5, keys // 3) if variant.lengths else None,
        # A short sequence, then a long one with unused keys after it.
        packing=integers(0, 21, FAR, 0, 13, FAR, 0, 13, keys - 5).view(3, 3) if variant.packed else None,
        seed=normal(2, dtype=torch.float32).view(torch.int32) if variant.dropout else None,
        masks=tuple(map(table, variant.masks)),
        learnt=torch.cat(learnt) if learnt else None,
        captured=tensors,
    )
    if variant.int8:  # the keys need smoothing, and one head or sequence has values too far apart for float16 sums
        inputs.key.add_(4.0)
        inputs.value[-1, -1, 0] *= 2.0**-20
    directions: tuple[Direction, ...] = ()
    if problem.tangents:
        rows = [normal(*x.shape) if given else None for x, given in zip(inputs[:3], problem.tangents[0], strict=False)]
        directions = (Direction._make((*rows, variant.bias_tangent and table(variant.bias_tangent), None, None)),)
    options = problem.options._replace(
        scale=head_size**-0.5,
        softcap=2.0 if variant.softcap else None,
        band=Band(3 * queries // 4 if variant.left else FAR, (0 if variant.score else 3) if variant.right else FAR),
        dropout=0.25 if variant.dropout else 0.0,
    )
    d_lse = normal(batches, 2, queries, dtype=torch.float32) if options.return_lse else None
    return Sample(inputs, directions, normal(batches, 2, queries, value_size), d_lse, options, problem.needs)


def cache_sample_of(problem: Problem, queries: int, keys: int) -> Sample:
    """A call on a cache with a long sequence and a short one. Its pages are in reverse order."""
    kind, plain = problem.cache, sample_of(problem._replace(packed=0), queries, queries + keys)
    assert kind is not None
    assert isinstance(plain.inputs, Inputs)
    query, *caches, _, sinks, _, alibi = plain.inputs[:7]
    new = [cache[:, :, :queries].flip(1, 2) if kind.appends else None for cache in caches]
    lengths, pages, offsets = torch.tensor([keys - 5, keys // 3], dtype=kind.lengths, device=_CPU), None, None
    if kind.pages:
        size = kind.page_size if variant_of(problem).cache.page_size else _ODD_PAGE  # type: ignore[union-attr]
        columns = cdiv(queries + keys, size)
        padded = (pad(cache, (0, 0, 0, columns * size - queries - keys)) for cache in caches)
        caches = [cache.unflatten(2, (columns, size)).transpose(1, 2).flatten(0, 1).flip(0) for cache in padded]
        pages = torch.arange(_BATCHES * columns, dtype=kind.pages, device=_CPU).flip(0).view(_BATCHES, columns)
    if kind.offsets:
        query, new = query[:1], [x if x is None else x[:1] for x in new]
        offsets = torch.tensor([0, queries - 3, queries - 2], dtype=kind.offsets, device=_CPU)
    return plain._replace(inputs=CacheInputs.of((query, *caches, lengths, *new, pages, offsets, sinks, alibi)))
