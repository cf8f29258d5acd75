"""`flex_attention` against PyTorch's compiled kernel."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import snugattn
from snugattn._front.flex import inductor_choice

from support.flex_calls import assert_near, causal, compiled, distance, listing, operands
from support.sites import served

pytestmark = pytest.mark.gpu
LENGTH, HALF = 600, {"size": 64, "device": "cuda", "dtype": torch.float16}


def documents():
    ids = torch.arange(LENGTH, device="cuda") // torch.tensor([[170], [290]], device="cuda")
    mask_mod = flex.and_masks(causal, lambda b, h, q, k: ids[b, q] == ids[b, k])
    return None, flex.create_block_mask(mask_mod, 2, None, LENGTH, LENGTH)


def window_with_distances():
    mask_mod = lambda b, h, q, k: (q >= k) & (q - k < 200)  # noqa: E731
    return distance, flex.create_block_mask(mask_mod, None, None, LENGTH, LENGTH, BLOCK_SIZE=(128, 256))


def given_lists(mask_mod):
    """Lists that the function does not imply."""
    kinds = torch.randint(3, (1, 4, 5, 5), device="cuda")
    lists = []
    for kind in (1, 2):
        lists += [(kinds == kind).sum(-1).int(), (kinds != kind).int().argsort(dim=-1, stable=True).int()]
    return None, flex.BlockMask.from_kv_blocks(*lists, 128, mask_mod, (LENGTH, LENGTH))


CASES = {
    "documents": documents,
    "window": window_with_distances,
    "lists": lambda: given_lists(None),
    "lists and a function": lambda: given_lists(causal),
}


@pytest.mark.skipif(not hasattr(flex, "AuxRequest"), reason="torch has it since 2.9")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_agrees_with_pytorchs_kernel(case, monkeypatch):
    monkeypatch.setattr(inductor_choice, "_LEAST_WORK", 0)
    given, (score_mod, mask) = operands(LENGTH, LENGTH, key_heads=2, **HALF), case()
    upstream = torch.randn_like(given[0]), torch.randn(2, 4, LENGTH, device="cuda")

    def results(function):
        output, aux = function(*given, score_mod, mask, enable_gqa=True, return_aux=flex.AuxRequest(True, True))
        gradients = torch.autograd.grad((output, aux.lse), given, (upstream[0], upstream[1] * aux.lse.isfinite()))
        return output, *aux, *gradients

    expected = results(compiled(flex.flex_attention, "inductor"))
    with snugattn.patch_torch(), served() as calls:
        found = results(snugattn.flex_attention), results(compiled(flex.flex_attention, "inductor"))
    assert calls["triton"] + calls["hopper"] == 4
    for ours in found:
        assert_near(ours, expected, 2e-2)
        assert_near(ours[1:3], expected[1:3], 1e-3)


@pytest.mark.parametrize("mask_mod", [None, causal])
def test_a_cuda_graph_reads_the_lists_at_each_replay(mask_mod):
    given = [x.detach() for x in operands(512, 512, **HALF)]
    mask, other = (listing(torch.randint(3, (1, 1, 4, 4)).cuda(), (128, 128), (512, 512), mask_mod) for _ in range(2))
    snugattn.flex_attention(*given, block_mask=mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = snugattn.flex_attention(*given, block_mask=mask)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        getattr(mask, name).copy_(getattr(other, name))
    graph.replay()
    assert_near(found, snugattn.flex_attention(*given, block_mask=other), 2e-3)
