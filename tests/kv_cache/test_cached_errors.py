"""Bad arguments of `attention_with_cache` get an error that names the cause, before anything is written."""

import pytest
import torch
from torch.autograd import forward_ad

import snugattn
from snugattn import masks

from support.kv_caches import Scene, same_bits


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


BAD = {
    "query must be a tensor": {"query": None},
    "query must have 4 axes": {"query": half(2, 4, 16)},
    "query must have the key cache's dtype": {"query": torch.zeros(2, 4, 2, 16)},
    "query must be on the key cache's device": {"query": half(2, 4, 2, 16).to("meta")},
    "query's head size": {"query": half(2, 4, 2, 8)},
    "divides the query's 3": {"query": half(2, 3, 2, 16)},
    "divides the query's 0": {"query": half(2, 0, 2, 16)},
    "key_cache must be float16": {"key_cache": half(8, 2, 4, 16).char()},
    "value_cache must have the shape": {"value_cache": half(8, 2, 5, 16)},
    "value_cache must have the key cache's dtype": {"value_cache": torch.zeros(8, 2, 4, 16)},
    "value_cache is expanded": {"value_cache": half(1, 2, 4, 16).expand(8, -1, -1, -1)},
    "given together": {"value": None},
    "key must have the shape": {"key": half(2, 2, 1, 16)},
    "value must have the shape": {"value": half(2, 4, 2, 16)},
    "lengths must have the shape": {"lengths": torch.tensor([1, 2, 3])},
    "lengths must hold integers": {"lengths": torch.tensor([1.0, 2.0])},
    "lengths must be a tensor": {"lengths": 5},
    r"lengths\[1\] must not be negative": {"lengths": torch.tensor([1, -1])},
    r"lengths\[1\] must fit in the cache.* 12 keys.* 11 and 2 new": {"lengths": torch.tensor([1, 11])},
    "a paged cache needs pages=": {"pages": None},
    "pages must have 2 axes": {"pages": torch.tensor([0, 1])},
    "pages must have the shape": {"pages": torch.zeros(3, 3, dtype=torch.int32)},
    "rectangular list": {"pages": [[0, 1], [2]]},
    r"pages\[1, 1\] must be one of the cache's 8 pages": {"pages": [[0, 1, 2], [3, 8, -1]]},
    "sequences 0 and 1 write the same slot of page 2": {"pages": [[0, 2, -1], [1, 2, -1]], "lengths": [4, 5]},
    "batch size of 1": {"q_offsets": [0, 1, 2]},
    "mask must be masks.Causal.*Lengths": {"mask": masks.KeyLengths([1, 2]) & masks.Causal()},
    "mask must be masks.Causal.*Tensor": {"mask": torch.ones(2, 12, dtype=torch.bool)},
    "scale must be finite": {"scale": torch.inf},
    "softcap must be between": {"softcap": 0.0},
    "alibi must have the shape": {"alibi": torch.ones(3, 4)},
    "sinks must have one logit for each head": {"sinks": torch.ones(2)},
    "backend must be one of": {"backend": "flash"},
    "torch back end cannot serve(.|\n)*softcap": {"backend": "torch", "softcap": 5.0},
    "has no gradient.* query": {"query": half(2, 4, 2, 16).requires_grad_()},
    "has no gradient.* sinks": {"sinks": torch.nn.Parameter(torch.ones(4))},
}
BAD_OFFSETS = {
    "must not decrease": [0, 3, 2],
    "must not go beyond the 4 queries": [0, 2, 5],
    "must have the shape": [0, 4],
}


def assert_refused(scene, message, changes):
    before = [cache.clone() for cache in scene.caches]
    arguments = {"query": scene.query, "key_cache": scene.caches[0], "value_cache": scene.caches[1], **scene.arguments}
    with pytest.raises((RuntimeError, TypeError, ValueError, snugattn.Unsupported), match=message):
        snugattn.attention_with_cache(**arguments | changes)
    assert all(map(same_bits, scene.caches, before))


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments(message):
    assert_refused(Scene([7, 5], [2, 2], page_size=4), message, BAD[message])


@pytest.mark.parametrize("message", BAD_OFFSETS)
def test_bad_offsets(message):
    assert_refused(Scene([7, 5], [2, 2], packed=True), f"q_offsets {message}", {"q_offsets": BAD_OFFSETS[message]})


def test_a_tangent_is_refused():
    scene = Scene([7, 5], [2, 2])
    with forward_ad.dual_level():
        assert_refused(scene, "has no gradient", {"query": forward_ad.make_dual(scene.query, scene.query)})


def test_a_repeated_call_still_refuses_a_gradient(device):
    with torch.device(device):
        scene = Scene([7, 5], [2, 2])
    scene.query.requires_grad_()
    with torch.no_grad():
        scene.call()
    assert_refused(scene, "has no gradient", {})


@pytest.mark.gpu
def test_lengths_on_the_host_are_checked_at_every_call_and_never_captured():
    with torch.device("cuda"):
        scene = Scene([7, 5], [2, 2])
    scene.call(lengths=torch.tensor([7, 5]))
    assert_refused(scene, "must fit in the cache", {"lengths": torch.tensor([7, 50])})
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        scene.query.clone()  # or PyTorch warns of an empty graph
        with pytest.raises(ValueError, match="cannot be captured"):
            scene.call(lengths=torch.tensor([7, 5]))
