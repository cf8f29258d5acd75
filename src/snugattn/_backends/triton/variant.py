"""What kernels are compiled for. Lengths and strides reach a `Variant` only as coarse classes, never as numbers."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import torch

from ..._core import features, mask_bits
from ..._core.precisions import INT8
from ..._core.problem import CacheKind, Needs, Problem, TableLayout
from ..runtime.kernel_set import KernelRole
from .functions.kernel_function import KernelFunction, kernel_function

# What a variant can express, and so what the portable kernels serve.
FEATURES = features.MASKS | {"bias", "dropout", "softcap", "alibi", "sinks", "return_lse", "tangents", "deterministic"}
FEATURES |= features.FUNCTIONS | {features.KV_CACHE, features.PRECISION}

ROW_ALIGNMENT = 16  # elements, for rows as long as the keys to move as vectors
SCANNED_TILES = 32  # of a mask, that a decode CTA which `trims` reads before its main loop
INT8_FEATURES = 32  # that one int8 MMA sums over
INT8_KEY_PADDING = 64  # quantised keys are stored in multiples of this, which is the portable kernel's longest tile
HALF_SUM_KEYS = 1024  # whose weighted values an int8 forward sums in float16, before it adds them to float32
SCORE_CELL = 128  # queries and keys; see kernels/common/score_block.py
_LARGEST_COMPILED_PAGE = 1024
_BIAS_TILE = 64
_BIAS_CTAS = 1024  # enough to fill any card


class Role(KernelRole):
    """The portable kernels."""

    APPEND = "append to the cache"
    SUMMARISE = "summary of the keys"  # these two prepare for a forward in int8
    QUANTISE = "keys to int8"
    NOTE_CHANGES = "check of the mask's tensors"  # before each list, if a mask function has any tensors beside it
    KEY_LIST = "forward list of tiles"
    FORWARD = "forward"
    DECODE = "forward over split keys"  # in place of FORWARD, for few queries
    COMBINE = "forward merge"
    PREPROCESS = "backward row terms"
    D_KEY_LIST = "backward list of dQ's tiles"
    D_QUERY_LIST = "backward list of dK's tiles"
    BACKWARD = "backward dQ dK dV"
    COMBINE_DKDV = "backward sum"
    D_BIAS = "backward dBias"
    # For a problem with a tangent, in place of FORWARD and BACKWARD.
    JVP = "forward mode"
    DOUBLE_BACKWARD = "second derivatives"
    # Large heads have these two in place of all the above.
    SOFTMAX = "forward softmax"
    D_SOFTMAX = "backward softmax"
    # Or, in place of D_SOFTMAX, these two after PREPROCESS.
    D_SCORES = "backward P dS"
    D_PRODUCTS = "backward products"


LISTS = (Role.KEY_LIST, Role.D_KEY_LIST, Role.D_QUERY_LIST)
FORWARDS = (Role.FORWARD, Role.DECODE, Role.JVP)  # a problem has one of these at most
QUANTISING = (Role.SUMMARISE, Role.QUANTISE)
FORWARD_PASS = (Role.APPEND, *QUANTISING, Role.NOTE_CHANGES, Role.KEY_LIST, Role.FORWARD, Role.DECODE, Role.COMBINE)
BACKWARDS = (Role.BACKWARD, Role.DOUBLE_BACKWARD)  # and one of these at most
SOFTMAXES = (Role.SOFTMAX, Role.D_SOFTMAX)
LARGE_HEAD_BACKWARD = (Role.PREPROCESS, Role.D_SCORES, Role.D_PRODUCTS)


class Access(enum.Enum):
    """How a mask or bias can be read."""

    ONE_ROW = "one row for all queries"
    VECTORS = "aligned rows"
    ROWS = "unaligned rows"
    SCATTERED = "any strides"
    BITS = "32 keys to a word"


class TableKind(NamedTuple):
    """The compile-time description of one mask or bias. Both are tables over the queries and keys."""

    access: Access
    dtype: torch.dtype
    block: int = 1  # queries and keys that one element stands for


def alignment_of(dtype: torch.dtype, head_size: int, value_size: int) -> int:
    """The number of elements on a multiple of which every row of the query, key and value starts."""
    return math.gcd(16 // dtype.itemsize, head_size, value_size)


class Variant(NamedTuple):
    dtype: torch.dtype
    head_size: int
    value_size: int
    folded: bool = True  # the scale is folded into the exponential; see kernels/common/scores.py
    left: bool = False  # the band has a left bound, as a sliding window does
    right: bool = False  # it has a right bound, as a causal mask does
    lengths: bool = False  # each batch has its own number of keys
    packed: bool = False  # varlen: a batch holds several sequences
    whole_tiles: bool = False  # the lengths are multiples of every tile
    one_key_tile: bool = False  # one tile holds all the keys
    splits_keys: bool = False  # a CTA's warpgroups can split the keys, to shorten a last wave that is thin
    tabled: bool = False  # persistent CTAs claim their work tiles from a table, as they come free
    trims: bool = False  # decoding finds the range of keys that the masks leave, and needs no block list
    bias_by_row: bool = False  # the heads that are packed into a decode tile have different biases
    softcap: bool = False
    alibi: bool = False
    sinks: bool = False
    grouped: bool = False  # GQA
    dropout: bool = False
    masks: tuple[TableKind, ...] = ()
    bias: TableKind | None = None
    lse_gradient: bool = False
    d_bias_dtype: torch.dtype | None = None
    allow_tf32: bool = False
    query_tangent: bool = False
    key_tangent: bool = False
    value_tangent: bool = False
    bias_tangent: TableKind | None = None
    cache: CacheKind | None = None  # its page size is 0 unless the kernel is compiled for it
    int8: bool = False  # query-key products are in int8
    shares_scales: bool = False  # and keys that one thread holds share a scale
    half_values: bool = False  # and P @ V takes a float16 copy of the values
    rule: KernelFunction | None = None  # the mask function
    score: KernelFunction | None = None
    learns: bool = False  # the score function's learnt tensors need a gradient

    @property
    def aligned_keys(self) -> bool:
        """Whether the kernels count on a number of keys that is a multiple of ROW_ALIGNMENT."""
        tables = (*self.masks, self.bias, self.bias_tangent)
        return any(kind is not None and kind.access is Access.VECTORS for kind in tables)

    @property
    def sparse(self) -> bool:
        """Whether more than causality hides keys."""
        return self.left or self.lengths or self.packed or bool(self.masks or self.rule)

    @property
    def by_length(self) -> bool:
        """Whether one layout alone says how long each main loop is, so that the tiles can be sorted once."""
        is_alone = not (self.left or self.right or self.packed or self.rule)
        return len(self.masks) == 1 and self.masks[0].block > 1 and is_alone

    @property
    def dense_masks(self) -> bool:
        """Whether a mask has an element for each query and key."""
        return any(kind.block == 1 and kind.access is not Access.ONE_ROW for kind in self.masks)

    @property
    def masked_per_query(self) -> bool:
        return self.rule is not None or any(kind.access is not Access.ONE_ROW for kind in self.masks)

    @property
    def one_bias_row(self) -> bool:
        """Whether one row of the bias serves a whole tile."""
        return self.bias is not None and self.bias.access is Access.ONE_ROW and not self.bias_by_row

    @property
    def score_extras(self) -> int:
        """The number of things that are applied to each score, and compete for registers."""
        return sum(map(bool, (self.bias, self.dropout, self.alibi, self.softcap, self.dense_masks, self.score)))

    @property
    def folds_query_scale(self) -> bool:
        return self.int8 and self.folded and not self.softcap

    @property
    def alignment(self) -> int:
        return alignment_of(self.dtype, self.head_size, self.value_size)

    def for_role(self, role: KernelRole) -> Variant:
        """This variant without what the role ignores, so that more calls share its kernel."""
        if role in SOFTMAXES:
            return Variant(self.dtype, 1, 1)
        if role is Role.NOTE_CHANGES:
            return Variant(torch.float32, 1, 1)
        if role in LISTS:
            return Variant(torch.float32, 1, 1, masks=self.masks, rule=self.rule)
        bare = Variant(self.dtype, self.head_size, self.value_size)
        if role in (Role.COMBINE_DKDV, Role.COMBINE):
            return bare
        if role in QUANTISING:
            return bare._replace(lengths=self.lengths, packed=self.packed, int8=True, half_values=self.half_values)
        if role is Role.APPEND:
            return bare._replace(packed=self.packed, cache=self.cache)
        if role is Role.PREPROCESS:
            return bare._replace(folded=self.folded, lse_gradient=self.lse_gradient)
        shared = self._replace(lse_gradient=False, d_bias_dtype=self.d_bias_dtype if role is Role.D_BIAS else None)
        shared = shared._replace(learns=self.learns and role is Role.BACKWARD)
        if role is Role.DECODE:  # it is memory-bound, so band and GQA code that a call does not need is free
            return shared._replace(left=True, right=True, grouped=True)
        return shared._replace(sinks=self.sinks and role is Role.FORWARD)


class Tile(NamedTuple):
    """A kernel's tile sizes and launch settings."""

    queries: int
    keys: int
    warps: int
    stages: int
    dkdv: tuple[int, int] | None = None  # (queries, keys) of backward's dK/dV pass
    one_loop: bool = False  # one loop takes edge and inner key tiles alike; see kernels/common/mainloop.py
    dkdv_one_loop: bool = False  # the same for the dK/dV pass's query tiles
    registers: int | None = None  # a cap for each thread, which lets more CTAs share an SM
    features: int = 0  # of a large head, that a tile or a step of its loop takes

    def __str__(self) -> str:
        shapes = [(self.queries, self.keys), *([self.dkdv] if self.dkdv else [])]
        stages = "1 stage" if self.stages == 1 else f"{self.stages} stages"
        warps = "1 warp" if self.warps == 1 else f"{self.warps} warps"
        features = f" of {self.features} features" if self.features else ""
        return f"{' and '.join(f'{q} x {k}' for q, k in shapes)} tiles{features}, {warps}, {stages}"

    def of_dkdv(self) -> Tile:
        assert self.dkdv is not None
        return Tile(*self.dkdv, self.warps, self.stages, one_loop=self.dkdv_one_loop)


class Build(NamedTuple):
    """All that decides one kernel's code, the target apart."""

    role: KernelRole
    variant: Variant
    tile: Tile


def _table_kind(table: TableLayout, keys: int, block: int = 1) -> TableKind:
    if block > 1:
        return TableKind(Access.ROWS, table.dtype, block)  # a layout is contiguous
    if table.dtype == mask_bits.DTYPE:
        return TableKind(Access.BITS, table.dtype)
    *outer, query_stride, key_stride = table.strides
    if key_stride != 1 and keys > 1:
        return TableKind(Access.SCATTERED, table.dtype)
    if query_stride == 0:
        return TableKind(Access.ONE_ROW, table.dtype)
    aligned = table.aligned and all(n % ROW_ALIGNMENT == 0 for n in (*outer, query_stride, keys))
    return TableKind(Access.VECTORS if aligned else Access.ROWS, table.dtype)


def d_bias_form(problem: Problem) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype that the bias-gradient kernel writes.

    A bias without a query or key axis would leave too few CTAs if they summed over batches and heads as well.
    Its gradient per head is only linear in the length, so that is stored and summed afterwards. A small bias that many
    batches share, as in windowed attention, would also leave too few, so its batches are dealt out among several sums.
    """
    assert problem.bias is not None
    batches, heads, *rest = problem.bias.shape
    if rest != [problem.queries, problem.keys]:
        return (problem.batches, problem.heads, *rest), torch.float32
    sums = min(_BIAS_CTAS // (heads * math.prod(-(-length // _BIAS_TILE) for length in rest)), problem.batches)
    if batches < sums:
        return (sums, heads, *rest), torch.float32
    return problem.bias.shape, problem.bias.dtype


def _cache_kind(kind: CacheKind) -> CacheKind:
    """Kernels are compiled for the usual page sizes, which spares them a division for each key."""
    is_usual = kind.page_size.bit_count() == 1 and kind.page_size <= _LARGEST_COMPILED_PAGE
    return kind._replace(appends=False, page_size=kind.page_size if is_usual else 0)


def variant_of(problem: Problem) -> Variant:
    options, tangents = problem.options, problem.tangents[0] if problem.tangents else Needs()
    plain = problem.bias is None and not (problem.alibi or options.score)
    return Variant(
        problem.dtype,
        problem.head_size,
        problem.value_size,
        # Folding rounds scale * log2(e) apart from the row max, which float32 results would show.
        folded=plain and problem.dtype != torch.float32 and 2.0**-60 < options.score_gain < 2.0**60,
        left=options.band.has_left,
        right=options.band.has_right,
        lengths=problem.lengths,
        packed=problem.packed > 0,
        softcap=options.softcap is not None,
        alibi=problem.alibi,
        sinks=problem.sinks > 0,
        grouped=problem.group > 1,
        dropout=options.dropout > 0,
        masks=tuple(
            _table_kind(mask, problem.keys, block) for mask, block in zip(problem.masks, options.blocks, strict=True)
        ),
        bias=problem.bias and _table_kind(problem.bias, problem.keys),
        lse_gradient=options.return_lse,
        d_bias_dtype=d_bias_form(problem)[1] if problem.needs.bias else None,
        allow_tf32=problem.allow_tf32,
        query_tangent=tangents.query,
        key_tangent=tangents.key,
        value_tangent=tangents.value,
        bias_tangent=problem.bias_tangent and _table_kind(problem.bias_tangent, problem.keys),
        cache=problem.cache and _cache_kind(problem.cache),
        int8=options.precision == INT8,
        half_values=options.precision == INT8,
        rule=kernel_function(options.rule, problem),
        score=kernel_function(options.score, problem),
        learns=problem.needs.learnt,
    )


def pieces(size: int, narrowest: int = 16) -> tuple[int, int]:
    """Two widths, each a power of two from `narrowest` up or 0, that together cover a head."""
    size = -(-size // narrowest) * narrowest
    whole = max(1 << (size - 1).bit_length(), 16)
    main = whole // 2
    tail = max(1 << (size - main - 1).bit_length(), 16)
    return (whole, 0) if main + tail >= whole else (main, tail)
