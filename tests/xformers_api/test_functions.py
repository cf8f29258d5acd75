"""`memory_efficient_attention` and the functions below it."""

import pytest
import torch

from snugattn.xformers import ops
from snugattn.xformers.ops import fmha

from support.sites import leaves
from support.xformers_calls import check, heads_first

each_layout = pytest.mark.parametrize("heads", [(), (3,), (2, 3)], ids=["BMK", "BMHK", "BMGHK"])


def tensors(heads, dtype=torch.float32, sizes=(20, 20, 12)):
    return [torch.randn(2, length, *heads, size).to(dtype) for length, size in zip((9, 13, 13), sizes, strict=True)]


@each_layout
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_each_layout_with_no_alignment(heads, dtype, device):
    with torch.device(device):
        inputs, bias = tensors(heads, dtype), torch.randn(2, *heads, 9, 13).to(dtype)
    check(*inputs, scale=0.3)
    check(*inputs, bias, bias=bias.view(2, -1, 9, 13))


@each_layout
def test_a_bias_that_alone_is_trained_and_broadcasts(heads):
    query, key, value = tensors(heads)
    bias = torch.randn(*heads[-1:], 1, 13, requires_grad=True)
    found = ops.memory_efficient_attention(query, key, value, bias)
    spelt_out = bias.expand(2, *heads, 9, 13).reshape(2, -1, 9, 13)
    expected = (heads_first(query) @ heads_first(key).mT / 20**0.5 + spelt_out).softmax(3) @ heads_first(value)
    gradients = [torch.autograd.grad(x.square().sum(), bias) for x in (found, expected)]
    torch.testing.assert_close(*gradients)


def test_keys_expanded_over_a_group():
    query, key, value = tensors((2, 3))
    key, value = (x[:, :, :, :1].expand_as(x) for x in (key, value))
    check(query, key, value)  # each head has its own gradient
    copied = ops.memory_efficient_attention(query, key.contiguous(), value.contiguous())
    torch.testing.assert_close(ops.memory_efficient_attention(query, key, value), copied)
    torch.testing.assert_close(ops.memory_efficient_attention(query, key[:, :, :, :1], value[:, :, :, :1]), copied)


def test_no_keys():
    query, key = leaves(torch.randn(2, 5, 3, 8), torch.randn(2, 0, 3, 8))
    output = ops.memory_efficient_attention(query, key, key)
    output.sum().backward()
    assert not output.any()
    assert not query.grad.any()


def test_autocast_decides_only_between_dtypes_that_differ():
    query, key, value = tensors((3,))
    expected = ops.memory_efficient_attention(query, key, value)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(ops.memory_efficient_attention(query, key, value), expected)
        assert ops.memory_efficient_attention(query, key, value.bfloat16()).dtype == torch.bfloat16
    assert ops.memory_efficient_attention(query, key, value, output_dtype=torch.float64).dtype == torch.float64


def test_dropout_needs_no_training_flag():
    zeros, identity = torch.zeros(1, 200, 8), torch.eye(200)[None]
    with torch.no_grad():
        weights = ops.memory_efficient_attention(zeros, zeros, identity, p=0.25)
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert weights.max() == pytest.approx(1 / 200 / 0.75)


@each_layout
def test_forward_and_backward_by_hand(heads):
    query, key, value = inputs = leaves(*tensors(heads))
    mask, d_output = ops.LowerTriangularMask(), torch.randn(2, 9, *heads, 12)
    expected = ops.memory_efficient_attention(*inputs, mask, scale=0.4)
    plain = ops.memory_efficient_attention_forward(*inputs, mask, scale=0.4, op=fmha.cutlass.FwOp)
    output, lse = ops.memory_efficient_attention_forward_requires_grad(*inputs, mask, scale=0.4)
    assert not any(x.requires_grad for x in (plain, output, lse))
    torch.testing.assert_close([plain, output], [expected, expected])
    scores = heads_first(query) @ heads_first(key).mT * 0.4 + mask.materialize((9, 13))
    torch.testing.assert_close(lse, scores.logsumexp(3).view(2, *heads or (1,), 9))
    padded = torch.nn.functional.pad(lse, (0, 23), value=torch.inf)
    with torch.no_grad():
        found = ops.memory_efficient_attention_backward(d_output, output, padded, query, key, value, mask, scale=0.4)
    torch.testing.assert_close(found, torch.autograd.grad(expected, inputs, d_output))


@each_layout
def test_parts_of_the_keys_merge_and_have_their_share_of_the_gradients(heads):
    query, key, value = inputs = leaves(*tensors(heads))
    expected, d_output = ops.memory_efficient_attention(*inputs), torch.randn(2, 9, *heads, 12)
    pieces = [(key[:, part], value[:, part]) for part in (slice(4), slice(4, 4), slice(4, 13))]
    outputs, lses = zip(*[fmha.memory_efficient_attention_partial(query, *piece) for piece in pieces], strict=True)
    output, lse = fmha.merge_attentions(outputs, lses)
    torch.testing.assert_close((output, lse), (expected, fmha.memory_efficient_attention_partial(*inputs)[1]))
    stacked = fmha.merge_attentions(torch.stack(outputs), torch.stack(lses), False, torch.float64)
    torch.testing.assert_close(stacked, (output.double(), None))
    shares = [ops.memory_efficient_attention_backward(d_output, output, lse, query, *piece) for piece in pieces]
    d_queries, d_keys, d_values = zip(*shares, strict=True)
    found = sum(d_queries), torch.cat(d_keys, 1), torch.cat(d_values, 1)
    torch.testing.assert_close(found, torch.autograd.grad(expected, inputs, d_output))


def test_a_partial_output_is_float32():
    assert fmha.memory_efficient_attention_partial(*tensors((3,), torch.bfloat16))[0].dtype == torch.float32


def test_compiled():
    inputs = [x[:1] for x in tensors((3,))]
    mask = fmha.BlockDiagonalMask.from_seqlens([4, 5], [6, 7], device="cpu").make_causal()
    compiled = torch.compile(ops.memory_efficient_attention, fullgraph=True, backend="aot_eager")
    check(*inputs, mask, visible=mask.materialize((9, 13)) == 0, attend=compiled)


X = torch.zeros(2, 5, 3, 8)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((X, X[0], X), ValueError, r"must all be \(batch, length, .*got \(2, 5, 3, 8\), \(5, 3, 8\)"),
        ((X, X[:1], X[:1]), ValueError, "one batch size"),
        ((X, X, X[:, :4]), ValueError, "must agree"),
        ((X, X[:, :, :2], X[:, :, :2]), ValueError, "key heads that divides"),
        ((X[None], X[None, :, :2], X[None, :, :2]), ValueError, "same groups and heads"),
        ((X, X, X.long()), TypeError, "value must be a float tensor"),
        ((X, X, X, torch.zeros(2, 5, 5, 3)), ValueError, r"attn_bias must broadcast to .*\(2, 3, 5, 5\)"),
        ((X, X, X, torch.ones(5, 5, dtype=torch.bool)), TypeError, "attn_bias must be a float tensor"),
        ((X, X, X, ops.LowerTriangularMask), TypeError, "attn_bias must be a tensor or an AttentionBias"),
        ((X, X, X, ops.AttentionBias()), TypeError, "one of the masks in attn_bias"),
        ((X, X, X, fmha.BlockDiagonalMask.from_seqlens([5], device="cpu")), ValueError, "batch size of 1"),
        ((*[X[:1]] * 3, fmha.BlockDiagonalMask.from_seqlens([4], device="cpu")), ValueError, "covers 4 queries, got 5"),
        ((X, X, X, None, 1.5), ValueError, "p must be between 0 and 1"),
    ],
)
def test_an_operator_supports_all_but_malformed_calls(arguments, error, words):
    with pytest.raises(error, match=words) as caught:
        ops.memory_efficient_attention(*arguments)
    for operator in (*fmha.ALL_FW_OPS, *fmha.ALL_BW_OPS):
        assert operator.not_supported_reasons(fmha.Inputs(*arguments)) == [str(caught.value)]
        assert operator.supports(fmha.Inputs(X, X, X))


def test_each_named_operator_serves_each_dtype_that_it_lists():
    pairs = [getattr(fmha, name) for name in fmha.__all__ if name.startswith("MemoryEfficient")]
    assert len(pairs) == 6
    for forward, backward in pairs:
        for op in ((forward, backward), (forward, None), (None, backward), forward):
            for dtype in forward.SUPPORTED_DTYPES:
                ones = torch.ones(1, 2, 40, dtype=dtype)
                assert torch.equal(ops.memory_efficient_attention(ones, ones, ones, op=op), ones)
    with pytest.raises(TypeError, match="op must be None, an operator class"):
        ops.memory_efficient_attention(X, X, X, op="flash")


def test_dropout_is_refused_where_backward_could_not_repeat_it():
    with pytest.raises(NotImplementedError, match="p must be 0 here"):
        ops.memory_efficient_attention_forward_requires_grad(X, X, X, p=0.1)
