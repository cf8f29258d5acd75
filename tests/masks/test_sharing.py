"""A mask that layers share is prepared once, unless it depends on values that its caller may change."""

import pytest
import torch

import snugattn
from snugattn import masks

from support.language import tiny
from support.recording import python_calls
from support.sites import operands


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
