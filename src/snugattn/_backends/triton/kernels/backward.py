"""The dK/dV pass and the dQ pass, in one launch, after backward_preprocess.py.

Short sequences leave most of a card idle in either pass alone, and sharing a grid lets each use the SMs that the other
leaves. Neither needs the other, and no result has two writers, so nothing is added atomically and the gradients are
deterministic. The one exception is that of a score function's learnt tensors, to which the dQ pass adds. With few keys,
a single pass of five matmuls in plain Triton was no faster.
"""

import triton
import triton.language as tl

from .backward_dkdv import KeyGradients, compute_dkdv
from .backward_dq import LearntGradient, compute_dq
from .common.backward_operands import Operands
from .common.block_lists import BlockLists
from .common.pdl import wait_for_inputs
from .common.scores import Scoring
from .common.seqlen import Sizes
from .common.spec import Spec
from .common.tile_ops import View


@triton.jit
def attention_backward(
    operands: Operands,
    d_query: View,
    results: KeyGradients,
    dkdv_ctas: tl.tensor,
    lists: BlockLists,
    query_lists: BlockLists,
    scoring: Scoring,
    sizes: Sizes,
    d_learnt: LearntGradient,
    spec: Spec,
    key_spec: Spec,
) -> None:
    wait_for_inputs(spec)
    # The dK/dV CTAs run longer, so they start first.
    if tl.program_id(0) < dkdv_ctas:
        compute_dkdv(tl.program_id(0), operands, results, query_lists, scoring, sizes, key_spec)
    else:
        compute_dq(tl.program_id(0) - dkdv_ctas, operands, d_query, d_learnt, lists, scoring, sizes, spec)
