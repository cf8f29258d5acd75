"""`attention(precision="int8")`: which calls keep the permission, and that no cache confuses the precisions."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import snugattn

from support.sites import leaves, operands

attend = functools.partial(snugattn.attention, precision="int8")


class Layer(torch.nn.Module):
    def forward(self, query, key, value):
        return snugattn.attention(query, key, value, precision="int8")


@pytest.fixture
def inputs():
    return operands(1, 2, 5, 5, 4)


@pytest.mark.parametrize("precision", ["int4", "INT8", None, torch.int8, ["int8"]], ids=repr)
def test_another_value_is_refused(inputs, precision):
    snugattn.attention(*inputs)
    for call in (
        lambda: snugattn.attention(*inputs, precision=precision),
        lambda: snugattn.explain(*inputs, precision=precision),
        lambda: snugattn.patch_torch(precision),
        lambda: snugattn.enable(Layer(), precision),
    ):
        with pytest.raises(ValueError, match="precision must be 'exact' or 'int8', got "):
            call()


def test_repeated_calls_keep_their_own_precisions(inputs, precisions):
    wanted = ["exact", "int8"] * 3
    assert precisions(lambda: [snugattn.attention(*inputs, precision=one) for one in wanted]) == wanted


def test_where_no_back_end_has_int8_the_call_is_exact_and_explain_says_why(inputs):
    for _ in range(3):  # planned, repeated, and by a shortcut
        assert torch.equal(attend(*inputs), snugattn.attention(*inputs))
    decision = snugattn.explain(*inputs, precision="int8")
    assert decision.precision == "exact"
    assert decision.why_exact
    assert not snugattn.explain(*inputs).why_exact


def with_duals(query, key, value):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(attend(query, forward_ad.make_dual(key, value), value)).tangent


def loss(*inputs):
    return attend(*inputs).square().sum()


def stacked(inputs):
    return [torch.stack([x, x]) for x in inputs]


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda *inputs: loss(*leaves(*inputs)).backward(),
        with_duals,
        func.grad(loss),
        lambda *inputs: func.jvp(attend, inputs, inputs),
        lambda *inputs: torch.no_grad()(func.jvp)(attend, inputs, inputs),
        lambda *inputs: func.vmap(func.grad(loss))(*stacked(inputs)),
        lambda *inputs: func.vmap(loss)(*leaves(*stacked(inputs))).sum().backward(),
    ],
    ids=["backward", "duals", "grad", "jvp", "jvp without grad", "vmap of grad", "backward of vmap"],
)
def test_a_call_that_is_differentiated_is_exact_in_forward_too(inputs, precisions, differentiate):
    assert precisions(lambda: differentiate(*inputs)) == ["exact"]


def test_inference_keeps_the_permission(inputs, precisions):
    assert precisions(lambda: torch.no_grad()(attend)(*leaves(*inputs))) == ["int8"]
    assert precisions(lambda: func.vmap(attend)(*stacked(inputs))) == ["int8"]
    with forward_ad.dual_level():
        assert precisions(lambda: attend(*inputs)) == ["int8"]


def test_a_compiled_call_is_exact_only_in_training(inputs, precisions):
    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert precisions(lambda: (compiled(*inputs), compiled(*leaves(*inputs)).backward())) == ["int8", "exact"]


@pytest.mark.parametrize("exported_for_training", [False, True])
def test_an_exported_program_is_exact_whenever_it_is_trained(inputs, precisions, exported_for_training):
    program = torch.export.export(Layer(), tuple(leaves(*inputs)) if exported_for_training else inputs).module()
    assert precisions(lambda: (program(*inputs), program(*leaves(*inputs)).sum().backward())) == ["int8", "exact"]


def test_the_decomposition_is_exact(inputs, precisions):
    torch.testing.assert_close(func.functionalize(attend)(*inputs), snugattn.attention(*inputs))
