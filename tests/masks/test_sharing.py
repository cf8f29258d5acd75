"""A mask that layers share is prepared once, unless it depends on values that its caller may change."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import snugattn
from snugattn import masks
from snugattn._backends.triton.variant import LISTS
from snugattn.xformers import ops
from snugattn.xformers.components import attention as components
from snugattn.xformers.ops.fmha import attn_bias

from support.language import tiny
from support.recording import python_calls, record_launches
from support.sites import leaves, operands
from support.versions import needs_gluon


def attend(mask, keys=8, batches=1):
    torch.manual_seed(0)
    return snugattn.attention(*operands(batches, 2, 8, keys, 4), mask=mask)


@pytest.mark.parametrize(
    "make",
    [
        lambda: masks.KeyLengths([5]) & masks.Causal(),
        lambda: masks.Packed([0, 3, 8]),
        lambda: masks.BlockSparse(torch.ones(1, 1, dtype=torch.bool), 16),
        lambda: masks.Causal() & torch.ones(1, 1, 8, 8, dtype=torch.bool),
    ],
    ids=["lengths", "packed", "layout", "tensor"],
)
def test_it_is_resolved_once_and_still_checked_at_other_sizes(make):
    mask = make()
    attend(mask)
    assert "resolve" not in python_calls(lambda: attend(mask))
    for sizes in ({"keys": 4}, {"keys": 20}, {"batches": 2}):
        try:
            expected = attend(make(), **sizes)
        except ValueError as refusal:
            with pytest.raises(ValueError, match=str(refusal).partition(",")[0].partition("(")[0]):
                attend(mask, **sizes)
        else:
            assert torch.equal(attend(mask, **sizes), expected)
        attend(mask)


@pytest.mark.parametrize(
    ("values", "make"),
    [
        ([5], masks.KeyLengths),
        ([5], lambda x: masks.KeyLengths(x) & masks.KeyLengths([7])),
        ([0, 3, 6], masks.Packed),
        ([[[[True] * 8]]], lambda x: masks.Causal() & x),
        ([True] * 8, lambda x: masks.Causal() & x),
    ],
    ids=["lengths", "two lengths", "offsets", "tensor", "row"],
)
def test_a_change_that_no_version_counter_shows_is_seen(device, values, make):
    with torch.device(device):
        tensor = torch.tensor(values)
        mask = make(tensor)
        before = [attend(mask) for _ in range(2)][1]
        tensor.data.view(-1)[-1] = False if tensor.dtype == torch.bool else 4
        assert not torch.equal(attend(mask), before)
        assert torch.equal(attend(mask), attend(make(tensor.clone())))


def test_the_layers_of_a_model_by_name_share_their_padding_and_copy_none():
    model, tokens = tiny("llama", "snugattn"), torch.ones(2, 9, dtype=torch.long)
    padding = torch.arange(9) < torch.tensor([[9], [5]])
    model(tokens, attention_mask=padding)
    names = python_calls(lambda: model(tokens, attention_mask=padding))
    assert names.count("for_eager_call") == model.config.num_hidden_layers > names.count("resolve") == 1
    assert "_of_mask" not in names


def test_padding_beside_packed_documents_is_not_copied_either():
    model, tokens = tiny("llama", "snugattn"), torch.randint(20, (2, 6))
    padding, positions = torch.tensor([[1] * 6, [1] * 5 + [0]]), torch.tensor([[0, 1, 2, 0, 1, 2]] * 2)
    assert "_of_mask" not in python_calls(lambda: model(tokens, attention_mask=padding, position_ids=positions))


def layout():
    return masks.BlockSparse(torch.rand(8, 8) < 0.5, 32)


@needs_gluon
def test_layouts_are_listed_once_for_each_set_of_them_even_under_checkpointing(monkeypatch):
    launches, inputs = record_launches(monkeypatch, "H100"), leaves(*operands(1, 2, 256, 256, 64, torch.float16))

    def lists(mask):
        launches.clear()
        output = checkpoint(snugattn.attention, *inputs, mask=mask, use_reentrant=False)
        output.backward(output)
        return any(build.role in LISTS for build, *_ in launches)

    first, second, raw = layout(), layout(), torch.rand(256, 256) < 0.5
    assert [lists(mask) for mask in (first, first, first & second, first & second)] == [True, False, True, False]
    assert all(lists(mask) for mask in (first & layout(), first & layout(), first & raw, first & raw))


def test_a_sparse_matrix_of_xformers_is_not_copied():
    x, matrix = torch.randn(2, 9, 4, requires_grad=True), components.SparseCS(torch.eye(9))
    assert "_of_mask" not in python_calls(lambda: components.scaled_dot_product_attention(x, x, x, matrix))


BIASES = {
    "whole": lambda device: attn_bias.BlockDiagonalCausalMask.from_seqlens([2, 2], [6, 10], device=device),
    "padded": lambda device: attn_bias.BlockDiagonalPaddedKeysMask.from_seqlens([2, 2], 8, [5, 6], device=device),
    "gappy": lambda device: attn_bias.BlockDiagonalGappyKeysMask.from_seqlens(
        [2, 2], [1, 9, 16], [5, 6], device=device
    ),
    "jumbled": lambda device: attn_bias.BlockDiagonalGappyKeysMask.from_seqlens(
        [2, 2], [9, 1, 16], [5, 6], device=device
    ),
}


def attend_as_xformers(bias, device, attend=ops.memory_efficient_attention):
    torch.manual_seed(0)
    return attend(*(torch.randn(1, length, 2, 16, device=device) for length in (4, 16, 16)), bias)


@pytest.mark.parametrize("name", BIASES)
@pytest.mark.parametrize("holder", [lambda info: info, copy.copy], ids=["itself", "a copy"])
def test_a_bias_of_xformers_is_prepared_once_until_a_client_holds_its_tensors(device, name, holder):
    bias = BIASES[name]("cpu").to(device)
    before = attend_as_xformers(bias, device)
    assert "resolve" not in python_calls(lambda: attend_as_xformers(bias, device))
    offsets = holder(bias.q_seqinfo).seqstart
    assert torch.equal(attend_as_xformers(bias, device), before)
    offsets.data[1] = 3
    changed = attend_as_xformers(bias, device)
    assert not torch.equal(changed, before)
    assert torch.equal(changed, attend_as_xformers(pickle.loads(pickle.dumps(bias)), device))


def test_compiled_code_sees_a_later_change_to_a_bias_of_xformers():
    bias, attend = (
        BIASES["padded"]("cpu"),
        torch.compile(ops.memory_efficient_attention, fullgraph=True, backend="eager"),
    )
    before = [attend_as_xformers(bias, "cpu"), attend_as_xformers(bias, "cpu", attend)]
    torch.compile(lambda: bias.k_seqinfo.seqlen.add_(1), fullgraph=True, backend="eager")()
    after = [attend_as_xformers(bias, "cpu"), attend_as_xformers(bias, "cpu", attend)]
    assert torch.equal(*before)
    assert torch.equal(*after)
    assert not torch.equal(before[0], after[0])


@pytest.mark.gpu
def test_a_replay_sees_a_later_change_to_a_bias_of_xformers():
    bias, graph = BIASES["padded"]("cuda"), torch.cuda.CUDAGraph()
    inputs = [torch.randn(1, length, 2, 16, device="cuda") for length in (4, 16, 16)]
    before = ops.memory_efficient_attention(*inputs, bias)
    with torch.cuda.graph(graph):
        output = ops.memory_efficient_attention(*inputs, bias)
    bias.k_seqinfo.seqlen += 1
    graph.replay()
    assert torch.equal(output, ops.memory_efficient_attention(*inputs, bias))
    assert not torch.equal(output, before)
