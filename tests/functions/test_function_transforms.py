"""Functions under higher derivatives, torch.func, torch.compile, export and checkpointing."""

import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import snugattn
from snugattn import masks

from support.functions import Formula, grid
from support.patterns import Pattern
from support.sites import operands


def score_of(table, gain):
    return lambda s, b, h, i, j: torch.tanh(s * gain) * table[h, i - j] + abs(i - j) * gain / (b + 9)


def attend(query, key, value, table, gain, window=2):
    # Dynamo cannot trace `~`, nor `|` in torch 2.6.
    mask = masks.Window(window, 0).__or__(masks.Function(lambda b, h, i, j: j > h).__invert__())
    return snugattn.attention(query, key, value, mask=mask, score=score_of(table, gain), softcap=3.0)


def plain(query, key, value, table, gain, window=2):
    b, h, i, j = grid((*query.shape[:3], key.shape[2]))
    scores = score_of(table, gain)(3 * torch.tanh(query @ key.mT / 2 / 3), b, h, i, j)
    return scores.masked_fill(~((j <= i) & (j >= i - window) | (j <= h)), -torch.inf).softmax(3) @ value


def arguments(length=7):
    found = (
        *operands(2, 3, length, length, 4, torch.float64),
        torch.randn(3, 2 * length).double(),
        torch.tensor(1.3).double(),
    )
    return tuple(x.requires_grad_() for x in found)


def with_gradients(function, given, *more):
    output = function(*given, *more)
    return output, *torch.autograd.grad(output.square().sum(), given)


def test_every_first_and_second_derivative():
    batched = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(
        attend, arguments(), check_forward_ad=True, check_batched_forward_grad=True, **batched
    )
    assert torch.autograd.gradgradcheck(attend, arguments(), check_fwd_over_rev=True, **batched)


def test_a_third_derivative_and_vmap_over_a_captured_tensor():
    *others, gain = (x.detach() for x in arguments())

    def derivatives(function):
        third = torch.func.grad(torch.func.jacfwd(torch.func.grad(lambda x: function(*others, x).square().sum())))
        return torch.func.vmap(third)(torch.stack([gain, -gain]))

    torch.testing.assert_close(derivatives(attend), derivatives(plain))


def test_tangents_under_a_mask_function(own_site):
    mask = Pattern(formulas=[Formula("((i - j) % 5 != h) & (j < i + 20)")])
    own_site.check(*operands(1, 2, 70, 40, 16, torch.float16), mask=mask, moving=("query", "value"))


def test_one_graph_serves_new_lengths_and_numbers():
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        attend, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for length, window in ((7, 5), (12, 6), (30, 11)):
        given = arguments(length)
        torch.testing.assert_close(with_gradients(compiled, given, window), with_gradients(plain, given, window))
    assert len(graphs) == 1


def test_a_compiled_function_follows_its_closure():
    torch.compiler.reset()
    inputs, settings = operands(1, 1, 8, 8, 4), {"gain": 2.0, "step": 2}

    def run():
        mask = masks.Function(lambda b, h, i, j: j % settings["step"] == 0)
        return snugattn.attention(*inputs, mask=mask, score=lambda s, *_: s * settings["gain"])

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for settings["gain"], settings["step"] in ((2.0, 2), (0.5, 2), (0.25, 3)):
        torch.testing.assert_close(compiled(), run())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiled_training(backend):
    torch.compiler.reset()
    with torch.device("cuda" if backend == "inductor" else "cpu"):
        given = arguments()
        right = with_gradients(plain, given)
    torch.testing.assert_close(with_gradients(torch.compile(attend, fullgraph=True, backend=backend), given), right)


class Layer(torch.nn.Module):
    def forward(self, *given):
        return attend(*given)


def test_an_exported_program_is_stored_whole_and_trains():
    length, stored = torch.export.Dim("length", min=4), io.BytesIO()
    sizes = {"given": (*[{2: length}] * 3, {1: 2 * length}, None)}
    torch.export.save(
        torch.export.export(Layer(), tuple(x.detach() for x in arguments()), dynamic_shapes=sizes), stored
    )
    stored.seek(0)
    given = arguments(11)
    torch.testing.assert_close(with_gradients(torch.export.load(stored).module(), given), with_gradients(plain, given))


def test_standard_operators_give_the_same():
    given = arguments()
    torch.testing.assert_close(with_gradients(torch.func.functionalize(attend), given), with_gradients(plain, given))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    given = arguments()
    checkpoint(attend, *given, use_reentrant=reentrant).square().sum().backward()
    torch.testing.assert_close(tuple(x.grad for x in given), with_gradients(plain, given)[1:])
