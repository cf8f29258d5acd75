"""The dK/dV pass and the dQ pass, in one launch.

Neither needs the other, and no result has two writers, so nothing is added atomically and the bits repeat. Sharing a
grid lets each pass use the processors that the other leaves idle.
"""

import triton
import triton.language as tl

from .backward_keys import KeyGradients, key_gradients
from .backward_query import query_gradient
from .lists import Lists
from .ordering import wait_for_inputs
from .scores import Scoring
from .sequences import Sizes
from .spec import Spec
from .terms import Operands
from .views import View


@triton.jit
def attention_backward(
    operands: Operands,
    d_query: View,
    results: KeyGradients,
    key_programs: tl.tensor,
    lists: Lists,
    query_lists: Lists,
    scoring: Scoring,
    sizes: Sizes,
    spec: Spec,
    key_spec: Spec,
) -> None:
    wait_for_inputs(spec)
    # The dK/dV programs run longer, so they start first.
    if tl.program_id(0) < key_programs:
        key_gradients(tl.program_id(0), operands, results, query_lists, scoring, sizes, key_spec)
    else:
        query_gradient(tl.program_id(0) - key_programs, operands, d_query, lists, scoring, sizes, spec)
