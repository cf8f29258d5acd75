"""`torch.nn.attention.varlen` under the patch."""

import inspect

import pytest
import torch

import snugattn
from snugattn._integrations.torch_varlen import stand_in

from support.children import run_code
from support.flash_calls import Call, int32, running
from support.sites import leaves, served

varlen = pytest.importorskip("torch.nn.attention.varlen", reason="torch has it since 2.10")
NAMES = inspect.signature(varlen.varlen_attn).parameters
CAUSAL = {"window_size": (-1, 0)} if "window_size" in NAMES else {"is_causal": True}
GROUPED = {"enable_gqa": True} if "enable_gqa" in NAMES else {}


def arguments(call):
    return int32(running(call.queries)), int32(running(call.keys)), max(call.queries), max(call.keys)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_call_is_served(device, compiled):
    def attend(*given):
        return varlen.varlen_attn(*given, return_aux=varlen.AuxRequest(lse=True), **CAUSAL, **GROUPED)

    torch.compiler.reset()
    with torch.device(device):
        call = Call([9, 0, 6], [12, 3, 4], 4, 2, 32, torch.float16, {"causal": True})
        operands, sequences = call.packed_operands(), arguments(call)
    inputs, stock = leaves(*operands[:3]), varlen.varlen_attn
    with snugattn.patch_torch(), served() as calls:
        assert inspect.signature(varlen.varlen_attn) == inspect.signature(stock)
        run = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
        out, lse = run(*inputs, *sequences)
    assert calls.total() == 1
    assert varlen.varlen_attn is stock
    with torch.device(device):
        call.check(operands, out, lse, torch.autograd.grad(out, inputs, operands[3]))
    if device == "cuda":
        torch.testing.assert_close((out, lse), attend(*inputs, *sequences), atol=4e-3, rtol=2e-3)


def test_a_program_that_imports_it_after_the_patch():
    code = """
    import sys, torch, snugattn
    snugattn.patch_torch()
    assert "torch.nn.attention.varlen" not in sys.modules
    from torch.nn.attention.varlen import varlen_attn
    x, offsets = torch.ones(5, 2, 8), torch.tensor([0, 2, 5], dtype=torch.int32)
    print(varlen_attn(x, x, x, offsets, offsets, 3, 3).allclose(x), sum(snugattn.stats().values()))
    """
    assert run_code(code) == "True 1\n"


def first_release(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, is_causal=False, return_aux=None):
    return "torch's own"


def later_release(
    out, query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, return_aux=None, scale=None, window_size=(-1, -1),
    enable_gqa=False, seqused_k=None, block_table=None, num_splits=None, unheard_of=None,
):  # fmt: skip
    return "torch's own"


def test_each_releases_parameters_are_read_by_name():
    first, later = (stand_in(stock, lambda: True, RuntimeError) for stock in (first_release, later_release))
    call = Call([5, 3], [6, 4], options={"causal": True})
    operands = call.packed_operands()
    call.check(operands, first(*operands[:3], *arguments(call), True))
    call.options, out = {"window_size": (2, 1), "softmax_scale": 0.5}, torch.empty_like(operands[0])
    k, v = (torch.cat([x, torch.full_like(x, torch.nan)]) for x in operands[1:3])
    given = out, operands[0], k, v, int32([0, 5, 8]), int32([0, 6, 20]), 5, 14
    assert later(*given, window_size=[2, 1], scale=0.5, seqused_k=int32([6, 4]), num_splits=4) is out
    call.check(operands, out)
    with pytest.raises(RuntimeError, match="k and v must agree"):
        first(operands[0], k, v[1:], *given[4:])


def test_what_is_not_ours_is_left_to_torch():
    x, offsets = torch.ones(5, 2, 8), int32([0, 5])
    serve, given = stand_in(later_release, lambda: True, RuntimeError), (x.clone(), x, x, x, offsets, offsets, 5, 5)
    found = [
        serve(*given, unheard_of=1),
        serve(*given, num_splits=1),
        serve(*given[:2], x[:, :1], x[:, :1], *given[4:]),
        stand_in(later_release, lambda: False, RuntimeError)(*given),
    ]
    assert found == ["torch's own"] * 4
    for args, kwargs in ((given[:-1], {}), ((*given, None), {}), (given, {"out": x}), (given, {"is_causal": True})):
        with pytest.raises(TypeError, match="later_release"):
            serve(*args, **kwargs)
