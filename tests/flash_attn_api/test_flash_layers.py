"""What clients import from flash-attn besides attention, against other formulas in float64."""

import pytest
import torch
from torch.nn import functional

from snugattn.flash_attn.layers import rotary
from snugattn.flash_attn.losses.cross_entropy import CrossEntropyLoss
from snugattn.flash_attn.ops import rms_norm
from snugattn.flash_attn.ops.activations import swiglu
from snugattn.flash_attn.ops.triton import cross_entropy, layer_norm

from support.flash_calls import int32, turned
from support.ranks import on_ranks
from support.sites import leaves

DTYPES = [torch.bfloat16, torch.float32]

pytestmark = pytest.mark.usefixtures("by_default")


def assert_follows(function, formula, *inputs, roundings=1):
    """Holds a result and its gradients to the formula's in float64, but for a few roundings to their own dtype."""

    def results(run, tensors):
        outputs = run(*[x.clone() for x in tensors])
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        weights = [torch.linspace(-1, 2, y.numel()).bfloat16().to(y.dtype).view(y.shape) for y in outputs]
        return *outputs, *torch.autograd.grad(outputs, tensors, weights)

    exact = results(formula, leaves(*(x.double() for x in inputs)))
    for found, expected in zip(results(function, leaves(*inputs)), exact, strict=True):
        assert found.shape == expected.shape
        eps = max(roundings * torch.finfo(found.dtype).eps, 4 * torch.finfo(torch.float32).eps)
        assert (found.double() - expected).norm() <= eps * expected.norm()


def tables(positions=20, pairs=3):
    angles = torch.rand(positions, pairs) * 6
    return angles.cos(), angles.sin()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_rotary(dtype, interleaved, inplace):
    (cos, sin), x, steps = tables(), torch.randn(2, 5, 3, 8).to(dtype), torch.arange(5)
    for given, options, positions in (
        (x, {"seqlen_offsets": 4}, 4 + steps),
        (x, {"seqlen_offsets": int32([15, 2])}, torch.stack([15 + steps, 2 + steps])),
        (x[0], {"cu_seqlens": int32([0, 2, 2, 5]), "max_seqlen": 3}, [0, 1, 0, 1, 2]),
        (x[0], {"cu_seqlens": int32([0, 2, 2, 5]), "seqlen_offsets": int32([7, 0, 3])}, [7, 8, 3, 4, 5]),
    ):
        assert_follows(
            lambda x: rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace, **options),  # noqa: B023
            lambda x: turned(x, cos[positions], sin[positions], interleaved),  # noqa: B023
            given,
        )
        changed = given.clone()
        found = rotary.apply_rotary(changed, cos, sin, interleaved=interleaved, inplace=inplace, **options)
        assert (found is changed) == inplace
        assert torch.equal(changed, found if inplace else given)
        undone = rotary.apply_rotary(found, cos, sin, interleaved=interleaved, conjugate=True, **options)
        torch.testing.assert_close(undone, given, atol=4 * torch.finfo(dtype).eps, rtol=0.01)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_rotary_helpers(interleaved):
    (cos, sin), x = tables(5, 4), torch.randn(2, 5, 3, 8)
    found = rotary.apply_rotary_emb_torch(x, cos, sin, interleaved), rotary.rotate_half(x, interleaved)
    expected = turned(x, cos, sin, interleaved), turned(x, 0 * cos, 1 + 0 * sin, interleaved)
    torch.testing.assert_close(found, expected, check_dtype=False, atol=1e-6, rtol=0)


def test_rotary_leaves_tokens_beyond_its_tables():
    x = torch.randn(1, 4, 1, 6)
    found = rotary.apply_rotary_emb(x, *tables(), seqlen_offsets=int32([18]))
    assert (found == x).all(3).flatten().tolist() == [False, False, True, True]
    with pytest.raises(ValueError, match="at least 22 positions"):
        rotary.apply_rotary_emb(x, *tables(), seqlen_offsets=18)


def test_rotary_writes_where_autograd_would_refuse():
    (cos, sin), (leaf,) = tables(), leaves(torch.randn(2, 5, 2, 3, 6))
    before = leaf.detach().clone()
    found = [rotary.apply_rotary_emb(part, cos, sin, inplace=True) for part in leaf.unbind(2)]
    assert torch.equal(leaf, torch.stack(found, 2))
    torch.stack(found).square().sum().backward()
    torch.testing.assert_close(leaf.grad, 2 * before)


@pytest.mark.parametrize("scale_base", [None, 8])
@pytest.mark.parametrize("form", ["qkv", "heads", "kv"])
def test_the_rotary_module(form, scale_base):
    module, fractions = rotary.RotaryEmbedding(6, 100, scale_base=scale_base), torch.arange(3).double() / 3
    positions = torch.arange(2, 7)[:, None]
    angles = positions * 100**-fractions
    gain = ((fractions + 0.4) / 1.4) ** ((positions - 3) / scale_base) if scale_base else 1

    def by_module(qkv):
        if form == "kv":
            q, kv = module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), 2)
            return torch.cat([q[:, :, None], kv], 2)
        return module(qkv.flatten(2, 3) if form == "heads" else qkv, None, 2, None, 2).view(qkv.shape)

    def by_formula(qkv):
        q, k, v = qkv.unbind(2)
        q, k = (turned(x, angles.cos() * factor, angles.sin() * factor) for x, factor in ((q, gain), (k, 1 / gain)))
        return torch.stack([q, k, v], 2)

    qkv = torch.randn(2, 5, 3, 2, 8)
    with torch.inference_mode():  # training cannot save these tables
        changed = qkv.clone()
        assert (by_module(changed) == changed).all() == (form != "kv")
    assert_follows(by_module, by_formula, qkv)
    assert not module.state_dict()


@pytest.mark.parametrize("dtype", DTYPES)
def test_swiglu(dtype):
    assert_follows(swiglu, lambda x, y: x * y / (1 + (-x).exp()), *torch.randn(2, 4, 9).to(dtype), roundings=2)


def plain_losses(logits, labels, smoothing=0.0, scale=1.0, z_scale=0.0):
    z_losses = z_scale * (logits * scale).logsumexp(1).square() * (labels != -100)
    return functional.cross_entropy(logits * scale, labels, reduction="none", label_smoothing=smoothing) + z_losses


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("numbers", [(0.0, 1.0, 0.0), (0.2, 0.7, 0.01)])
@pytest.mark.parametrize("inplace", [False, True])
def test_cross_entropy(monkeypatch, dtype, numbers, inplace):
    monkeypatch.setattr(cross_entropy, "_ELEMENTS_AT_ONCE", 25)
    logits, labels = torch.randn(5, 11).to(dtype), torch.tensor([0, -100, 10, 3, 3])
    for reduction, reduce in (("none", lambda x: x), ("sum", torch.sum), ("mean", lambda x: x.sum() / 4)):
        module = CrossEntropyLoss(-100, reduction, *numbers, inplace)
        assert_follows(lambda x: module(x, labels), lambda x: reduce(plain_losses(x, labels, *numbers)), logits)  # noqa: B023
    losses, z_losses = cross_entropy.cross_entropy_loss(*leaves(logits), labels, logits.float().logsumexp(1), *numbers)
    assert (losses.dtype, z_losses.requires_grad) == (torch.float32, False)
    torch.testing.assert_close(losses - z_losses, plain_losses(logits.float(), labels, *numbers[:2]))


def test_cross_entropy_takes_classes_that_are_ruled_out():
    logits, labels = torch.randn(3, 6).index_fill(1, torch.tensor([0, 5]), -torch.inf), torch.tensor([1, -100, 4])
    assert_follows(lambda x: CrossEntropyLoss(reduction="none")(x, labels), lambda x: plain_losses(x, labels), logits)


def sharded_cross_entropy(rank):
    torch.manual_seed(0)
    (logits,), labels, share = leaves(torch.randn(4, 10)), torch.tensor([0, 9, -100, 5]), slice(5 * rank, 5 * rank + 5)
    found = CrossEntropyLoss(-100, "sum", 0.2, 0.7, 0.01, False, torch.distributed.group.WORLD)(
        logits[:, share], labels
    )
    expected = plain_losses(logits, labels, 0.2, 0.7, 0.01).sum()
    results = [(loss, torch.autograd.grad(loss, logits)[0][:, share]) for loss in (found, expected)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("device", ["cpu"])
def test_cross_entropy_over_ranks():
    on_ranks(2, sharded_cross_entropy)


def plain_rms(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight


@pytest.mark.parametrize("dtype", DTYPES)
def test_norms(dtype):
    x, residual, second = torch.randn(3, 2, 4, 16).to(dtype)
    (weight, bias, other), rowscale = torch.randn(3, 16).to(dtype), torch.rand(2, 4)
    assert_follows(lambda x, w: rms_norm.rms_norm(x, w, 1e-5), plain_rms, x, weight)
    assert_follows(rms_norm.RMSNorm(16, dtype=dtype), lambda x: plain_rms(x, 1), x)
    module = layer_norm.RMSNorm(16, dropout_p=0.5, zero_centered_weight=True, dtype=dtype).eval()
    assert_follows(lambda x, r: module(x, r, True), lambda x, r: (plain_rms(x + r, 1), x + r), x, residual)
    assert [y.dtype for y in module(x, None, True, True)] == [dtype, torch.float32]
    assert list(module.state_dict()) == ["weight"]

    def plain(x, x1, w, b, w1):
        total = x * rowscale[..., None] + x1
        normal = plain_rms(total - total.mean(-1, keepdim=True), 1)
        return normal * w + b, normal * w1

    def ours(x, x1, w, b, w1):
        return layer_norm.layer_norm_fn(x, w, b, x1=x1, weight1=w1, eps=1e-5, rowscale=rowscale)

    assert_follows(ours, plain, x, second, weight, bias, other)


def test_a_norms_dropout_and_given_outputs():
    x, (out, total) = torch.randn(40, 16), torch.empty(2, 40, 16)
    found, kept, second_kept = layer_norm.rms_norm_fn(
        x, torch.ones(16), None, eps=1e-5, dropout_p=0.25, return_dropout_mask=True, out=out, residual_out=total
    )
    assert second_kept is None
    assert 0.65 < kept.float().mean() < 0.85
    torch.testing.assert_close((total, out, found), (x * kept / 0.75, plain_rms(total, 1), out))


def test_compiled_without_a_graph_break():
    def loss(qkv, labels):
        q, k, v = embedding(qkv * 1.0, num_heads_q=1).unbind(2)
        return CrossEntropyLoss(label_smoothing=0.1, inplace_backward=True)(norm(swiglu(q, k), v).view(-1, 8), labels)

    torch.compiler.reset()
    embedding, norm = rotary.RotaryEmbedding(4), layer_norm.RMSNorm(8)
    (qkv,), labels = leaves(torch.randn(1, 4, 3, 8)), torch.arange(4)
    torch._dynamo.maybe_mark_dynamic(qkv, 2)
    losses = [run(qkv, labels) for run in (torch.compile(loss, fullgraph=True, backend="aot_eager"), loss)]
    torch.testing.assert_close(*[(found, torch.autograd.grad(found, qkv)) for found in losses])
