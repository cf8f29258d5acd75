"""The compile-time constants of a kernel. No sequence length belongs here."""

from typing import NamedTuple

import triton.language as tl


class Head(NamedTuple):
    """A head dimension of `size`, held as two power-of-two pieces, such as 80 = 64 + 16. `tail` is 0 for one piece."""

    size: tl.constexpr
    main: tl.constexpr
    tail: tl.constexpr


class TableForm(NamedTuple):
    """The memory layout of a mask or bias."""

    present: tl.constexpr  # False: there is none, or this kernel need not read it
    per_query: tl.constexpr  # False: one row serves every query
    unit_stride: tl.constexpr  # the stride along the keys is 1
    bits: tl.constexpr  # a mask with 32 keys in each element; see _core/mask_bits.py
    block: tl.constexpr  # how many queries and keys one element stands for
    rows: tl.constexpr  # a power of two that covers the rows of elements under one tile
    columns: tl.constexpr  # the same for the columns


class Spec(NamedTuple):
    """All that a portable kernel is specialised for.

    A tuple of constants that holds other tuples must end with a plain constant, as this one and `masks` do. Triton 3.5
    gives every field of such a tuple the type of its last one, and inside loops it rebuilds the fields from their
    types. A nested tuple in the last place would turn absent tables into present ones.
    """

    block_q: tl.constexpr  # queries in a tile
    block_k: tl.constexpr  # keys in a tile
    block_d: tl.constexpr  # features in a tile, where a large head is taken in slices
    qk: Head  # the head dimension of queries and keys
    v: Head  # the head dimension of values and outputs
    int8_keys: Head  # that of quantised keys, which are stored with the padding of their pieces
    masks: tuple[TableForm | tl.constexpr, ...]  # at least one mask's form, then a constant that means nothing
    mask_count: tl.constexpr  # how many masks the call has
    bias: TableForm  # the additive bias
    bias_tangent: TableForm  # its tangent, for JVP and double backward
    transposed: tl.constexpr  # tiles of scores are (keys, queries)
    loops_over_queries: tl.constexpr  # the pass sums over queries, so those outside the sequence must be hidden
    one_loop: tl.constexpr  # one main loop takes both inner and edge tiles, in place of a loop for each kind
    branches: tl.constexpr  # that one loop skips the masking of inner tiles by a run-time branch
    chains_matmuls: tl.constexpr  # the compiler is shown that Q @ K.T feeds P @ V across that branch
    whole_tiles: tl.constexpr  # no tile reaches outside the sequence
    all_inner: tl.constexpr  # every tile in the block list is wholly visible
    masks_read: tl.constexpr  # when dense masks are loaded: "never", or as `load_tile_inputs` explains
    prefetches_bias: tl.constexpr  # each tile's bias is prefetched in the step before
    bias_by_row: tl.constexpr  # the packed GQA heads of a decode tile have different biases
    scanned_keys: tl.constexpr  # keys of a one-row mask that decode scans to trim its range; 0 for no scan
    listed: tl.constexpr  # the main loop follows a block list
    by_length: tl.constexpr  # CTAs take their tiles in order of the block lists' lengths, longest first
    tiles_at_once: tl.constexpr  # tiles that the kernel which builds block lists examines in one step
    lse_delta_load: tl.constexpr  # floats of a query's `lse_delta` record that one load reads: 1, 2 or 4
    lane_sums: tl.constexpr  # row sums stay spread over a warp's lanes until the main loop ends
    pdl: tl.constexpr  # the kernel starts by programmatic dependent launch
    vector_atomics: tl.constexpr  # atomic adds take vectors, and so are quicker than a load and a store
    precision: tl.constexpr  # of matmuls: "ieee", "tf32", or with float32's accuracy "tf32x3" or "bf16x6"
    int8: tl.constexpr  # Q @ K.T is in int8; see int8.py
    folds_query_scale: tl.constexpr  # a query's int8 scale is folded into its row's gain
    shares_scales: tl.constexpr  # each tile of keys has only `SCALE_PERIOD` int8 scales, which repeat
    scale_doublings: tl.constexpr  # of a tile of the keys' scales, until it has an element for each thread
    half_values: tl.constexpr  # P @ V takes a float16 copy of the values, and has float16 sums; see half_sums.py
    takes_ptx: tl.constexpr  # inline PTX can be compiled
    transposes_values: tl.constexpr  # V is loaded in the order that Hopper's TF32 matmul needs
    folded: tl.constexpr  # the softmax scale is folded into the argument of exp2; see scores.py
    approximate_tanh: tl.constexpr  # softcap uses the card's own tanh, which has half precision
    softcap: tl.constexpr  # scores are capped by tanh
    alibi: tl.constexpr  # scores get ALiBi's penalty for distance
    has_rule: tl.constexpr  # there is a mask function
    has_score: tl.constexpr  # there is a score function
    rule: tl.constexpr  # these three are Triton functions, as ../../functions/source.py writes them, or else False
    score: tl.constexpr
    score_gradient: tl.constexpr
    learns: tl.constexpr  # the pass adds to the gradient of the score function's learnt tensors
    sinks: tl.constexpr  # each head has an attention sink in its softmax denominator
    left: tl.constexpr  # the band has a left bound, as a sliding window has
    right: tl.constexpr  # the band has a right bound, as a causal mask has
    lengths: tl.constexpr  # each batch has its own number of keys
    packed: tl.constexpr  # sequences are packed end to end (varlen)
    aligned: tl.constexpr  # a packed sequence's tiles start on multiples of the tile size, not at its first row
    cached: tl.constexpr  # the keys are in a KV cache, and `Sizes.table` is a `KVCache`
    paged: tl.constexpr  # that cache is paged
    page_size: tl.constexpr  # its pages' size, or 0 if that is known only at run time
    tile_pages: tl.constexpr  # the pages under a tile of keys, or 0 if each key looks up its own
    grouped: tl.constexpr  # several query heads may share a key head (GQA)
    dropout: tl.constexpr  # dropout is applied to the weights
    lse_gradient: tl.constexpr  # the log-sum-exp has a gradient too
    query_tangent: tl.constexpr  # the query has a tangent
    key_tangent: tl.constexpr  # the key has a tangent
    value_tangent: tl.constexpr  # the value has a tangent
