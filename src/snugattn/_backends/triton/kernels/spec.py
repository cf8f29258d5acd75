"""What a kernel knows when it is compiled. No length belongs here."""

from typing import NamedTuple

import triton.language as tl


class Head(NamedTuple):
    """A head of `size` features held as two power-of-two pieces, such as 80 = 64 + 16. `tail` is 0 for one piece."""

    size: tl.constexpr
    main: tl.constexpr
    tail: tl.constexpr


class TableForm(NamedTuple):
    """How a mask or bias lies in memory."""

    present: tl.constexpr
    per_query: tl.constexpr  # False: one row serves every query
    unit_stride: tl.constexpr  # along the keys


class Spec(NamedTuple):
    block_q: tl.constexpr
    block_k: tl.constexpr
    qk: Head
    v: Head
    mask: TableForm
    bias: TableForm
    one_loop: tl.constexpr  # every tile of keys is an edge tile; see bounds.py
    edge_stages: tl.constexpr
    wide_terms: tl.constexpr  # see terms.py
    early_launch: tl.constexpr  # see ordering.py
    precision: tl.constexpr  # how products are taken; see views.py
    folded: tl.constexpr  # the scale is folded into the exponent; see scores.py
    causal: tl.constexpr
    grouped: tl.constexpr
    dropout: tl.constexpr
    lse_gradient: tl.constexpr
