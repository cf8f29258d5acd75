"""A repeated call goes straight to PyTorch's kernel and its autograd node, and must lose nothing by that."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import snugattn
from snugattn import _serve, masks
from snugattn._compat import torch_internals
from snugattn._front import native, shortcuts
from snugattn._hardware import devices

from support.caches import forget_plans
from support.sites import Site, leaves, operands, served

needs_the_node = pytest.mark.skipif(
    torch_internals.saved_tensor_hooks(False) is not None, reason="this torch cannot say whether hooks are active"
)
OPTIONS = {
    "plain": dict,
    "causal": lambda: {"mask": masks.Causal(), "scale": 0.5},
    "padding": lambda: {"mask": (torch.arange(21) < torch.tensor([21, 0]).view(2, 1, 1, 1)).expand(2, 3, 21, 21)},
    "two axes": lambda: {"mask": masks.Causal() & (torch.rand(21, 21) < 0.7)},
    "bias": lambda: {"bias": torch.randn(21, 21).half()},
}


@pytest.fixture(autouse=True, params=["Python", "C++"])
def language(request, monkeypatch):
    """Who repeats the calls. The C++ module needs no driver for these, so on a CPU any addresses will do."""
    if request.param == "Python":
        request.getfixturevalue("without_native")
    elif native.build._command() is None:
        pytest.skip("needs Linux, g++ and Python's headers")
    else:
        monkeypatch.setattr(native, "module", None)
        if not torch.cuda.is_available():
            monkeypatch.setattr(native, "driver_functions", lambda: [1] * 6)
        native.load()
        native.module.forget()
    return request.param


def repeated(monkeypatch, inputs, **options):
    """A function that has been called often enough to have a shortcut, and the planned calls made since."""

    def attend(*tensors, **changes):
        return snugattn.attention(*tensors, **{"backend": "torch"} | options | changes)

    first, planned, forward = attend(*inputs), [], _serve.forward
    for _ in range(2):
        attend(*inputs)
    monkeypatch.setattr(_serve, "forward", lambda *arguments: planned.append(1) or forward(*arguments))
    return attend, first, planned


@pytest.mark.parametrize("training", [False, pytest.param(True, marks=needs_the_node)])
@pytest.mark.parametrize("options", OPTIONS)
def test_it_gives_the_same_bits_and_strides(anywhere, monkeypatch, language, options, training):
    options, on_a_card = OPTIONS[options](), devices.describe(torch.device(anywhere.device)).is_nvidia
    inputs = operands(2, 3, 21, 21, 16, torch.float16 if on_a_card else torch.float32)
    inputs = [x.contiguous().requires_grad_(training) for x in inputs]
    attend, first, planned = repeated(monkeypatch, inputs, **options)
    if language == "C++" and on_a_card:
        monkeypatch.delattr(shortcuts, "attend")
    with served() as calls:
        output = attend(*inputs)
    assert (calls, planned) == ({"torch": 1}, [])
    assert torch.equal(output, first)
    assert output.stride() == first.stride()
    if training:
        d_output = torch.randn(first.numel() + 1).to(first.dtype)[1:].view(first.shape)  # off a boundary
        assert all(map(torch.equal, *(torch.autograd.grad(x, inputs, d_output) for x in (output, first))))


@needs_the_node
@pytest.mark.parametrize("options", ["plain", "causal", "padding"])
def test_an_unusual_backward_follows_it(anywhere, monkeypatch, options):
    inputs = leaves(*operands(2, 3, 21, 21, 16))
    attend, first, planned = repeated(monkeypatch, inputs, **OPTIONS[options]())
    directions = torch.randn(2, *first.shape)

    def derivatives(output):
        def gradients(d_output, **flags):
            return torch.autograd.grad(output, inputs, d_output, retain_graph=True, **flags)

        (d_query,) = torch.autograd.grad(output.square().sum(), inputs[0], create_graph=True)
        found = [torch.autograd.grad(d_query.square().sum(), inputs, retain_graph=True)]
        found += [gradients(directions, is_grads_batched=True), torch.func.vmap(gradients)(directions)]
        with forward_ad.dual_level():
            found += [[forward_ad.unpack_dual(x).tangent for x in gradients(forward_ad.make_dual(*directions))]]
        return [*found, gradients(directions[0])]

    torch.autograd.grad(attend(*inputs), inputs, directions[0])  # these strides are now known to need nothing
    output = attend(*inputs)
    assert not planned
    torch.testing.assert_close(derivatives(output), derivatives(first), atol=1e-4, rtol=1e-4)


@needs_the_node
def test_large_scores_on_a_cpu_still_get_an_exact_backward(monkeypatch):
    inputs = leaves(*operands(1, 1, 20, 20, 16))
    attend, first, _ = repeated(monkeypatch, inputs, bias=torch.full((20,), -1e9))
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), inputs) for x in (attend(*inputs), first)))


@needs_the_node
@pytest.mark.parametrize("shape", [(3, 21, 21), (2, 1, 1, 21)], ids=str)
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_trained_bias_with_rows_of_padding(card, monkeypatch, shape, dropout):
    bias = torch.randn(shape)
    bias[1] = torch.finfo(bias.dtype).min
    *inputs, bias = leaves(*operands(2, 3, 21, 21, 16), bias)

    def derivatives(attend):
        torch.manual_seed(1)
        loss = attend(*inputs).square().sum()
        found = torch.autograd.grad(loss, (*inputs, bias), retain_graph=True)
        (d_bias,) = torch.autograd.grad(loss, bias, create_graph=True)
        return found, d_bias, torch.autograd.grad(d_bias.square().sum(), (*inputs, bias))

    expected = derivatives(lambda *tensors: card.attention(*tensors, bias=bias, dropout=dropout))
    attend, _, planned = repeated(monkeypatch, inputs, bias=bias, dropout=dropout)
    torch.testing.assert_close(derivatives(attend), expected, atol=1e-4, rtol=1e-4)
    assert not planned


@pytest.mark.gpu
def test_gradients_of_any_layout_beside_pytorchs_own_calls():
    """PyTorch keeps one cuDNN graph for all of them, with the strides of the first."""
    with torch.device("cuda"):
        inputs = operands(2, 3, 72, 72, 64, torch.float16)
        layouts = [torch.randn(2, 3, 72, 64).half(), torch.randn_like(inputs[0])]

        def stock():
            fresh = leaves(*inputs)
            return torch.autograd.grad(torch.nn.functional.scaled_dot_product_attention(*fresh), fresh, layouts[0])

        before = stock()
        for d_output in layouts * 3:
            Site("cuda", "torch").check(*inputs, d_output=d_output)
        torch.testing.assert_close(stock(), before, atol=1e-2, rtol=0)


@needs_the_node
def test_a_known_gradient_needs_no_python_but_one_off_a_boundary_is_copied(card, monkeypatch, language):
    inputs, hooked = leaves(*operands(2, 3, 21, 21, 16, torch.float16)), []
    forget_plans(monkeypatch)
    hook = shortcuts.Shortcut.before_backward
    monkeypatch.setattr(shortcuts.Shortcut, "before_backward", lambda *given: hooked.append(1) or hook(*given))
    attend, first, _ = repeated(monkeypatch, inputs)
    d_output = torch.randn_like(first)
    shifted = first.new_empty(first.numel() + 1)[1:].as_strided(first.shape, first.stride()).copy_(d_output)
    expected = torch.autograd.grad(first, inputs, d_output)
    for given in (d_output, d_output, shifted, d_output, shifted):
        assert all(map(torch.equal, torch.autograd.grad(attend(*inputs), inputs, given), expected))
    assert len(hooked) == (3 if language == "C++" else 5)


@needs_the_node
def test_compiled_autograd_follows_it(anywhere, monkeypatch):
    inputs = leaves(*operands(2, 3, 21, 21, 16))
    attend, first, planned = repeated(monkeypatch, inputs, scale=0.25)
    loss = attend(*inputs).square().sum()
    assert not planned
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        loss.backward()
    torch.testing.assert_close([x.grad for x in inputs], [*torch.autograd.grad(first.square().sum(), inputs)])


def test_a_scale_in_a_tensor_is_read_at_each_call(anywhere, monkeypatch):
    inputs, scale = operands(2, 3, 21, 21, 16), torch.tensor(0.5, device="cpu")
    attend, first, _ = repeated(monkeypatch, inputs, scale=0.5)
    for _ in range(2):
        assert torch.equal(attend(*inputs, scale=scale), first)
    torch.testing.assert_close(attend(*inputs, scale=scale.fill_(0.25)), attend(*inputs, scale=0.25, backend="tiled"))


def test_any_other_call_is_planned(anywhere, monkeypatch):
    query, key, value = inputs = operands(2, 3, 21, 21, 16)
    attend, first, planned = repeated(monkeypatch, inputs)
    shifted = torch.empty(key.numel() + 1)[1:].as_strided(key.shape, key.stride()).copy_(key)
    others = [
        lambda: attend(query, shifted, value),
        lambda: attend(query, key.contiguous(), value),
        lambda: attend(query, (-key)._neg_view(), value),
        lambda: attend(*leaves(*inputs)),
        lambda: attend(*inputs, backend="tiled"),
        lambda: attend(query * 2, key, value, scale=0.125),
        lambda: attend(*inputs, bias=torch.zeros(21)),
        lambda: torch.func.jvp(attend, inputs, inputs)[0],
    ]
    for other in others:
        torch.testing.assert_close(other(), first)
    with torch.autocast(anywhere.device, torch.float16):
        assert attend(*inputs).dtype == torch.float16
    assert len(planned) == len(others) + 1
    with pytest.raises(TypeError, match="value must be a"):
        attend(query, key, None)


def test_saved_tensor_hooks_get_the_planned_path(anywhere, monkeypatch):
    inputs = leaves(*operands(2, 3, 21, 21, 16))
    attend, first, _ = repeated(monkeypatch, inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        hooked = attend(*inputs)
    expected = torch.autograd.grad(first.sum(), inputs)
    for output in (hooked, checkpoint(attend, *inputs, use_reentrant=False)):
        torch.testing.assert_close(torch.autograd.grad(output.sum(), inputs, create_graph=True), expected)


def test_a_mask_is_read_anew_and_may_change_before_backward(anywhere, monkeypatch):
    inputs, mask = leaves(*operands(2, 3, 21, 21, 16)), torch.ones(21, dtype=torch.bool)
    attend, _, _ = repeated(monkeypatch, inputs, mask=mask)
    mask[5:] = False
    outputs = attend(*inputs), attend(*inputs, backend="tiled")
    mask.fill_(True)
    torch.testing.assert_close(*((x, *torch.autograd.grad(x.sum(), inputs)) for x in outputs))
