"""From a consumer's Q @ K.T to its scores in forward: the cap, the key row and the masks."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...triton.kernels.common.elementwise import approximate_tanh
from .forward_params import KernelParams
from .spec import ROWS, HopperSpec, tile_start
from .tile_ops import masked_after, masked_before
from .tile_scheduler import ForwardWorkTile


@gluon.jit
def has_key_row(work: ForwardWorkTile, spec: HopperSpec) -> gl.tensor:
    """Whether the keys come with a key row. Padding at a sequence's ends needs none, since it has been cut off."""
    return gl.to_tensor(True) if spec.bias else work.has_holes


@gluon.jit
def scores_of(
    qk: gl.tensor, work: ForwardWorkTile, stage: gl.tensor, params: KernelParams, spec: HopperSpec
) -> gl.tensor:
    """The logits, or with a bias the scores in natural units. Call it before the stage of keys is released."""
    scores = approximate_tanh(qk * params.scoring.scale_over_cap) if spec.softcap else qk
    if spec.key_rows:  # noqa: SIM102 - only this is known at compile time
        if has_key_row(work, spec):
            row = params.storage.key_rows.index(stage).load(gl.SliceLayout(0, qk.type.layout))[None, :]
            scores = gl.fma(scores, params.scoring.gain, row) if spec.bias else gl.where(row < 0.0, row, scores)
    return scores


@gluon.jit
def apply_mask(
    scores: gl.tensor,
    work: ForwardWorkTile,
    first_query: gl.tensor,
    first_key: gl.tensor,
    may_be_ragged: gl.constexpr,
    spec: HopperSpec,
) -> gl.tensor:
    """Masks the keys that a ragged tile repeats (see `tile_start`), and those outside the band."""
    sequence = work.sequence
    start = first_key
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))[:, None]
    if spec.left:  # its tiles are never ragged, but the lowest may start before the sequence
        edge = first_query + sequence.low - start
        if (edge + ROWS - 1 > 0) | (start < sequence.keys.first):
            scores = masked_before(scores, gl.maximum(edge + rows, sequence.keys.first - start))
    elif may_be_ragged:
        start = tile_start(sequence.keys, first_key, spec.block_k)
        if start < first_key:
            scores = masked_before(scores, first_key - start)
    if spec.causal:
        diagonal = first_query + sequence.high - start
        if diagonal < spec.block_k - 1:
            scores = masked_after(scores, diagonal + rows)
    return scores
