"""From Q @ K.T to scores and softmax weights: the one definition that forward and backward share.

score = f(gain * logit) + ALiBi + bias, or -inf where the key is hidden, where f is any score function. Without softcap,
the logit is q . k and the gain is the softmax scale. With it, they are tanh(q . k * scale / cap) and the cap. `queries`
and `keys` are index tensors that broadcast to the tile's shape, so the same code serves a tile and its transpose.

A `folded` kernel has no score function, bias or ALiBi, and a positive gain, which it folds into exp2's argument as
FlashAttention does. Its scores are the bare logits and its row max is in base 2, so that a weight costs one
multiply-add and one exponential. Other kernels subtract the row max before they change base, because
finfo.min * log2(e) would overflow.

Folding rounds the row max but not the scaled logits that it is subtracted from, and for huge scores the exponential of
the difference would overflow. Forward avoids that with `gain_for`, and the other passes with `subtract_shift`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .block_range import in_band
from .dropout import Dropout, HeadDropout, head_dropout, keep_mask
from .elementwise import LOG2_E, approximate_tanh, float_tanh
from .mask_loads import HeadTable, Table, head_table, load_bit_mask, load_block_mask, load_elements
from .seqlen import SeqlenInfo, Sizes, flat_head_index, inside
from .spec import Spec, TableForm

_HUGE_MAX = tl.constexpr(2.0**28)  # in base 2. Up to here, rounding it moves the top weight by at most 2^8
_SMALL_HEAD = tl.constexpr(64)  # above it a second branch for masking costs more than it saves


class Scoring(NamedTuple):
    """All that a call applies between Q @ K.T and the weights."""

    scale: tl.tensor
    gain: tl.tensor  # the cap if there is one, else the scale
    scale_over_cap: tl.tensor
    masks: tl.tuple  # of `Table`s; without masks it holds one that is never read
    bias: Table
    alibi: Table
    dropout: Dropout
    for_rule: tl.tuple  # the mask function's arguments; without any it holds one that is never read
    for_score: tl.tuple  # the score function's


class Scorer(NamedTuple):
    """`Scoring` bound to one sequence, and to one head or a column of packed GQA heads."""

    scoring: Scoring
    sizes: Sizes
    sequence: SeqlenInfo
    head: tl.tensor
    mask_head: tl.tensor  # always one head, since packed heads share their masks
    bias_head: tl.tensor  # the same, unless `spec.bias_by_row`
    slope: tl.tensor  # ALiBi's
    dropout: HeadDropout


class TileInputs(NamedTuple):
    """The positions of a tile of scores, with the bias and dense masks that were loaded before its matmul."""

    queries: tl.tensor
    keys: tl.tensor
    start: tl.tensor  # the first position on the main loop's axis
    first_key: tl.tensor
    bias: tl.tensor
    masks: tl.tensor


@triton.jit
def packed_heads_scorer(
    scoring: Scoring, sizes: Sizes, sequence: SeqlenInfo, head: tl.tensor, first_head: tl.tensor, spec: Spec
) -> Scorer:
    slope = tl.load(head_table(scoring.alibi, sequence.index, head).pointer) if spec.alibi else scoring.scale
    dropout = head_dropout(scoring.dropout, flat_head_index(sizes, sequence, head), spec.dropout)
    return Scorer(scoring, sizes, sequence, head, first_head, head if spec.bias_by_row else first_head, slope, dropout)


@triton.jit
def scorer_at(scoring: Scoring, sizes: Sizes, sequence: SeqlenInfo, head: tl.tensor, spec: Spec) -> Scorer:
    return packed_heads_scorer(scoring, sizes, sequence, head, head, spec)


@triton.jit
def with_gain(scoring: Scoring, gain: tl.tensor) -> Scoring:
    """The scoring with another gain. In a folded forward that may differ from row to row."""
    scale, _, scale_over_cap, masks, bias, alibi, dropout, for_rule, for_score = scoring
    return Scoring(scale, gain, scale_over_cap, masks, bias, alibi, dropout, for_rule, for_score)


@triton.jit
def logits_of(qk: tl.tensor, scorer: Scorer, spec: Spec) -> tl.tensor:
    """Q @ K.T as it is, or with softcap tanh(qk * scale / cap)."""
    if spec.softcap:
        qk = qk * scorer.scoring.scale_over_cap
        qk = approximate_tanh(qk) if spec.approximate_tanh else float_tanh(qk)
    return qk


@triton.jit
def times_logit_slope(values: tl.tensor, logits: tl.tensor, spec: Spec) -> tl.tensor:
    """Carries a gradient or a tangent through `logits_of`, whose slope is 1 without softcap."""
    if spec.softcap:
        values = values * (1.0 - logits * logits)
    return values


@triton.jit
def add_logit_curvature(
    t_d_scores: tl.tensor, d_scores: tl.tensor, logits: tl.tensor, t_qk: tl.tensor, scorer: Scorer, spec: Spec
) -> tl.tensor:
    """Adds to dS's tangent the term that comes from the tangent of `times_logit_slope`'s own slope."""
    if spec.softcap:
        t_d_scores -= 2.0 * scorer.scoring.scale_over_cap * logits * t_qk * d_scores
    return t_d_scores


@triton.jit
def load_bias(table: Table, form: TableForm, scorer: Scorer, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    bias = head_table(table, scorer.sequence.batch, scorer.bias_head)
    return load_elements(bias, form, scorer.sizes, queries, keys, True)


@triton.jit
def _mask(index: tl.constexpr, scorer: Scorer) -> HeadTable:
    return head_table(scorer.scoring.masks[index], scorer.sequence.batch, scorer.mask_head)


@triton.jit
def apply_cheap_masks(
    visible: tl.tensor, scorer: Scorer, queries: tl.tensor, keys: tl.tensor, start: tl.tensor, spec: Spec
) -> tl.tensor:
    """Narrows `visible` by the masks that are cheap to load: block-sparse layouts, and masks of one row."""
    for index in tl.static_range(spec.mask_count):
        mask = _mask(index, scorer)
        if spec.masks[index].present and spec.masks[index].block > 1:
            visible = visible & load_block_mask(mask, spec.masks[index], scorer.sizes, queries, keys, start, spec)
        elif spec.masks[index].present and not spec.masks[index].per_query:
            visible = visible & (load_elements(mask, spec.masks[index], scorer.sizes, queries, keys, True) != 0)
    return visible


@triton.jit
def _load_dense_masks(scorer: Scorer, queries: tl.tensor, keys: tl.tensor, wanted: tl.tensor, spec: Spec) -> tl.tensor:
    """Loads the masks that have a byte for each query and key. The result is 0 where any of them hides the key."""
    least = tl.cast(255, tl.uint8)
    for index in tl.static_range(spec.mask_count):
        if spec.masks[index].block == 1 and spec.masks[index].per_query and not spec.masks[index].bits:
            found = load_elements(_mask(index, scorer), spec.masks[index], scorer.sizes, queries, keys, wanted)
            least = tl.minimum(least, found.to(tl.uint8))
    return least


@triton.jit
def load_tile_inputs(
    scorer: Scorer,
    queries: tl.tensor,
    keys: tl.tensor,
    start: tl.tensor,
    first_key: tl.tensor,
    apply_mask: tl.tensor,
    spec: Spec,
) -> TileInputs:
    """Loads a tile's bias and dense masks.

    Call it before the tile's first matmul: if a large load follows that, Triton computes the softmax twice. Backward
    has no online softmax, so it loads dense masks only as it applies them (`spec.masks_read` is "when applied").
    Forward loads them here: through the pipeline if their rows are aligned ("ahead"), else under a branch ("early").
    """
    bias = tl.cast(0.0, tl.float32)
    if spec.bias.present:
        bias = load_bias(scorer.scoring.bias, spec.bias, scorer, queries, keys)
    masks = tl.cast(1, tl.uint8)
    if spec.masks_read == "ahead":
        masks = _load_dense_masks(scorer, queries, keys, apply_mask, spec)
    elif spec.masks_read == "early":
        masks = tl.broadcast_to(masks, (queries + keys).shape)
        if apply_mask:
            masks = _load_dense_masks(scorer, queries, keys, True, spec)
    return TileInputs(queries, keys, start, first_key, bias, masks)


@triton.jit
def _in_sequence_and_band(scorer: Scorer, inputs: TileInputs, spec: Spec) -> tl.tensor:
    visible = in_band(scorer.sequence, inputs.queries, inputs.keys, spec)
    if spec.loops_over_queries:  # a pass that owns its queries stores nothing for those outside the sequence
        visible = visible & inside(scorer.sequence.queries, inputs.queries)
    return visible


@triton.jit
def _apply_masks(visible: tl.tensor, scorer: Scorer, inputs: TileInputs, spec: Spec) -> tl.tensor:
    """Narrows `visible` by every mask, the mask function included."""
    if spec.has_rule:
        visible = visible & spec.rule(
            scorer.sequence.batch, scorer.mask_head, inputs.queries, inputs.keys, inputs.start, scorer.scoring.for_rule
        )
    if spec.masks_read == "when applied":
        visible = visible & (_load_dense_masks(scorer, inputs.queries, inputs.keys, True, spec) != 0)
    for index in tl.static_range(spec.mask_count):
        if spec.masks[index].bits:
            mask = _mask(index, scorer)
            visible = visible & load_bit_mask(
                mask, spec.masks[index], scorer.sizes, inputs.queries, inputs.keys, inputs.first_key
            )
    return apply_cheap_masks(visible, scorer, inputs.queries, inputs.keys, inputs.start, spec) & (inputs.masks != 0)


@triton.jit
def visible_keys(scorer: Scorer, inputs: TileInputs, spec: Spec) -> tl.tensor:
    """Whether each query sees each key, by the sequence, the band and every mask."""
    return _apply_masks(_in_sequence_and_band(scorer, inputs, spec), scorer, inputs, spec)


@triton.jit
def _hidden_unless(visible: tl.tensor, scores: tl.tensor, spec: Spec) -> tl.tensor:
    if spec.has_rule and spec.takes_ptx:
        # LLVM would make a choice for each of the function's conditions, and turn a short branch into more choices.
        choice: tl.constexpr = "selp.f32 $0, $1, 0fFF800000, $2;"
        scores = tl.inline_asm_elementwise(choice, "=f,f,b", [scores, visible], tl.float32, is_pure=False, pack=1)
    else:
        scores = tl.where(visible, scores, -float("inf"))
    return scores


@triton.jit
def _crosses_an_end(scorer: Scorer, start: tl.tensor, spec: Spec) -> tl.tensor:
    rows = scorer.sequence.queries if spec.loops_over_queries else scorer.sequence.keys
    return (start < rows.first) | (start + (spec.block_q if spec.loops_over_queries else spec.block_k) > rows.stop)


@triton.jit
def compute_scores(
    logits: tl.tensor, scorer: Scorer, inputs: TileInputs, apply_mask: tl.tensor, spec: Spec
) -> tl.tensor:
    """Applies the gain, the score function, the bias, ALiBi and, if `apply_mask`, the masks.

    Each rounding is spelt out as a multiply-add, or the compiler could fuse it differently in each kernel.
    """
    scores = logits
    if spec.has_score:
        scores = spec.score(
            logits,
            scorer.scoring.gain,
            scorer.sequence.batch,
            scorer.head,
            inputs.queries,
            inputs.keys,
            inputs.start,
            scorer.scoring.for_score,
        )
        if spec.bias.present:
            scores += inputs.bias.to(tl.float32)
    elif not spec.folded:
        scores = tl.fma(scores, scorer.scoring.gain, inputs.bias.to(tl.float32))
    if spec.alibi:
        diagonal = inputs.queries + (scorer.sequence.keys.stop - scorer.sequence.queries.stop)
        scores = tl.fma(-scorer.slope, tl.abs(diagonal.to(tl.float32) - inputs.keys.to(tl.float32)), scores)
    unmasked = scores
    if spec.has_rule and spec.qk.size <= _SMALL_HEAD and not (spec.left or spec.right):
        # A function may mask most tiles, so the sequence's ends, which few of them cross, have a branch of their own.
        if apply_mask:
            scores = _hidden_unless(_apply_masks(tl.cast(True, tl.int1), scorer, inputs, spec), scores, spec)
        if _crosses_an_end(scorer, inputs.start, spec):
            scores = _hidden_unless(_in_sequence_and_band(scorer, inputs, spec), scores, spec)
    elif apply_mask:
        scores = _hidden_unless(visible_keys(scorer, inputs, spec), scores, spec)
    if spec.chains_matmuls:
        # Triton gives each warp whole rows only if it sees that one matmul feeds the next, and it cannot see through a
        # branch. This choice is never taken, which only LLVM finds out.
        scores = tl.where((inputs.start | 1) == 0, unmasked, scores)
    return scores


@triton.jit
def through_score_function(
    d_scores: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    scorer: Scorer,
    inputs: TileInputs,
    learnt_total: tl.tensor,
    first_query: tl.tensor,
    spec: Spec,
) -> tl.tensor:
    """Carries dS back through any score function. With `spec.learns`, it adds to the learnt tensors' gradient too."""
    if spec.learns:
        exists = inside(scorer.sequence.queries, inputs.queries)
        d_scores, weights = tl.where(exists, d_scores, 0.0), tl.where(exists, weights, 0.0)
    if spec.has_score:
        d_scores = spec.score_gradient(
            d_scores,
            weights,
            learnt_total,
            first_query,
            logits,
            scorer.scoring.gain,
            scorer.sequence.batch,
            scorer.head,
            inputs.queries,
            inputs.keys,
            inputs.start,
            scorer.scoring.for_score,
        )
    return d_scores


@triton.jit
def apply_dropout(values: tl.tensor, scorer: Scorer, queries: tl.tensor, keys: tl.tensor, spec: Spec) -> tl.tensor:
    if spec.dropout:
        values = values * tl.where(keep_mask(scorer.dropout, queries, keys), scorer.dropout.gain, 0.0)
    return values


@triton.jit
def is_huge(max_score: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """Whether a folded row's max is beyond `_HUGE_MAX`. The gain is in base 2."""
    return tl.abs(max_score) > tl.cast(_HUGE_MAX, tl.float32) / gain


@triton.jit
def gain_for(max_score: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """The gain of each folded row, in base 2. For a huge row it is rounded up to a power of two.

    That makes the row max exact and its top weight 1. Every lower score is at least a float32 step away, so its
    weight is below 2^-16 with either gain.
    """
    bits = tl.cast(gain, tl.float32).to(tl.int32, bitcast=True)
    power_of_two = ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(is_huge(max_score, gain), power_of_two, gain)


@triton.jit
def subtract_shift(scores: tl.tensor, shift: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """Subtracts each row's shift from folded scores, rounded as the saved row max was, so the top one becomes 0."""
    return (tl.fma(scores, gain, 0.0) - shift) * (1.0 / gain)


@triton.jit
def unnormalised_weights(scores: tl.tensor, row_max: tl.tensor, gain: tl.tensor, spec: Spec) -> tl.tensor:
    """exp(score - row_max), for a row max above -inf. Only a folded kernel uses the gain, which is in base 2."""
    if spec.folded:
        exponent = tl.fma(scores, gain, row_max * -1.0)  # Triton's minus sign would cost a subtraction from 0
    else:
        exponent = (scores - row_max) * LOG2_E
    return tl.exp2(exponent)


@triton.jit
def recompute_weights(
    scores: tl.tensor, base: tl.tensor, correction: tl.tensor, has_shifts: tl.tensor, scorer: Scorer, spec: Spec
) -> tl.tensor:
    """Forward's weights P, from `load_base_and_correction`. Unless `has_shifts`, every row's shift must be 0."""
    if spec.folded:  # noqa: SIM102 - only this is known at compile time
        if has_shifts:
            scores = subtract_shift(scores, correction, scorer.scoring.gain)
    weights = unnormalised_weights(scores, base, scorer.scoring.gain * LOG2_E, spec)
    if not spec.folded:
        weights = weights * correction
    return weights
