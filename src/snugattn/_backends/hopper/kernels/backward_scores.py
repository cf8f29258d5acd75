"""From a consumer's K @ Q.T to its scores in backward. Tiles are (keys, queries)."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...triton.kernels.common.scores import subtract_shift
from ...triton.kernels.common.seqlen import SeqlenInfo
from . import tile_ops
from .backward_params import BackwardParams
from .backward_pre_post import LARGEST_SHIFT, SHIFT
from .backward_scheduler import BackwardWorkTile
from .key_rows import load_key_row
from .spec import ROWS, HopperSpec, tile_start


@gluon.jit
def load_row(lse_delta: gl.shared_memory_descriptor, which: gl.constexpr) -> gl.tensor:
    """Loads one row of a tile's `lse_delta`, such as DELTA, with a broadcast axis for the keys."""
    return lse_delta.slice(which * ROWS, ROWS).load(gl.SliceLayout(0, tile_ops.mma_layout(ROWS)))[None, :]


@gluon.jit
def any_shift(lse_delta: gl.shared_memory_descriptor) -> gl.tensor:
    return tile_ops.load_scalar(lse_delta.slice(LARGEST_SHIFT * ROWS, 1)) > 0.0


@gluon.jit
def own_key_row(work: BackwardWorkTile, first_key: gl.tensor, params: BackwardParams, spec: HopperSpec) -> gl.tensor:
    """The key row of a consumer's keys, with a broadcast axis for the queries. A GQA group's heads must share it."""
    sequence, head = work.sequence, work.place.key_head * params.sizes.group
    keys = tile_start(sequence.keys, first_key, ROWS) + gl.arange(0, ROWS, gl.SliceLayout(1, tile_ops.mma_layout(ROWS)))
    return load_key_row(params.scoring, params.sizes, sequence.batch, head, keys, spec)[:, None]


@gluon.jit
def _masked(
    scores: gl.tensor, first_query: gl.tensor, first_key: gl.tensor, sequence: SeqlenInfo, spec: HopperSpec
) -> gl.tensor:
    """Masks the keys that a ragged tile repeats (see `tile_start`), and those outside the band."""
    keys = (
        tile_start(sequence.keys, first_key, ROWS) + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))[:, None]
    )
    if spec.causal:
        scores = tile_ops.masked_before(scores, gl.where(keys >= first_key, keys - sequence.high - first_query, ROWS))
    else:
        scores = gl.where(keys >= first_key, scores, -float("inf"))
    if spec.left:
        scores = tile_ops.masked_after(scores, keys - sequence.low - first_query)
    return scores


@gluon.jit
def _needs_mask(first_query: gl.tensor, first_key: gl.tensor, sequence: SeqlenInfo, spec: HopperSpec) -> gl.tensor:
    start = tile_start(sequence.keys, first_key, ROWS)
    needed = start < first_key
    if spec.causal:
        needed = needed | (start + ROWS - 1 > first_query + sequence.high)
    if spec.left:
        needed = needed | (start < first_query + ROWS - 1 + sequence.low)
    return needed


@gluon.jit
def scores_of(
    logits: gl.tensor,
    key_row: gl.tensor,
    lse_delta: gl.shared_memory_descriptor,
    has_shifts: gl.tensor,
    first_query: gl.tensor,
    first_key: gl.tensor,
    work: BackwardWorkTile,
    params: BackwardParams,
    spec: HopperSpec,
) -> gl.tensor:
    """The logits, or with a bias the scores in natural units, less their shifts and masked.

    Masking and shifts are behind one branch, since most tiles need neither.
    """
    scoring = params.scoring
    scores = gl.fma(logits, scoring.gain, key_row) if spec.bias else logits
    gain = 1.0 if spec.bias else scoring.gain
    unusual = _needs_mask(first_query, first_key, work.sequence, spec) | has_shifts
    if spec.key_rows and not spec.bias:
        unusual = unusual | (work.place.has_holes != 0)
    if unusual:
        if has_shifts:
            scores = subtract_shift(scores, load_row(lse_delta, SHIFT), gain)
        if spec.key_rows and not spec.bias:
            scores = gl.where(key_row < 0.0, key_row, scores)
        scores = _masked(scores, first_query, first_key, work.sequence, spec)
    return scores
