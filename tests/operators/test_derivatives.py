"""Forward mode (JVP), double backward and higher derivatives."""

import itertools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.gradcheck import gradcheck, gradgradcheck

import snugattn
from snugattn import _dispatch, masks

from support.accuracy import Definition, assert_accurate
from support.memory import peak_bytes
from support.patterns import Pattern, causal, random_layout
from support.sites import Site, has_kernels_for, leaves, operands, or_half
from support.values import assert_values, base_case

HALF, BRAIN, DOUBLE = torch.float16, torch.bfloat16, torch.float64
ROWS = ("query", "key", "value")


@pytest.fixture
def passes(monkeypatch):
    """The back ends that serve the test's derivative passes."""
    found, route = set(), _dispatch.route

    def record(problem, *arguments):
        chosen = route(problem, *arguments)
        found.update([chosen.backend] * bool(problem.tangents))
        return chosen

    monkeypatch.setattr(_dispatch, "route", record)
    return found


def test_the_base_case(site):
    query, key, value = base_case()

    def attend(query):
        return site.attention(query, key, value).sum()

    (leaf,) = leaves(query)
    (first,) = torch.autograd.grad(attend(leaf), leaf, create_graph=True)
    assert_values(first, 0.6166)
    assert_values(torch.autograd.grad(first, leaf)[0], -0.7306)
    assert_values(func.jvp(attend, (query,), (torch.ones_like(query),))[1], 0.6166)
    with forward_ad.dual_level():
        assert_values(forward_ad.unpack_dual(attend(forward_ad.make_dual(query, query))).tangent, 0.6166)
    for outer, inner in itertools.product((func.jacfwd, func.jacrev), repeat=2):
        assert_values(outer(inner(attend))(query), -0.7306)


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_derivatives_follow_any_back_ends_forward(site, dtype):
    site.check(*operands(1, 1 if site.interpreted else 2, 70, 70, 64, dtype), causal="top_left", moving=ROWS)


@pytest.mark.parametrize("moving", [["query"], ["key"], ["value"], ["query", "value"]], ids=" and ".join)
def test_only_some_inputs_have_tangents(own_site, passes, moving):
    rows = (2, 1 if own_site.interpreted and len(moving) == 1 else 2, 37)
    own_site.check(*operands(*rows, 70, 40, HALF, value_size=24), moving=moving, d_lse=torch.randn(rows))
    assert passes == {own_site.backend}


def cases():
    return {
        "window": {"mask": Pattern([(30, 2, "bottom_right")])},
        "lengths": {"mask": Pattern([causal("bottom_right")], lengths=[101], home=torch.empty(0).device)},
        "packed": {"mask": Pattern([causal()], packings=[([2, 20, 20, 69], [0, 50, 60, 140], [41, 3, 80])])},
        "layout": {"mask": Pattern(layouts=[random_layout(70, 144, 32, 2)])},
        "mask": {"mask": (torch.rand(70, 144) < 0.7) & (torch.arange(70) != 3)[:, None]},
        "padding": {"mask": torch.arange(144) < 100},
        "scores": {"softcap": 1.5, "alibi": torch.rand(2) / 8, "sinks": torch.randn(2), "dropout": 0.3},
        "bias": {"bias": torch.randn(70, 144), "scale": -0.2, "needs": ROWS},
    }


@pytest.mark.parametrize("case", cases())
def test_each_option(own_site, passes, case):
    options = cases()[case]
    moving = [*ROWS, *options.keys() & {"bias", "sinks"}]
    own_site.check(
        *operands(1, 2, 70, 144, 16, HALF, key_heads=1), moving=moving, d_lse=torch.randn(1, 2, 70), **options
    )
    assert passes == {own_site.backend}


def test_a_row_whose_every_bias_is_huge(own_site):
    query, key, value = base_case()
    found = own_site.run(
        query, key, value, bias=torch.full((4,), torch.finfo(torch.float32).min), tangents={"query": query}
    )
    assert_values(found["t_output"], 1.25)  # the covariance of the keys and the values, since the weights are even
    assert_values(found["t_query"], 0)


def test_scores_in_the_thousands(own_site):
    query, key, value = operands(1, 2, 33, 33, 16, HALF)
    query[..., 0], key[..., 0] = 128, 128
    own_site.check(query, key, value, moving=["query", "value"])


@pytest.mark.parametrize("shape", [(1, 2, 9, 11), (2, 1, 1, 11)])
def test_a_bias_has_a_second_derivative(own_site, passes, shape):
    own_site.check(*operands(2, 2, 9, 11, 16, HALF), bias=torch.randn(shape), moving=[*ROWS, "bias"])
    assert passes == {own_site.backend, "tiled"}


@pytest.mark.gpu
@pytest.mark.parametrize("size", [8, 40, 64, 80, 128, 160, 256, 512])
@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_every_head_size(passes, size, dtype):
    with torch.device("cuda"):
        Site("cuda", None).check(*operands(2, 4, 1301, 333, size, dtype, key_heads=2), moving=ROWS)
    widest_heads = [256] if dtype == HALF else [96, 64] if has_kernels_for(dtype) else [0]
    assert passes == {"triton" if size <= widest else "tiled" for widest in widest_heads}


def test_the_rule_rejects_a_tangent_that_is_left_out():
    inputs = operands(1, 2, 33, 33, 16, HALF)
    tangents = dict(zip(ROWS, map(torch.randn_like, inputs), strict=True))
    definition = Definition(*inputs, torch.randn_like(inputs[0]), tangents=tangents)
    given = tangents | {"key": tangents["key"] * (torch.arange(33) != 7)[:, None]}
    for name, result in Site("cpu", "tiled").run(*inputs, d_output=definition.d_output, tangents=given).items():
        with pytest.raises(AssertionError, match=name):
            assert_accurate(definition, {name: result})


def with_every_option(query, key, value, bias, sinks):
    torch.manual_seed(1)
    mask = masks.Window(1, 0, "bottom_right")  # which leaves the first query no key
    slopes = torch.tensor([0.1, 0.4], device=query.device)
    options = {"bias": bias, "sinks": sinks, "softcap": 2.0, "alibi": slopes, "dropout": 0.2}
    return snugattn.attention(query, key, value, mask=mask, return_lse=True, **options)


def small_inputs(device):
    with torch.device(device):
        return leaves(
            *operands(1, 2, 4, 3, 2, DOUBLE, key_heads=1), torch.randn(4, 3).double(), torch.randn(2).double()
        )


def test_gradcheck_and_gradgradcheck(device):
    inputs = small_inputs(device)
    assert gradcheck(with_every_option, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(with_every_option, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize("backend", ["torch", "tiled"])
def test_gradcheck_of_a_plain_call(backend):
    def attend(*inputs):
        return snugattn.attention(*inputs, mask=masks.Causal(), backend=backend)

    inputs = small_inputs("cpu")[:3]
    assert gradcheck(attend, inputs, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True)
    assert gradgradcheck(attend, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize(
    "modes",
    [*itertools.product((func.jacfwd, func.jacrev), repeat=3)],
    ids=lambda modes: "-".join(mode.__name__ for mode in modes),
)
def test_third_derivatives_in_any_order_of_modes(modes):
    def ours(query, key, value, bias, sinks):
        return snugattn.attention(query, key, value, bias=bias, sinks=sinks, softcap=2.0, return_lse=True)

    def plain(query, key, value, bias, sinks):
        scores = 2 * torch.tanh(query @ key.mT / 2**1.5) + bias
        scores = torch.cat([scores, sinks.view(2, 1, 1).expand(1, 2, 4, 1)], 3).exp()
        return scores[..., :-1] / scores.sum(3, keepdim=True) @ value, scores.sum(3).log()

    def third(attend):
        def loss(knobs):  # curved, so that tangents and incoming gradients have derivatives of their own
            results = attend(*[x * knobs[0] + (x * knobs[1]).sin() for x in inputs])
            return sum(result.sin().sum() for result in results)

        return modes[0](modes[1](modes[2](loss)))(torch.tensor([0.7, 1.3], dtype=DOUBLE))

    inputs = [x.detach() for x in small_inputs("cpu")]
    torch.testing.assert_close(third(ours), third(plain))


def test_what_has_no_derivative_is_refused_and_never_zero():
    inputs, one = base_case(), torch.ones(1)

    def of_slopes(slopes):
        return snugattn.attention(*inputs, alibi=slopes).sum()

    with pytest.raises(ValueError, match="alibi has no derivative"):
        func.jvp(of_slopes, (one,), (one,))
    with pytest.raises(ValueError, match="alibi has no derivative"):  # vmap hides that they require a gradient
        func.grad(lambda slopes: func.vmap(of_slopes)(slopes).sum())(one[None])
    for name in ("scale", "softcap"):
        with pytest.raises(TypeError, match=f"{name} must be a number that needs no"):
            func.jacfwd(lambda number, name=name: snugattn.attention(*inputs, **{name: number}))(one[0])


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (1, 2, 0, 4), (1, 2, 3, 0)])
def test_nothing_to_attend(shape):
    results = Site("cpu", None).run(*(inputs := operands(*shape, 8)), tangents=dict(zip(ROWS, inputs, strict=True)))
    assert [x.shape for x in results.values()] == [x.shape for x in (inputs[0], *inputs)]
    assert not any(result.any() for result in results.values())


def test_memory_is_linear(device):
    def peak(length):
        with torch.device(device):
            inputs = operands(1, 1, length, length, 8)
        site, tangents = Site(device, "tiled"), dict(zip(ROWS, inputs, strict=True))
        return peak_bytes(lambda: site.run(*inputs, tangents=tangents), device)

    short = 2048 if device == "cpu" else 8192
    assert peak(2 * short) < 1.2 * peak(short)


@pytest.mark.gpu
def test_65536_tokens():
    with torch.device("cuda"):
        inputs = operands(1, 2, 65536, 65536, 64, or_half(BRAIN))
        tangents, results = dict(zip(ROWS, map(torch.randn_like, inputs), strict=True)), {}
        d_output = torch.randn_like(inputs[0]) * (torch.arange(65536) >= 65500)[:, None]
        peak = peak_bytes(
            lambda: results.update(Site("cuda", None).run(*inputs, d_output=d_output, tangents=tangents)), "cuda"
        )
    assert peak < 20 * inputs[0].nbytes
    # The last queries alone have a gradient, so they alone shape the keys'.
    query, d_output, t_query = (x[:, :, 65500:] for x in (inputs[0], d_output, tangents["query"]))
    results |= {name: results[name][:, :, 65500:] for name in ("t_output", "t_query")}
    exact = Definition(query, *inputs[1:], d_output, tangents=tangents | {"query": t_query}).evaluate(DOUBLE)
    for name, result in results.items():  # over so many keys, the rule's floor would allow anything
        assert (result - exact[name]).norm() < torch.finfo(BRAIN).eps * exact[name].norm(), name


def test_a_tangent_of_another_dtype_keeps_its_own_tangent():
    query, key, value = base_case()

    def tangent(rate):
        return func.jvp(lambda x: snugattn.attention(x, key, value), (query,), (rate,))[1]

    assert_values(func.jacfwd(tangent)(query.double()), 0.6166)
    assert_values(func.jacrev(tangent)(query.double()), 0.6166)
