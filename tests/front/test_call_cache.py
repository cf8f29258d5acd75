"""A repeated call skips validation and dispatch, so everything that either looks at must tell calls apart."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import snugattn
from snugattn import masks
from snugattn._front import call_cache

from support.caches import forget_plans
from support.sites import SITES, Site, has_kernels_for, leaves, operands, served

HALF = torch.float16


@pytest.fixture
def inputs(device):
    """The operands of a call that is in the cache."""
    with torch.device(device):
        found = operands(2, 2, 33, 33, 64, HALF)
    snugattn.attention(*found)
    return found


def test_a_repeated_call_is_not_validated_again(monkeypatch, inputs):
    site, trained = Site(inputs[0].device.type, None), leaves(*inputs)
    expected = site.check(*inputs, causal="top_left", d_output=torch.ones_like(inputs[0]))
    snugattn.scaled_dot_product_attention(*trained, is_causal=True)
    monkeypatch.setattr(call_cache, "normalise", None)
    with served() as calls:
        snugattn.attention(*inputs)
        output = snugattn.scaled_dot_product_attention(*trained, is_causal=True)
    assert calls.total() == 2
    found = [output, *torch.autograd.grad(output, trained, torch.ones_like(output))]
    assert all(map(torch.equal, found, expected.values()))


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize(
    "change",
    [torch.Tensor.float, lambda x: x.to("meta"), lambda x: x[:1], lambda x: x.to_sparse(), torch.Tensor.tolist],
    ids=["dtype", "device", "shape", "layout", "type"],
)
def test_what_is_wrong_is_still_refused(inputs, which, change):
    with pytest.raises((TypeError, ValueError), match=r"query|key|value"):
        snugattn.attention(*(change(x) if index == which else x for index, x in enumerate(inputs)))


def test_each_option_and_gradient_makes_another_call(inputs):
    site = Site(inputs[0].device.type, None)
    for options in ({}, {"scale": 0.3}, {"causal": "top_left"}, {"d_lse": inputs[0][..., 0].float()}):
        for needs in ([], ["key"], ["query", "value"]):
            site.check(*inputs, needs=needs, **options)
    assert not torch.equal(*(snugattn.attention(*inputs, mask=masks.Window(n, 0)) for n in (3, 4)))


@pytest.mark.parametrize("name", sorted(snugattn.attention.__kwdefaults__.keys() - {"return_lse"}))
def test_no_option_is_overlooked_when_a_call_is_repeated(inputs, name):
    with pytest.raises((TypeError, ValueError), match=name):
        snugattn.attention(*inputs, **{name: object()})


def test_settings_around_the_call_count(monkeypatch, inputs):
    trained = leaves(*inputs)
    assert snugattn.attention(*trained).requires_grad
    with torch.no_grad():
        assert not snugattn.attention(*trained).requires_grad
    for dtype in (HALF, torch.bfloat16, torch.bfloat16):
        with torch.autocast(inputs[0].device.type, dtype):
            assert snugattn.attention(*inputs).dtype == dtype
    monkeypatch.setenv("SNUGATTN_BACKEND", "tiled")
    with served() as calls:
        snugattn.attention(*inputs)
    assert calls == {"tiled": 1}


@pytest.fixture(params=[site for site in SITES if site.values[0].backend in ("triton", "hopper")])
def fused(request):
    """The sites whose passes are generated programs."""
    with torch.device(request.param.device):
        yield request.param


def shifted(tensor):
    """A copy with the same strides, off a 16-byte boundary."""
    return tensor.new_empty(tensor.numel() + 1)[1:].as_strided(tensor.shape, tensor.stride()).copy_(tensor)


@pytest.mark.parametrize("shape", [(1, 2, 33, 33), (1, 2, 1, 400), (1, 1, 1100, 9), (1, 1, 70, 200)], ids=str)
def test_a_repeated_call_gives_what_the_first_gave(monkeypatch, fused, shape):
    """The shapes bring split-KV, split queries and accumulation of dQ."""
    inputs = operands(*shape, 40, HALF)
    forget_plans(monkeypatch)
    for needs in ([], ["query"], ["query", "key", "value"]):
        d_output = torch.randn_like(inputs[0])
        first, again = (fused.check(*inputs, needs=needs, d_output=d_output) for _ in range(2))
        assert torch.equal(first["output"], again["output"])
        assert [x.stride() for x in first.values()] == [x.stride() for x in again.values()]


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("axis", range(4))
def test_new_sizes_that_disagree_are_refused(which, axis):
    inputs = list(operands(2, 2, 9, 9, 8))
    snugattn.attention(*inputs)
    inputs[which] = torch.cat([inputs[which], inputs[which].narrow(axis, 0, 1)], axis)
    if (which, axis) in ((0, 2), (2, 3)):  # the number of queries and the value's size are free
        Site("cpu", None).check(*inputs)
    else:
        with pytest.raises(ValueError, match=r"key|value"):
            snugattn.attention(*inputs)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("name", ["mask", "bias"])
def test_a_table_that_is_wrong_is_still_refused(name, trained):
    """A mask is compacted and packed before the look-up, which must hide neither its shape nor its dtype."""
    query = torch.randn(2, 1, 2100, 4, requires_grad=trained)
    dtype = torch.bool if name == "mask" else torch.float32
    for table in (torch.ones(2100, 2100, dtype=dtype), torch.ones(2100, dtype=dtype).expand(2, 1, 2100, 2100)):
        snugattn.attention(query, query, query, **{name: table})
        for wrong in (table[..., :-1], table[..., :-1, :], table.to(torch.uint8)):
            with pytest.raises((TypeError, ValueError), match=name):
                snugattn.attention(query, query, query, **{name: wrong})


def test_a_scale_in_a_tensor_is_read_at_every_call(inputs):
    scale = torch.tensor(0.0)
    for value in (0.1, 0.3):
        assert torch.equal(
            snugattn.attention(*inputs, scale=scale.fill_(value)), snugattn.attention(*inputs, scale=float(scale))
        )


def test_the_drop_in_function_follows_pytorchs_switches(inputs):
    """Its math kernel returns a contiguous output, and its fused ones follow the query."""
    for _ in range(2):
        assert not snugattn.scaled_dot_product_attention(*inputs).is_contiguous()
        with sdpa_kernel(SDPBackend.MATH):
            assert snugattn.scaled_dot_product_attention(*inputs).is_contiguous()


@pytest.mark.gpu
def test_the_quick_allocator_serves_outside_deterministic_mode():
    torch.use_deterministic_algorithms(False)
    with torch.device("cuda"):
        site, inputs = Site("cuda", None), operands(2, 2, 700, 700, 64, HALF)
        site.check(*inputs)
        with torch.inference_mode():
            assert site.attention(*inputs).is_inference()
        with pytest.raises(torch.OutOfMemoryError):
            site.attention(*(x[:1, :1, :].expand(1 << 12, 1 << 12, -1, -1) for x in inputs))


def test_a_repeated_call_copies_what_the_kernels_cannot_read(fused):
    query, key, value = operands(1, 2, 33, 33, 64, HALF)
    d_output = torch.randn_like(query)
    for _ in range(2):
        fused.check(query, shifted(key), value)
        for incoming in (d_output, shifted(d_output), d_output.mT.contiguous().mT, d_output[:, :1].expand_as(query)):
            fused.check(query, key, value, d_output=incoming)


@pytest.mark.parametrize("change", [shifted, lambda x: x.mT.contiguous().mT, torch.Tensor.contiguous])
def test_a_repeated_calls_tensors_may_come_back_otherwise(fused, change):
    inputs = operands(1, 2, 33, 33, 64, HALF)
    expected = fused.check(*inputs, d_output=inputs[0])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: change(x.detach()), lambda x: x):
        found = fused.run(*inputs, d_output=inputs[0])
    assert all(map(torch.equal, found.values(), expected.values()))


def test_a_repeated_call_has_second_derivatives(fused):
    inputs = leaves(*operands(1, 1, 20, 20, 64, HALF))

    def second():
        (d_query,) = torch.autograd.grad(fused.attention(*inputs, scale=0.11), inputs[0], inputs[0], create_graph=True)
        return torch.autograd.grad(d_query, inputs[1], inputs[0])[0]

    assert torch.equal(second(), second())


@pytest.mark.gpu
@pytest.mark.parametrize("size", [40, 80, 512])
def test_lower_precision_is_used_only_while_it_is_allowed(monkeypatch, size):
    if not has_kernels_for(torch.float32):  # a pretended T4 has no TF32 to use
        monkeypatch.setenv("SNUGATTN_PRETEND_GPU", "RTX 3060")
    with torch.device("cuda"):
        site, inputs = Site("cuda", "triton"), operands(1, 2, 300, 300, size)
        settings = {"d_output": torch.randn_like(inputs[0])}
        exact = site.check(*inputs, **settings)
        torch.set_float32_matmul_precision("high")
        try:
            tf32 = site.run(*inputs, **settings)
        finally:
            torch.set_float32_matmul_precision("highest")
        assert all(1e-5 < (tf32[name] - exact[name]).norm() / exact[name].norm() < 1e-3 for name in exact)
        assert all(map(torch.equal, site.run(*inputs, **settings).values(), exact.values()))
