"""A call as its tensors (`Inputs`) and its settings (`Options`), and the `Problem` that describes it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._compat import torch_internals
from .functions import recording
from .memory_order import strides_like
from .precisions import EXACT
from .symbolic import pinned, present_values
from .visibility import OPEN, Band

_COPIED_PER_TOKEN, _ALWAYS_COPIED = 16, 1 << 18  # elements
_MOST_CAPTURED = 1 << 27  # elements, of up to 8 bytes, in each of a few tensors


class Inputs(NamedTuple):
    """A call's validated tensors. Those that may need a gradient come first.

    The bias has four axes, each of size 1 or the scores' own. The lengths, the packing and the masks are those of a
    `Visibility`. Those three may be on the host, except a mask with blocks of 1.

    The functions read `captured`, which has no derivatives. Those flow through `learnt`, which is the score function's
    learnt tensors, flattened and laid end to end.

    Under `vmap` several calls are served as one. Only then does a field have the second shape that its comment gives.
    """

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    bias: torch.Tensor | None = None
    sinks: torch.Tensor | None = None  # (H,) or (B, H)
    learnt: torch.Tensor | None = None
    alibi: torch.Tensor | None = None  # (B or 1, H)
    lengths: torch.Tensor | None = None
    packing: torch.Tensor | None = None  # (3, sequences + 1) or (B, 3, sequences + 1)
    seed: torch.Tensor | None = None  # of dropout: (2,) or (B, H, 2); or a pattern, see _backends/dropout.py
    masks: tuple[torch.Tensor, ...] = ()
    captured: tuple[torch.Tensor, ...] = ()

    def flat(self) -> tuple[torch.Tensor | None, ...]:
        """The fields as one tuple of tensors, with the masks and the captured tensors last."""
        *single, masks, captured = self
        return (*single, *masks, *captured)

    def of(self, flat: Sequence[Any]) -> Inputs:
        """Undoes `flat`, for tensors that stand in the place of these."""
        first_captured = len(flat) - len(self.captured)
        return Inputs._make(
            (*flat[:SINGLE_INPUTS], tuple(flat[SINGLE_INPUTS:first_captured]), tuple(flat[first_captured:]))
        )


SINGLE_INPUTS = Inputs._fields.index("masks")  # the fields before it hold one tensor each


class Gradients(NamedTuple):
    """A gradient for each differentiable input. One that is not needed may be None."""

    query: torch.Tensor | None
    key: torch.Tensor | None
    value: torch.Tensor | None
    bias: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    learnt: torch.Tensor | None = None


Direction = Gradients  # a direction of forward mode (JVP): a tangent for each input, or None for zeros


class Options(NamedTuple):
    """A call's settings. A field that differs from its default is a feature; see features.py."""

    scale: float
    dropout: float = 0.0
    softcap: float | None = None
    return_lse: bool = False
    band: Band = OPEN
    blocks: tuple[int, ...] = ()  # the block size of each mask, which is 1 for a bool tensor
    precision: str = EXACT  # INT8 permits quantised query-key products. Dispatch drops it where no back end wants it
    rule: str = ""  # the recording of the mask function; see functions/recording.py
    score: str = ""  # that of the score function
    integers: tuple[int, ...] = ()  # the numbers that those two use
    floats: tuple[float, ...] = ()

    @property
    def has_bool_mask(self) -> bool:
        """Whether some mask is a bool tensor, such as padding, and not a block-sparse layout."""
        return 1 in self.blocks

    @property
    def has_functions(self) -> bool:
        return bool(self.rule or self.score)

    @property
    def score_gain(self) -> float:
        """The last factor of a score: the cap, which multiplies tanh(product * scale_over_cap), or else the scale."""
        return self.scale if self.softcap is None else self.softcap

    @property
    def scale_over_cap(self) -> float:
        """The factor of a query-key product inside the cap's tanh, or 0 if there is no cap."""
        return 0.0 if self.softcap is None else self.scale / self.softcap


class Needs(NamedTuple):
    """Which inputs need a gradient."""

    query: bool = False
    key: bool = False
    value: bool = False
    bias: bool = False
    sinks: bool = False
    learnt: bool = False


class Layout(NamedTuple):
    """The shape, strides and dtype of a query, key or value."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def dense_strides(self, shape: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """The strides of a new tensor in this one's memory order."""
        return strides_like(shape or self.shape, self.shape, self.strides)


class TableLayout(NamedTuple):
    """The layout of a mask or bias. It may be as large as the scores, so it is read in place and alignment matters."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # 0 on an axis of size 1
    dtype: torch.dtype
    aligned: bool  # starts on a 16-byte boundary


class CacheKind(NamedTuple):
    """How a call on a KV cache gives its tables; see kv_cache.py. The dtype of one that is absent is None."""

    appends: bool
    page_size: int  # or 0 without pages
    lengths: torch.dtype
    pages: torch.dtype | None
    offsets: torch.dtype | None


def _layout(tensor: torch.Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.dtype)


def _table_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))


def _table_layout(table: torch.Tensor) -> TableLayout:
    return TableLayout(table.shape, _table_strides(table.shape, table.stride()), table.dtype, not table.data_ptr() % 16)


def is_huge(tensor: torch.Tensor) -> bool:
    return max(tensor.numel(), *tensor.stride(), 0) >= _MOST_CAPTURED


# The numbers that a call's plan takes as arguments: (scale, dropout), which a program may change at every step; the
# shape and the strides of the query, the key, the value, the bias, each mask and the bias's tangent; the number of
# packed sequences; and then the functions' integers and floats. What the call lacks is left out.
Geometry = tuple[tuple[Any, ...], ...]


class Problem(NamedTuple):
    """All that dispatch and planning know of a call. It is hashable and holds no tensors, so plans are cached by it."""

    query: Layout
    key: Layout
    value: Layout
    bias: TableLayout | None
    masks: tuple[TableLayout, ...]
    sinks: int  # how many axes the sinks have, or 0 if there are none
    alibi: bool
    lengths: bool
    packed: int  # how many sequences the packing has, or 0
    seed_axes: int  # how many axes dropout's seed has, or 0 if none has been drawn yet
    options: Options
    needs: Needs
    deterministic: bool  # backward must give the same bits on every run
    allow_tf32: bool  # float32 matmuls may use TF32
    tangents: tuple[Needs, ...] = ()  # for each direction of differentiation, which inputs have a tangent
    bias_tangent: TableLayout | None = None  # the layout of the bias's tangent in the first direction
    shares_card: bool = False  # ring attention's communication runs beside this call, and holds some SMs
    cache: CacheKind | None = None  # the keys are in a KV cache, and `keys` is the most that each sequence can have
    huge_captures: bool = False  # a captured tensor's offsets may not fit in 32 bits

    @classmethod
    def of(cls, inputs: Inputs, options: Options, needs: Needs) -> Problem:
        query, key, value, bias, sinks, _, alibi, lengths, packing, seed, masks, captured = inputs
        return cls(
            _layout(query),
            _layout(key),
            _layout(value),
            None if bias is None else _table_layout(bias),
            tuple(map(_table_layout, masks)),
            0 if sinks is None else sinks.ndim,
            alibi is not None,
            lengths is not None,
            0 if packing is None else packing.shape[-1] - 1,
            0 if seed is None else seed.ndim,
            options,
            needs,
            any(needs) and torch_internals.is_deterministic(),
            query.dtype == torch.float32 and torch_internals.allows_tf32(),
            huge_captures=any(map(is_huge, captured)),
        )

    def along(self, directions: Sequence[Direction]) -> Problem:
        """The problem of this one's derivative along each of the directions in turn."""
        if not directions:
            return self
        given = tuple(Needs(*[tangent is not None for tangent in direction]) for direction in directions)
        bias = directions[0].bias
        return self._replace(tangents=given, bias_tangent=None if bias is None else _table_layout(bias))

    @property
    def layouts(self) -> list[Layout | TableLayout]:
        return [x for x in (self.query, self.key, self.value, self.bias, *self.masks, self.bias_tangent) if x]

    @property
    def geometry(self) -> Geometry:
        rows = [self.options[:2], *[row for layout in self.layouts for row in layout[:2]]]
        rows += [(self.packed,)] * (self.packed > 0)
        return (*rows, *filter(None, (self.options.integers, self.options.floats)))

    @property
    def family(self) -> tuple[object, ...]:
        """All of the problem but its geometry, with its heads and head size, which keep a model's layers apart."""
        sizeless: dict[str, Any] = dict.fromkeys(("query", "key", "value", "bias_tangent"))
        sizeless |= {"bias": self.bias is None, "masks": len(self.masks), "packed": self.packed > 0}
        sizeless["options"] = self.options[2:-2]
        return *[layout[2:] for layout in self.layouts], self._replace(**sizeless), self.heads, self.head_size

    def with_geometry(self, geometry: Geometry) -> Problem:
        """The problem with the symbols of a trace. Its guards hold the heads, and all that validation asks of them."""
        rows = iter(geometry)
        scale, dropout = next(rows)
        (q, q_strides), (k, k_strides), (v, v_strides) = ((next(rows), next(rows)) for _ in range(3))
        if (q[0], q[0], k[2]) != (k[0], v[0], v[2]) or not (-math.inf < scale < math.inf and 0 <= dropout <= 1):
            raise ValueError(f"this is no valid call's geometry: {present_values(geometry)}")

        def table(old: Any) -> Any:
            return old and old._replace(shape=(shape := next(rows)), strides=_table_strides(shape, next(rows)))

        return self._replace(
            query=Layout((q[0], pinned(q[1]), q[2], pinned(q[3])), q_strides, self.dtype),
            key=Layout((q[0], pinned(k[1]), k[2], pinned(k[3])), k_strides, self.dtype),
            value=Layout((q[0], pinned(v[1]), k[2], pinned(v[3])), v_strides, self.dtype),
            bias=table(self.bias),
            masks=tuple(map(table, self.masks)),
            bias_tangent=table(self.bias_tangent),
            packed=self.packed and next(rows)[0],
            options=self.options._replace(
                scale=scale,
                dropout=dropout,
                integers=self.options.integers and next(rows),
                floats=self.options.floats and next(rows),
            ),
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.query.dtype

    @property
    def batches(self) -> int:
        return self.query.shape[0]

    @property
    def heads(self) -> int:
        return self.query.shape[1]

    @property
    def key_heads(self) -> int:
        return self.key.shape[1]

    @property
    def group(self) -> int:
        """The number of query heads for each key head (GQA)."""
        return self.heads // max(self.key_heads, 1)

    @property
    def queries(self) -> int:
        return self.query.shape[2]

    @property
    def keys(self) -> int:
        return self.key.shape[2]

    @property
    def head_size(self) -> int:
        return self.query.shape[3]

    @property
    def value_size(self) -> int:
        return self.value.shape[3]

    @property
    def widest_head(self) -> int:
        return max(self.head_size, self.value_size)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:3], self.value_size)

    @property
    def output_strides(self) -> tuple[int, ...]:
        return self.query.dense_strides(self.output_shape)

    @property
    def rule_heads(self) -> tuple[int, int]:
        """The numbers of batches and of heads that the mask function tells apart."""
        by_batch, by_head = (recording.reads(self.options.rule, x) for x in (recording.BATCH, recording.HEAD))
        return self.batches if by_batch else 1, self.heads if by_head else 1

    @property
    def tokens(self) -> int:
        return self.batches * (self.queries + self.keys)

    @property
    def seed_per_head(self) -> bool:
        return self.seed_axes > 1

    @property
    def ragged(self) -> bool:
        """Whether sequences have lengths of their own."""
        return self.lengths or self.packed > 0

    @property
    def limits(self) -> tuple[int, int]:
        """The band as (low, high): query i sees key j when i + low <= j <= i + high. It is of no use if `ragged`."""
        return self.options.band.limits(slice(0, self.queries), slice(0, self.keys))

    @property
    def keys_in_band(self) -> int:
        """The most keys that the band shows to one query."""
        band = self.options.band
        return min(band.left + band.right + 1, band.end_left + band.end_right + 1, self.keys)

    @property
    def training(self) -> bool:
        return any(self.needs)

    @property
    def empty(self) -> bool:
        return 0 in (self.batches, self.heads, self.queries, self.keys)


def is_worth_a_copy(tensors: Sequence[torch.Tensor], tokens: int) -> bool:
    """Whether a mask's tensors are so small that comparing them with copies is cheap, and takes linear memory."""
    return sum(tensor.numel() for tensor in tensors) <= min(_COPIED_PER_TOKEN * tokens + _ALWAYS_COPIED, _MOST_CAPTURED)


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
