"""`snugattn.flex_attention`."""

import gc
import inspect
import weakref

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import snugattn
from snugattn._front.flex import block_table

from support.flex_calls import (
    assert_near,
    assert_same_with_gradients,
    causal,
    compiled,
    dense,
    distance,
    listing,
    operands,
    visible_in,
)
from support.versions import after_torch_2_6

needs_aux = pytest.mark.skipif(not hasattr(flex, "AuxRequest"), reason="torch has it since 2.9")


def block_mask(mask_mod=causal, queries=40, keys=56, batches=None, block=16):
    return flex.create_block_mask(mask_mod, batches, None, queries, keys, "cpu", block)


@needs_aux
def test_the_signature_is_pytorchs():
    ours, theirs = (inspect.signature(x).parameters.values() for x in (snugattn.flex_attention, flex.flex_attention))
    assert [(x.name, x.kind, x.default) for x in ours] == [(x.name, x.kind, x.default) for x in theirs]


def test_it_trains_with_both_functions_groups_and_shared_keys():
    documents, table = torch.tensor([[7], [25]]) < torch.arange(56), torch.randn(4, 96, requires_grad=True)
    mask_mod = flex.and_masks(causal, lambda b, h, q, k: documents[b, q] == documents[b, k])

    def score_mod(score, batch, head, query, key):
        return score + table[head, query - key + 55]

    given = operands(key_batches=1, key_heads=2)
    found = snugattn.flex_attention(*given, score_mod, block_mask(mask_mod, batches=2), 0.3, True, True)
    expected = dense(*given, score_mod, mask_mod, 0.3)
    found, expected = (torch.cat([x[0], x[1][..., None]], 3) for x in (found, expected))
    assert_same_with_gradients(found, expected, [*given, table])


@pytest.mark.parametrize("mask_mod", [None, causal])
@pytest.mark.parametrize(
    ("outer", "block"),
    [((1, 1), (16, 16)), ((2, 4), (16, 16)), ((2, 1), (16, 8)), ((1, 4), (8, 8)), ((3, 2), (32, 32))],
)
def test_the_lists_decide(outer, block, mask_mod):
    kinds = torch.randint(3, (*outer, -(-40 // block[0]), -(-56 // block[1])))
    given = operands()
    found = snugattn.flex_attention(*given, block_mask=listing(kinds, block, (40, 56), mask_mod))
    assert_same_with_gradients(found, dense(*given, None, visible_in(kinds, block, *given[:2], mask_mod))[0], given)


def test_lists_that_are_narrower_than_the_keys():
    kinds, given = torch.tensor([[[[0, 0, 0, 1], [0, 2, 1, 0], [0, 0, 0, 0]]]]), operands()
    found = snugattn.flex_attention(*given, block_mask=listing(kinds, (16, 16), (40, 56), width=1))
    assert_near(found, dense(*given, None, visible_in(kinds, (16, 16), *given[:2]))[0])


def test_a_slice_and_a_cropped_mask():
    query, key, value = operands(48, 48)
    whole, expected = block_mask(causal, 48, 48), dense(query, key, value, None, causal)[0]
    row = whole[:, :, 2:3]
    row.seq_lengths = whole.seq_lengths  # before torch 2.14, a slice keeps them by itself
    with pytest.raises(ValueError, match="3 rows of blocks for 48 queries, got 1"):
        snugattn.flex_attention(query, key, value, block_mask=row)
    row.mask_mod, row.seq_lengths = lambda b, h, q, k: q + 37 >= k, (1, 48)
    assert_near(snugattn.flex_attention(query[:, :, 37:38], key, value, block_mask=row), expected[:, :, 37:38])
    first = [x[:, :, :16] for x in (query, key, value)]
    assert_near(snugattn.flex_attention(*first, block_mask=whole._adjust(16, 16)), expected[:, :, :16])


def test_indices_are_int32_as_in_pytorchs_kernel():
    def wraps(batch, head, query, key):
        return (key + 1) * (1 << 30) > 0

    given, kinds = operands(), torch.ones(1, 1, 3, 4)
    expected = dense(*given, None, torch.arange(56) % 4 == 0)[0]
    assert_near(snugattn.flex_attention(*given, block_mask=listing(kinds, (16, 16), (40, 56), wraps)), expected)
    assert_near(snugattn.flex_attention(*given, lambda s, *at: torch.where(wraps(*at), s, -torch.inf)), expected)


@pytest.mark.parametrize("mask_mod", [None, causal])
@pytest.mark.parametrize("inference", [False, True])
def test_the_table_is_kept_until_the_lists_change(monkeypatch, mask_mod, inference):
    made, table_of = [], block_table.table_of
    monkeypatch.setattr(block_table, "table_of", lambda *given: made.append(1) or table_of(*given))
    given, kinds = operands(), torch.ones(1, 1, 3, 4)
    with torch.inference_mode(inference):
        mask = listing(kinds, (16, 16), (40, 56), mask_mod)
    attributes = set(vars(mask))

    def check():
        expected = dense(*given, None, visible_in(kinds, (16, 16), *given[:2], mask_mod))[0]
        assert_same_with_gradients(snugattn.flex_attention(*given, block_mask=mask), expected, given)

    with torch.inference_mode():
        snugattn.flex_attention(*given, block_mask=mask)
    check()
    assert len(made) == 1 + inference
    with torch.inference_mode(inference):
        mask.kv_num_blocks[..., 2] = 1
    kinds[..., 2, 1:] = 0
    check()
    mask.kv_num_blocks = torch.ones_like(mask.kv_num_blocks)
    kinds[..., 1:] = 0
    check()
    assert set(vars(mask)) == attributes
    lists, mask = weakref.ref(mask.kv_indices), None
    gc.collect()
    assert lists() is None


@needs_aux
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_largest_scores(dtype):
    # The rows hold ties, scores that overflow once they are magnified, and no visible key.
    gains = torch.tensor([1.0, 0.0, 1e-6, 1e12, 1e30], dtype=dtype).repeat(8)
    shifts = torch.zeros(40, dtype=dtype).index_fill(0, torch.tensor([5, 6]), torch.finfo(torch.float32).min)

    def score_mod(score, batch, head, query, key):
        return score * gains[query] + shifts[query]

    def mask_mod(batch, head, query, key):
        return query > key

    given = [x.detach().mul(4).round().requires_grad_() for x in operands(dtype=dtype)]  # so the products are exact
    _, aux = snugattn.flex_attention(*given, score_mod, block_mask(mask_mod), return_aux=flex.AuxRequest(True, True))
    _, lse, largest = dense(*given, score_mod, mask_mod)
    torch.testing.assert_close(aux.max_scores, largest.to(dtype), rtol=2 * torch.finfo(dtype).eps, atol=1e-17)
    assert_near(aux.lse, lse)
    assert (aux.lse.requires_grad, aux.max_scores.requires_grad) == (True, False)
    _, aux = snugattn.flex_attention(*given, return_aux=flex.AuxRequest(max_scores=True))
    assert aux.lse is None
    assert torch.equal(aux.max_scores, dense(*given)[2].to(dtype))
    assert snugattn.flex_attention(*given, return_aux=flex.AuxRequest())[1] == flex.AuxOutput(None, None)


@pytest.mark.parametrize(
    ("strides", "expected"),
    [((120, 8, 24, 1), (120, 8, 24, 1)), ((1, 80, 16, 2), (8, 80, 16, 1)), ((0, 8, 24, 1), (8, 16, 48, 1))],
    ids=["token major", "features not last", "expanded"],
)
def test_the_output_has_pytorchs_strides(strides, expected):
    query, (_, key, value) = torch.randn(240).as_strided((2, 3, 5, 8), strides), operands(5, 6, heads=3, size=8)
    found = snugattn.flex_attention(query, key, value)
    assert found.stride() == expected
    assert_near(found, dense(query, key, value)[0])


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"block_mask": lambda: block_mask(queries=41)}, ValueError, "40 queries and 56 keys, got one for 41 and 56"),
        ({"block_mask": lambda: block_mask(keys=55)}, ValueError, "got one for 40 and 55"),
        ({"block_mask": lambda: torch.ones(40, 56)}, TypeError, "must be a BlockMask"),
        ({"key": lambda: torch.ones(2, 2, 56, 16)}, ValueError, "enable_gqa"),
        ({"key": lambda: torch.ones(3, 4, 56, 16)}, ValueError, "batch size"),
        ({"query": lambda: torch.ones(4, 40, 16)}, ValueError, "4 axes"),
        ({"kernel_options": lambda: {"fwd_BLOCK_M": 64, "SM_SCALE": 2.0}}, ValueError, "'SM_SCALE'"),
        ({"return_lse": lambda: True, "return_aux": object}, ValueError, "return_aux"),
        ({"score_mod": lambda: lambda s, b, h, q, k: s + max(q, k)}, TypeError, "calls bool"),
    ],
)
def test_bad_input_is_refused(changes, error, words):
    given = dict(zip(("query", "key", "value"), operands(), strict=True))
    with pytest.raises(error, match=words):
        snugattn.flex_attention(**given | {name: make() for name, make in changes.items()})


@needs_aux
def test_one_graph_serves_every_length_and_mask():
    graphs, request = [], flex.AuxRequest(True, True)
    run = compiled(snugattn.flex_attention, lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    counts = []
    for queries, keys in ((40, 75), (90, 100)):
        given, kinds = operands(queries, keys), torch.randint(3, (1, 1, -(-queries // 16), -(-keys // 16)))
        output, aux = run(*given, block_mask=listing(kinds, (16, 16), (queries, keys), causal), return_aux=request)
        assert_near((output, *aux), dense(*given, None, visible_in(kinds, (16, 16), *given[:2], causal)))
        counts.append(len(graphs))
    assert counts[0] == counts[1]


@after_torch_2_6("cannot compile create_block_mask")
def test_a_compiled_model_makes_its_mask_and_checkpoints():
    def model(*given):
        mask = block_mask()
        return checkpoint(lambda *x: snugattn.flex_attention(*x, distance, mask), *given, use_reentrant=False)

    given = operands()
    assert_same_with_gradients(compiled(model, "aot_eager")(*given), dense(*given, distance, causal)[0], given)
