"""An eager call takes itself through the transforms, as PyTorch's own operators do, and with little Python."""

import collections
import sys
from pathlib import Path

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import snugattn

from support.sites import leaves, operands

DOUBLE = torch.float64


def plain(query, key, value):
    weights = (query @ key.mT / query.shape[3] ** 0.5).exp()  # a dual softmax's tangent has no backward
    return weights / weights.sum(3, keepdim=True) @ value


def point_and_direction():
    return tuple(operands(1, 2, 5, 5, 4, DOUBLE)), tuple(operands(1, 2, 5, 5, 4, DOUBLE))


def loss_of(attend):
    return lambda *inputs: attend(*inputs).sin().sum()


def jvp(attend, inputs, tangents):
    return func.jvp(attend, inputs, tangents)


def duals(attend, inputs, tangents):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(attend(*map(forward_ad.make_dual, inputs, tangents))))


def grad(attend, inputs, tangents):
    return func.grad(loss_of(attend), (0, 1, 2))(*inputs)


def vmap(attend, inputs, tangents):
    return (func.vmap(attend)(*map(torch.stack, zip(inputs, tangents, strict=True))),)


def jvp_of_captured_keys(attend, inputs, tangents):
    return func.jvp(lambda query: attend(query, *inputs[1:]), inputs[:1], tangents[:1])


def jvp_of_jvp(attend, inputs, tangents):
    return func.jvp(lambda *x: jvp(attend, x, x)[1], inputs, tangents)


def jvp_of_jvp_that_moves_something_else(attend, inputs, tangents):
    return func.jvp(lambda *x: func.jvp(lambda y: y * attend(*x), x[:1], x[1:2])[1], inputs, tangents)


def jvp_of_grad(attend, inputs, tangents):
    return func.jvp(func.grad(loss_of(attend)), inputs, tangents)


def duals_around_grad(attend, inputs, tangents):
    return duals(func.grad(loss_of(attend)), inputs, tangents)


def duals_around_vmap(attend, inputs, tangents):
    return duals(lambda *x: vmap(attend, x, x)[0], inputs, tangents)


def duals_inside_grad(attend, inputs, tangents):
    return (func.grad(lambda *x: duals(attend, x, tangents)[1].sin().sum())(*inputs),)


def duals_whose_output_is_changed_in_place(attend, inputs, tangents):
    def doubled(*inputs):
        with torch.no_grad():
            output = attend(*inputs)
        return output.mul_(inputs[0])

    return duals(doubled, inputs, tangents)


def vmap_of_something_else(attend, inputs, tangents):
    return (func.vmap(lambda factor: factor * attend(*inputs))(torch.stack(tangents)),)


def pullbacks_after_their_transforms_have_ended(attend, inputs, tangents):
    _, pull = func.vjp(lambda *x: func.vjp(attend, *x)[1](x[0])[1], *inputs)
    return pull(tangents[0])


def jvp_without_gradients_inside(attend, inputs, tangents):
    return jvp(lambda *x: torch.no_grad()(attend)(*x) * x[0], inputs, tangents)


def grad_without_gradients_outside(attend, inputs, tangents):
    with torch.no_grad():
        return grad(attend, inputs, tangents)


def checkpointed_duals(attend, inputs, tangents):
    return checkpoint(duals, attend, inputs, tangents, use_reentrant=False)


PROGRAMS = [
    *(jvp, duals, grad, vmap, jvp_of_captured_keys, jvp_of_jvp, jvp_of_jvp_that_moves_something_else, jvp_of_grad),
    *(duals_around_grad, duals_around_vmap, duals_inside_grad, duals_whose_output_is_changed_in_place),
    *(vmap_of_something_else, pullbacks_after_their_transforms_have_ended, jvp_without_gradients_inside),
    *(grad_without_gradients_outside, checkpointed_duals),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_results_and_their_gradients_are_those_of_plain_operators(program):
    def outcome(attend, trained):
        given = [x.clone().requires_grad_(index in trained) for index, x in enumerate(tensors)]
        results = program(attend, tuple(given[:3]), tuple(given[3:]))
        recorded = [result.square().sum() for result in results if result.grad_fn is not None]
        if recorded:
            sum(recorded).backward()
        return results, len(recorded), [torch.zeros_like(x) if x.grad is None else x.grad for x in given]

    tensors = sum(point_and_direction(), ())
    for trained in ((), (1,), (4,), range(6)):
        torch.testing.assert_close(outcome(snugattn.attention, trained), outcome(plain, trained))


@pytest.mark.parametrize("program", [jvp, duals])
def test_a_tangent_whose_memory_is_not_its_value(own_site, program):
    inputs, tangents = tuple(operands(1, 1, 5, 5, 16)), operands(1, 1, 5, 5, 16)
    zeros = torch._efficientzerotensor(tangents[1].shape, device=tangents[1].device)
    lazy = torch._neg_view(-tangents[0]), zeros, tangents[2]
    expected = program(plain, inputs, (tangents[0], tangents[1] * 0, tangents[2]))
    torch.testing.assert_close(program(own_site.attention, inputs, lazy), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("program", [jvp, duals, jvp_of_grad, vmap])
def test_a_refusal_leaves_the_transforms_and_the_modes_as_they_were(program):
    def attend(*inputs):
        with pytest.raises(snugattn.Unsupported):
            snugattn.attention(*inputs, backend="hopper")
        return snugattn.attention(*inputs)

    given = point_and_direction()
    torch.testing.assert_close(program(attend, *given), program(plain, *given))


@pytest.mark.parametrize("trained", [False, True])
def test_dual_slopes_are_refused(trained):
    inputs, slopes = point_and_direction()[0], (torch.ones(2),)
    inputs = leaves(*inputs) if trained else inputs
    with pytest.raises(ValueError, match="alibi has no derivative"):
        duals(lambda alibi: snugattn.attention(*inputs, alibi=alibi), slopes, slopes)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_of_real_tensors_sees_the_operator_beneath_a_transform(pre_dispatch):
    def attend(query):
        return func.vmap(snugattn.attention)(query, query, query)

    traced = make_fx(attend, pre_dispatch=pre_dispatch)(torch.randn(2, 1, 2, 5, 4))
    assert torch.ops.snugattn.forward.default in [node.target for node in traced.graph.nodes]


def python_calls(run):
    """How many functions each file has had called, in a run after the first."""
    files = collections.Counter()
    run()
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, _: files.update([frame.f_code.co_filename] * (event == "call")))
    try:
        run()
    finally:
        sys.setprofile(previous)
    return {Path(file): count for file, count in files.items()}


@pytest.mark.parametrize("attend", [snugattn.attention, snugattn.scaled_dot_product_attention])
@pytest.mark.parametrize(
    ("program", "trained", "most"),
    [(duals, False, 25), (duals, True, 38), (jvp, False, 44), (jvp, True, 44), (grad, False, 64), (vmap, False, 80)],
)
def test_an_eager_transform_makes_few_python_calls(attend, program, trained, most):
    inputs, tangents = point_and_direction()
    inputs = tuple(leaves(*inputs)) if trained else inputs
    calls = python_calls(lambda: program(attend, inputs, tangents))
    names = {file.name for file in calls}
    assert not names & {"registration.py", "autograd_function.py"}  # the operators' kernels, and torch.func's own rules
    assert 0 < sum(count for file, count in calls.items() if file.parent.name == "_operators") <= most
