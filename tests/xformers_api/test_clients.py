"""How each of xformers' well-known clients finds it and calls it."""

import copy
import importlib
import importlib.metadata
import importlib.util

import pytest
import torch
from packaging.version import Version

from support.children import run_code
from support.xformers_calls import check

pytestmark = pytest.mark.usefixtures("installed")


def test_diffusers_with_its_processors_and_its_dispatcher():
    pytest.importorskip("diffusers")
    run_code("""
    import snugattn
    snugattn.xformers.install()
    import torch
    from diffusers.models import attention_dispatch, attention_processor
    from diffusers.utils import is_xformers_available
    from support import diffusion
    from support.sites import served

    def assert_as_stock(tiny, switch):
        expected = tiny.run()
        switch(tiny.model)
        with served() as calls:
            diffusion.assert_same(tiny.run(), expected)
        assert calls.total() == tiny.calls

    assert is_xformers_available()
    query, key = torch.randn(2, 6, 4, 8), torch.randn(2, 6, 2, 8)
    grouped = [
        attention_dispatch.dispatch_attention_fn(query, key, key, is_causal=True, enable_gqa=True, backend=name)
        for name in ("xformers", "native")
    ]
    torch.testing.assert_close(*grouped)
    processor = attention_processor.XFormersAttnProcessor()
    assert_as_stock(diffusion.sd15(), lambda model: model.set_attn_processor(processor))
    assert_as_stock(diffusion.flux(), lambda model: model.set_attention_backend("xformers"))
    """)


def test_diffusers_trial_with_each_dtype_of_an_operator(device):
    import xformers

    forward, _ = pair = xformers.ops.MemoryEfficientAttentionFlashAttentionOp
    for dtype in (None, *forward.SUPPORTED_DTYPES):
        x = torch.randn(1, 2, 40, dtype=dtype, device=device)
        assert xformers.ops.memory_efficient_attention(x, x, x, op=pair).isfinite().all()


@pytest.mark.parametrize("size", [40, 80, 160])
def test_loras_trial_of_each_head_size(size, device):
    from xformers.ops import memory_efficient_attention

    query, key, value = torch.randn(3, 1, 4, size, device=device)
    memory_efficient_attention(query, key, value.requires_grad_()).sum().backward()
    shares = (query @ key.mT / size**0.5).softmax(2).sum(1)
    torch.testing.assert_close(value.grad, shares[..., None].expand_as(value))


def test_the_webui(device):
    assert importlib.util.find_spec("xformers") is not None
    assert Version(importlib.metadata.version("xformers")) >= Version("0.0.23.post1")
    import xformers.ops

    assert xformers.__version__ == importlib.metadata.distribution("xformers").version
    query, key, value = torch.randn(3, 1, 30, 512, device=device)  # its VAE, which upcasts all but the value
    forward, _ = pair = xformers.ops.MemoryEfficientAttentionFlashAttentionOp
    assert forward.supports(xformers.ops.fmha.Inputs(query=query, key=key, value=value.half(), attn_bias=None))
    found = xformers.ops.memory_efficient_attention(query, key, value.half(), op=pair)
    torch.testing.assert_close(found, (query @ key.mT / 512**0.5).softmax(2) @ value.half().float())


def test_comfyui(device):
    import xformers
    import xformers.ops

    assert xformers._has_cpp_library
    assert not xformers.version.__version__.startswith(("0.0.18", "0.0.2"))
    with torch.device(device):
        query, key, value = (torch.randn(2, 3, length, 40).half().permute(0, 2, 1, 3) for length in (9, 77, 77))
        wider = torch.full((1, 1, 9, 80), torch.nan).half()
        bias = wider[..., :77].normal_().expand(2, 3, -1, -1)
    check(query, key, value, bias, bias=bias)


def test_kohyas_scripts():
    from xformers.ops.fmha import BlockDiagonalMask

    x, apart = torch.randn(1, 7, 2, 8), torch.block_diag(torch.ones(3, 3), torch.ones(4, 4)).bool()
    check(x, x, x, BlockDiagonalMask.from_seqlens(torch.tensor([3, 4]), device="cpu"), visible=apart, scale=0.2)


def test_generative_models_with_more_batches_than_a_grid_has(device):
    import xformers.ops

    assert Version(xformers.__version__) >= Version("0.0.21")
    check(*torch.randn(66000, 3, 3, 8, device=device).half().unbind(2))


def test_dinov2():
    from xformers.ops import SwiGLU, fmha, index_select_cat, memory_efficient_attention, scaled_index_add, unbind

    with pytest.raises(ImportError):
        from xformers.ops import cross_entropy  # noqa: F401

    def attend(fused, mask=None):
        return memory_efficient_attention(*unbind(fused, 2), attn_bias=mask)

    crops = [torch.randn(2, 5, 3, 2, 8), torch.randn(3, 2, 3, 2, 8)]
    mask, joined = fmha.BlockDiagonalMask.from_tensor_list(crops)
    by_hand = fmha.BlockDiagonalMask.from_seqlens([5, 5, 2, 2, 2])
    by_hand._batch_sizes = [2, 3]
    for one in (mask, by_hand):
        torch.testing.assert_close(one.split(attend(joined, one)), [attend(crop) for crop in crops])

    base, source, gamma = torch.randn(4, 2, 3), torch.randn(2, 2, 3), torch.randn(3, requires_grad=True)
    chosen, expected = torch.tensor([3, 1]), base.clone()
    expected[chosen] += 0.5 * gamma * source
    assert scaled_index_add(base, chosen, source, scaling=gamma, alpha=0.5) is base
    torch.testing.assert_close(base, expected)
    torch.testing.assert_close(torch.autograd.grad(base.sum(), gamma)[0], 0.5 * source.sum((0, 1)))
    rows = torch.arange(8).view(4, 2)
    assert index_select_cat([rows, rows.T], [chosen, chosen[1:]]).tolist() == [6, 7, 2, 3, 1, 3, 5, 7]

    layer = SwiGLU(in_features=3, hidden_features=5, out_features=None, bias=False)
    gate, signal = (source @ weight.T for weight in layer.state_dict()["w12.weight"].split(5))
    torch.testing.assert_close(layer(source), gate * gate.sigmoid() * signal @ layer.w3.weight.T)


def test_mistral_prefills_and_decodes():
    from xformers.ops.fmha import memory_efficient_attention
    from xformers.ops.fmha.attn_bias import (
        AttentionBias,
        BlockDiagonalCausalMask,
        BlockDiagonalCausalWithOffsetPaddedKeysMask,
        BlockDiagonalMask,
    )

    query, key, value = torch.randn(3, 1, 10, 2, 8)
    first = BlockDiagonalCausalMask.from_seqlens([5, 5]).make_local_attention(3)
    assert isinstance(first, AttentionBias)
    expected = memory_efficient_attention(query, key, value, first).view(10, 16)
    chunk = BlockDiagonalMask.from_seqlens(q_seqlen=[2, 2], kv_seqlen=[5, 5]).make_local_attention_from_bottomright(3)
    found = memory_efficient_attention(query[:, [3, 4, 8, 9]], key, value, chunk)
    torch.testing.assert_close(found.view(4, 16), expected[[3, 4, 8, 9]])
    step = BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(q_seqlen=[1, 1], kv_padding=5, kv_seqlen=[3, 2])
    found = memory_efficient_attention(query[:, [2, 6]], key, value, step)
    torch.testing.assert_close(found.view(2, 16), expected[[2, 6]])


def test_audiocraft():
    from xformers import ops

    with pytest.raises(ImportError):
        importlib.import_module("xformers.profiler")
    fused = torch.randn(2, 6, 3, 2, 8)
    parts = ops.unbind(fused, dim=2)
    check(*parts, ops.LowerTriangularMask(), visible=torch.ones(6, 6, dtype=torch.bool).tril())
    assert ops.get_stack_strides(parts, 2) == fused.stride()
    assert ops.stack_or_none(parts, -3).data_ptr() == fused.data_ptr()
    assert torch.equal(ops.stack_or_none(parts, 0), torch.stack(parts))
    assert (
        ops.stack_or_none([parts[0], parts[2], parts[1]], 2) is ops.stack_or_none([parts[0], parts[1] + 0], 2) is None
    )


def test_unsloth():
    from xformers import __version__
    from xformers._cpp_lib import _register_extensions
    from xformers.ops import fmha

    assert _register_extensions() is None
    assert Version(__version__) > Version("0.0.32.post2")
    masks = fmha.attn_bias
    mask = masks.BlockDiagonalCausalMask.from_seqlens([6]).make_local_attention(window_size=9)
    assert isinstance(mask, masks.BlockDiagonalCausalMask)
    query, key = torch.randn(1, 6, 2, 3, 8), torch.randn(1, 6, 2, 1, 8).expand(-1, -1, -1, 3, -1)
    outputs = [fmha.memory_efficient_attention(query, key, key, one) for one in (mask, masks.LowerTriangularMask())]
    torch.testing.assert_close(*[output.view(1, 6, 48) for output in outputs])
    other = copy.copy(mask)
    other.q_seqinfo = other.k_seqinfo = masks.BlockDiagonalMask.from_seqlens([1] * 6).q_seqinfo.to("cpu")
    torch.testing.assert_close(fmha.memory_efficient_attention(query, key, key, other), key)
