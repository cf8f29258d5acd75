"""What SageAttention's functions mean, held to the definition. Without a GPU their results are exact."""

import pytest
import torch

from snugattn import sageattention
from snugattn._counts import STOCK
from snugattn.sageattention import sageattn, sageattn_varlen

from support.accuracy import Definition, assert_accurate
from support.flash_calls import int32, running
from support.other_devices import compiled, servers
from support.sites import ON_TURING, leaves, operands

DENSE = [getattr(sageattention, name) for name in sageattention.__all__ if name not in ("install", "sageattn_varlen")]
QUERIES, KEYS = [7, 0, 12], [9, 3, 11]
MASKS = {
    "none": lambda *shape: None,
    "bool": lambda *shape: torch.rand(shape) < 0.6,
    "float": lambda *shape: torch.randn(shape).half(),
}


def small(batches=2):
    return operands(batches, 4, sum(QUERIES), sum(KEYS), 16, torch.float16, key_heads=2)


def packed(q, k, v, queries=QUERIES, keys=KEYS, **options):
    """`sageattn_varlen`, on operands in the HND layout."""
    offsets = (int32(running(lengths)).to(q.device) for lengths in (queries, keys))
    return sageattn_varlen(*(x[0].transpose(0, 1) for x in (q, k, v)), *offsets, max(queries), max(keys), **options)


def seen(queries, keys, is_causal):
    visible = torch.ones(queries, keys, dtype=torch.bool)
    return visible.tril() if is_causal else visible


def check(inputs, output, lse, visible, attn_mask, scale):
    """Holds results in the HND layout, and their gradients, to the accuracy rule."""
    is_bool = attn_mask is not None and attn_mask.dtype == torch.bool
    visible, bias = (visible & attn_mask, None) if is_bool else (visible, attn_mask)
    d_output = torch.randn_like(output)
    gradients = dict(zip(("query", "key", "value"), torch.autograd.grad(output, inputs, d_output), strict=True))
    results = {"output": output.detach(), "lse": lse.detach(), **gradients}
    assert (output.dtype, lse.dtype) == (torch.float16, torch.float32)
    assert_accurate(Definition(*inputs, d_output, visible, bias, scale), results)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_dense_calls(layout, is_causal, mask):
    attn_mask = MASKS[mask](2, 1, sum(QUERIES), sum(KEYS))
    # Each layout gets the other's memory order, which the output must not keep.
    inputs = leaves(*(x if layout == "HND" else x.contiguous() for x in small()))
    given = [x if layout == "HND" else x.transpose(1, 2) for x in inputs]
    options = {"tensor_layout": layout, "is_causal": is_causal, "attn_mask": attn_mask, "sm_scale": 0.3}
    output, lse = sageattn(*given, **options, return_lse=True)
    assert (output.shape, output.is_contiguous(), lse.is_contiguous()) == (given[0].shape, True, True)
    for function in DENSE:
        assert all(map(torch.equal, function(*given, **options, return_lse=True), (output, lse))), function
    output = output if layout == "HND" else output.transpose(1, 2)
    check(inputs, output, lse, seen(sum(QUERIES), sum(KEYS), is_causal), attn_mask, 0.3)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("is_causal", [False, True])
def test_varlen_calls(is_causal, mask):
    inputs, attn_mask = leaves(*(x.contiguous() for x in small(1))), MASKS[mask](sum(KEYS))
    output, lse = packed(*inputs, is_causal=is_causal, attn_mask=attn_mask, sm_scale=0.3, return_lse=True)
    assert output.is_contiguous()
    visible = torch.block_diag(*(seen(*lengths, is_causal) for lengths in zip(QUERIES, KEYS, strict=True)))
    check(inputs, output.transpose(0, 1)[None], lse[None], visible, attn_mask, 0.3)


@pytest.mark.parametrize("function", [*DENSE, packed])
def test_every_function_permits_int8_and_leaves_its_inputs_alone(monkeypatch, function):
    asked, attention = [], sageattention._call.attention
    monkeypatch.setattr(sageattention._call, "attention", lambda *a, **k: asked.append(k) or attention(*a, **k))
    inputs = small(1)
    before = [x.clone() for x in inputs]
    function(*inputs, smooth_k=True)
    assert [options["precision"] for options in asked] == ["int8"]
    assert all(map(torch.equal, inputs, before))


@pytest.mark.parametrize("function", [sageattn, packed])
def test_stray_keywords_apply_or_change_nothing(function):
    inputs = small(1)
    expected = function(*inputs, sm_scale=0.3)
    tuning = {"smooth_k": False, "smooth_v": True, "pv_accum_dtype": "fp16", "qk_quant_gran": "per_warp"}
    off = {"dropout_p": 0, "causal": False, "window_size": (-1, -1), "softcap": 0.0, "scale": None, "novelty": None}
    for keywords in ({"sm_scale": 0.3, "enable_gqa": True, **tuning, **off}, {"scale": 0.3}, {"softmax_scale": 0.3}):
        assert torch.equal(function(*inputs, **keywords), expected)
    q, k, _ = inputs
    weights = function(q, k, torch.eye(sum(KEYS)).half().expand(1, 2, -1, -1)).float()
    dropped = function(q, k, torch.eye(sum(KEYS)).half().expand(1, 2, -1, -1), dropout_p=0.5).float()
    assert 0.4 < dropped.count_nonzero() / weights.count_nonzero() < 0.6
    torch.testing.assert_close(dropped, 2 * weights * (dropped != 0), atol=1e-3, rtol=1e-2)


X = torch.zeros(2, 3, 5, 8)
OFFSETS = int32([0, 3])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sageattn(X, X, X, "BHD"), ValueError, "tensor_layout must be 'HND' or 'NHD', got 'BHD'"),
        (lambda: sageattn(X, None, X, "NHD"), TypeError, "k must be a tensor, got NoneType"),
        (lambda: sageattn(X[0], X[0], X[0]), ValueError, r"q must have 4 axes \(batch, heads, length, head size\)"),
        (lambda: sageattn(X, X[:, :2], X[:, :2]), ValueError, "k must have a number of heads that divides q's"),
        (lambda: sageattn(X, X[:, :, :2], X[:, :, :2], "NHD"), ValueError, r"divides q's.*\(batch, length, heads,"),
        (lambda: sageattn(X, X, X, attn_mask=torch.ones(2, 5) > 0), ValueError, "attn_mask must broadcast"),
        (lambda: sageattn(X, X, X, attn_mask=torch.ones(5).long()), TypeError, r"attn_mask must be .*\.bool\(\)"),
        (lambda: sageattn(X, X, X, sm_scale=0.5, scale=0.25), ValueError, "scale must agree with"),
        (lambda: sageattn(X, X, X, dropout_p=2.0), ValueError, "dropout_p must"),
        (lambda: sageattn(X, X, X, causal=True), TypeError, "takes no causal; pass is_causal"),
        (lambda: sageattn(X, X, X, window_size=(0, 0)), TypeError, "takes no window_size"),
        (lambda: sageattn(X, X, X, alibi_slopes=torch.zeros(3)), TypeError, "takes no alibi_slopes"),
        (lambda: sageattn_varlen(X, X, X, OFFSETS, OFFSETS, 3, 3), ValueError, r"q must have 3 axes \(tokens,"),
        (lambda: sageattn_varlen(*[X[0]] * 3, OFFSETS, OFFSETS[:1], 3, 3), ValueError, "cu_seqlens_k must have"),
    ],
)
def test_a_bad_call_is_refused_in_sageattentions_terms(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_autocast_leaves_half_precision_alone():
    q, k, v = small()
    with torch.autocast("cpu", torch.bfloat16):
        assert [sageattn(q, k, v).dtype, sageattn(q.float(), k, v).dtype] == [torch.float16, torch.bfloat16]


def test_calls_compile_as_one_graph():
    def both(q, k, v, attn_mask, offsets):
        options = {"is_causal": True, "dropout_p": 0.0, "smooth_v": True}
        dense, lse = sageattn(q, k, v, "NHD", attn_mask=attn_mask, scale=0.3, return_lse=True, **options)
        return dense, lse, sageattn_varlen(q[0], k[0], v[0], offsets, offsets, 6, 6, **options)

    given, graphs = (*torch.randn(3, 1, 9, 2, 8), torch.rand(9) < 0.7, int32([0, 3, 9])), []
    torch.testing.assert_close(compiled(both, graphs)(*given), both(*given))
    assert graphs[0].count("'int8'") == 2


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_device_without_our_kernels_leaves_small_calls_to_pytorch(request, is_causal, mask):
    inputs, options = [x.float() for x in small()], {"is_causal": is_causal, "attn_mask": MASKS[mask](sum(KEYS))}
    if mask != "none":
        options["attn_mask"][0] = True
        options["attn_mask"] = options["attn_mask"].to(torch.bool if mask == "bool" else torch.float32)
    expected = sageattn(*inputs, **options)
    request.getfixturevalue("apple")
    assert servers(sageattn, *inputs, **options) == {STOCK: 1}
    assert servers(sageattn, *inputs, **options, return_lse=True) == {"tiled": 1}
    torch.testing.assert_close(sageattn(*inputs, **options), expected)


@pytest.mark.gpu
@pytest.mark.skipif(ON_TURING, reason="Turing has no int8 kernel")
@pytest.mark.parametrize("way", ["HND", "NHD", "varlen", "padded", "compiled"])
def test_a_long_call_is_quantised_unless_it_needs_a_gradient(way):
    with torch.device("cuda"):
        inputs, padding = operands(1, 8, 16384, 16384, 128, torch.float16), torch.arange(16384) < 16000
    attend = {
        "HND": sageattn,
        "NHD": lambda *inputs: sageattn(*(x.transpose(1, 2) for x in inputs), "NHD").transpose(1, 2),
        "varlen": lambda *inputs: packed(*inputs, [16384], [16000]).transpose(0, 1)[None],
        "padded": lambda *inputs: sageattn(*inputs, attn_mask=padding),
        "compiled": torch.compile(sageattn, fullgraph=True),
    }[way]
    (q, k, v), keys = inputs, 16000 if way in ("varlen", "padded") else 16384
    expected = (q[:, :, ::64].double() @ k[:, :, :keys].double().mT / 128**0.5).softmax(3) @ v[:, :, :keys].double()
    before = [x.clone() for x in inputs]
    quantised, exact = ((attend(*x)[:, :, ::64] - expected).norm() / expected.norm() for x in (inputs, leaves(*inputs)))
    assert exact < 1e-3
    assert quantised < 3e-2
    assert quantised > 2e-3 or way in ("varlen", "padded")  # which a card's exact kernel may serve faster
    assert all(map(torch.equal, inputs, before))
