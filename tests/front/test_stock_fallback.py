"""Where only `tiled` could serve, whatever stands in for another attention leaves calls to PyTorch."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import snugattn
from snugattn import flash_attn, masks
from snugattn._backends import tiled
from snugattn._backends.base import Saved
from snugattn._backends.compiler import toolchain
from snugattn._compat import torch_internals
from snugattn._core.problem import Needs, Problem
from snugattn._front import stock_fallback
from snugattn._front.arguments import normalise
from snugattn._hardware import devices
from snugattn._integrations.torch_varlen import stand_in
from snugattn.xformers import ops

from support.caches import forget_plans
from support.memory import peak_bytes
from support.other_devices import APPLE, RADEON, compiled, play, servers
from support.recording import python_calls
from support.sites import leaves, operands, served
from support.versions import after_torch_2_6, needs_triton

STOCK = functional.scaled_dot_product_attention
drop_in = snugattn.scaled_dot_product_attention
FITS, TOO_LONG = 64, 65  # lengths, for two batches of two heads


def inputs(length=8, dtype=torch.float32):
    return operands(2, 2, length, length, 8, dtype)


@pytest.mark.parametrize(
    ("target", "is_covered"),
    [
        *((target, True) for target in ("mps", "xpu", "privateuseone", "gfx1030", "gfx1399", "sm_130")),
        *((target, False) for target in ("cpu", "sm_61", "sm_75", "sm_86", "sm_110")),
        pytest.param("gfx1100", False, marks=needs_triton),
    ],
)
def test_the_devices(monkeypatch, target, is_covered):
    monkeypatch.setattr(toolchain, "interpreting", lambda: False)
    monkeypatch.setattr(toolchain.cache_folder, "leave_if_unwritable", lambda: None)
    assert stock_fallback.covers(devices.Device(target, target)) == is_covered


@pytest.mark.parametrize("version", [None, "3.2.0"])
def test_a_radeon_whose_triton_is_missing_or_old_is_told_the_remedy_once(monkeypatch, version):
    play(monkeypatch, devices.named("RX 7900"))
    monkeypatch.setattr(toolchain, "interpreting", lambda: False)
    monkeypatch.setattr(toolchain, "_import_reason", toolchain._import_reason.__wrapped__)
    monkeypatch.setattr(snugattn._dispatch, "_warned", set())
    monkeypatch.setitem(toolchain.sys.modules, "triton", version and type("triton", (), {"__version__": version}))
    with pytest.warns(RuntimeWarning, match="leaving attention to PyTorch.*Triton.*(?i:install)") as caught:
        assert [servers(drop_in, *inputs(length)) for length in (3, 4)] == [{"stock": 1}] * 2
    assert len(caught) == 1


def results(function, given, options):
    torch.manual_seed(1)
    given = leaves(*given)
    output = function(*given, **options)
    return output, *torch.autograd.grad(output.float().square().sum(), given)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.2},
        {"dropout_p": 0.3},
        {"attn_mask": torch.arange(8).expand(8, 8) != 2},
        {"attn_mask": torch.linspace(-2, 2, 8)[None]},
    ],
)
@pytest.mark.parametrize("axes", [3, 4, 5])
def test_a_call_that_fits_has_pytorchs_very_bits_from_the_first_on(apple, options, axes):
    given = [x[0] if axes == 3 else x[(None,) * (axes - 4)] for x in inputs(dtype=torch.float16)]
    expected = results(STOCK, given, options)
    with served() as calls, snugattn.patch_torch():
        for function in (drop_in, drop_in, functional.scaled_dot_product_attention):
            torch.testing.assert_close(results(function, given, options), expected, rtol=0, atol=0, check_stride=True)
    assert calls == {"stock": 3}


@pytest.mark.parametrize("lengths", [(FITS, TOO_LONG), (TOO_LONG, FITS)])
def test_the_limit(apple, lengths):
    for length in lengths * 2:
        assert servers(drop_in, *inputs(length)) == {"stock" if length == FITS else "tiled": 1}
    assert servers(drop_in, *inputs(FITS, torch.float64)) == {"tiled": 1}
    query, key, value = inputs(TOO_LONG)
    assert servers(drop_in, query[:1], key[:, :1], value[:, :1]) == {"tiled": 1}  # both axes broadcast


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_the_math_back_end_holds_what_is_counted(dtype):
    query, visible = torch.randn(1, 2, 512, 1, dtype=dtype, requires_grad=True), torch.ones(2, 512, 512).bool()
    with sdpa_kernel(SDPBackend.MATH):
        peak = peak_bytes(lambda: STOCK(query, query, query, visible, 0.1).sum().backward(), "cpu")
    counted = stock_fallback._BYTES_PER_SCORE * (2 if dtype == torch.float64 else 1)
    assert peak / visible.numel() == pytest.approx(counted, rel=0.01)


def test_a_fused_kernel_keeps_a_call_of_any_size(monkeypatch):
    play(monkeypatch)
    query, key, value = inputs(TOO_LONG)
    assert servers(drop_in, query, key, value) == {"stock": 1}
    with torch.autocast("cpu"):
        assert servers(drop_in, query, key, value.bfloat16()) == {"stock": 1}
    assert servers(drop_in, query, key, value, dropout_p=0.1) == {"tiled": 1}  # the CPU's kernel has none


def test_a_forced_back_end_and_our_own_function_are_never_left(apple, monkeypatch):
    assert servers(drop_in, *inputs()) == {"stock": 1}
    assert servers(snugattn.attention, *inputs()) == {"tiled": 1}
    monkeypatch.setenv("SNUGATTN_BACKEND", "tiled")
    assert servers(drop_in, *inputs()) == {"tiled": 1}
    assert not snugattn.explain(*inputs()).left_to_pytorch


def test_what_pytorch_refuses_works_or_fails_as_on_other_devices(apple):
    query, key, value = operands(1, 2, 3, 5, 8)
    visible, below = torch.arange(5)[None] != 1, torch.ones(3, 5, dtype=torch.bool)
    for arguments, dense in (
        ((visible, 0.0, True), visible & below.tril()),
        ((visible.float().log(), 0.0, True), visible & below.tril()),
        ((causal_lower_right(3, 5),), below.tril(2)),
        ((visible.half().log(),), visible),
        ((visible[0],), visible),
    ):
        torch.testing.assert_close(drop_in(query, key, value, *arguments), STOCK(query, key, value, dense))
    for change, error, message in (
        ({"attn_mask": visible[:, :4]}, ValueError, "attn_mask must broadcast"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p must be between"),
        ({"query": None}, TypeError, "query must be"),
    ):
        with pytest.raises(error, match=message):
            drop_in(**{"query": query, "key": key, "value": value} | change)


def test_inference_that_runs_out_of_memory_goes_to_tiled(apple, monkeypatch):
    def exhausted(*_):
        raise RuntimeError("MPS backend out of memory")

    monkeypatch.setattr(torch_internals, "unseen_stock_attention", exhausted)
    with torch.no_grad():
        assert servers(drop_in, *inputs()) == {"tiled": 1}
    with pytest.raises(RuntimeError, match="out of memory"):
        drop_in(*leaves(*inputs()))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("length", [FITS, TOO_LONG])
def test_checkpointing_repeats_the_same_dropout(apple, reentrant, length):
    given, found = inputs(length), []
    for run in (
        lambda *x: checkpoint(drop_in, *x, None, 0.5, use_reentrant=reentrant),
        lambda *x: drop_in(*x, None, 0.5),
    ):
        torch.manual_seed(1)
        run(*(fresh := leaves(*given))).square().sum().backward()
        found.append([x.grad for x in fresh])
    torch.testing.assert_close(*found)


def test_other_devices_repeated_calls_run_none_of_this(monkeypatch):
    forget_plans(monkeypatch)
    given = inputs()
    drop_in(*given)
    assert not {"applies", "leaves", "_may_fall_back_at_once"} & set(python_calls(lambda: drop_in(*given)))


@after_torch_2_6("cannot compile a question about a size without a guard")
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_compiler_follows_the_limit(apple, dynamic):
    graphs = []
    with snugattn.patch_torch(), served() as calls:
        run = compiled(lambda *x: functional.scaled_dot_product_attention(*x, is_causal=True), graphs, dynamic=dynamic)
        for length in (FITS, TOO_LONG, FITS):
            given = inputs(length)
            torch.testing.assert_close(run(*given), STOCK(*given, is_causal=True))
    assert ["ops.snugattn" in code for code in graphs] == [False, True]
    assert calls == {"stock": 1, "tiled": 1}


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_keeps_its_range_of_lengths(apple, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return drop_in(x, x, x)

    shapes = ({2: torch.export.Dim("length", max=4096)},)
    program = torch.export.export(Model(), (torch.randn(2, 2, 9, 8),), dynamic_shapes=shapes, strict=strict)
    x = torch.randn(2, 2, TOO_LONG, 8)
    torch.testing.assert_close(program.module()(x), STOCK(x, x, x))


def test_a_range_that_was_declared_to_the_compiler_is_kept(apple):
    x = torch.randn(2, 2, 9, 8)
    torch._dynamo.mark_dynamic(x, 2, min=2, max=4096)
    torch.testing.assert_close(compiled(lambda x: drop_in(x, x, x), [])(x), STOCK(x, x, x))


@pytest.mark.parametrize(
    ("queries", "keys", "server"), [(6, 6, "stock"), (1, 6, "stock"), (3, 6, "stock"), (6, 3, "tiled")]
)
def test_the_drop_ins_for_other_libraries(apple, queries, keys, server):
    given = operands(2, 4, queries, keys, 8, key_heads=2)
    q, k, v = (x.transpose(1, 2) for x in given)
    expected = snugattn.attention(*given, mask=masks.Causal("bottom_right")).transpose(1, 2)
    from_the_end = ops.fmha.attn_bias.LowerTriangularFromBottomRightMask()
    with served() as calls:
        torch.testing.assert_close(flash_attn.flash_attn_func(q, k, v, causal=True), expected)
        torch.testing.assert_close(ops.memory_efficient_attention(q, k, v, from_the_end), expected)
    assert calls == {server: 2}
    for options in ({"softcap": 2.0}, {"window_size": (1, 1)}, {"alibi_slopes": torch.ones(4)}):
        assert servers(flash_attn.flash_attn_func, q, k, v, **options) == {"tiled": 1}
    assert servers(ops.memory_efficient_attention_forward_requires_grad, q, k, v) == {"tiled": 1}
    with pytest.raises(ValueError, match="one batch size"):
        flash_attn.flash_attn_func(q[:1], k, v)


def test_they_compile_with_a_dynamic_number_of_heads(apple):
    graphs, (q, k, v) = [], (x.transpose(1, 2) for x in operands(3, 4, 5, 5, 8, key_heads=2))
    run = compiled(lambda *x: flash_attn.flash_attn_func(*x, causal=True), graphs, dynamic=True)
    torch.testing.assert_close(run(q, k, v), flash_attn.flash_attn_func(q, k, v, causal=True))
    assert "ops.snugattn" not in graphs[0]


@pytest.mark.parametrize(("card", "server"), [(RADEON, "stock"), (APPLE, "tiled")])
def test_packed_sequences_are_left_only_to_a_gpus_fused_kernel(monkeypatch, card, server):
    def varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, return_aux=None):
        return "stock"

    play(monkeypatch, card)
    x, offsets = torch.randn(7, 2, 8).half(), torch.tensor([0, 3, 7], dtype=torch.int32)
    nested = torch.nested.nested_tensor_from_jagged(x.float(), offsets.long()).transpose(1, 2)
    with served() as calls:
        found = stand_in(varlen_attn, lambda: True, ValueError)(x, x, x, offsets, offsets, 4, 4)
        assert drop_in(nested, nested, nested).is_nested
    assert isinstance(found, str) == (server == "stock")
    assert calls == {server: 2}


def test_explain_says_so(apple):
    for length, options, is_left in ((FITS, {}, True), (TOO_LONG, {}, False), (FITS, {"softcap": 3.0}, False)):
        decision = snugattn.explain(*inputs(length), **options)
        assert (decision.backend, decision.left_to_pytorch) == ("tiled", is_left)
        assert ("leaves this call to PyTorch" in str(decision)) == is_left


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_tiled_makes_no_tensor_of_a_dtype_that_apples_gpus_lack(monkeypatch, dtype):
    """Meta tensors take every branch that is not for a CPU or for CUDA."""

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            dtypes.add(getattr(result, "dtype", torch.bool))
            return result

    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    with torch.device("meta"):
        dtypes, given, each = set(), operands(1, 2, 9, 9, 64, dtype, key_heads=1), torch.ones(2)
        options = {"bias": torch.ones(9), "sinks": each, "alibi": each, "softcap": 3.0, "dropout": 0.1}
        mask = masks.Packed(torch.ones(3).int()) & masks.Causal() & torch.ones(9, 9).bool()
        call, options = normalise(*given, mask=mask, **options)
        call = call._replace(seed=each.int())
    plan = tiled.plan(Problem.of(call, options, Needs(*[True] * 5)), APPLE, False, True)
    with Recorder():
        output, statistics = plan.forward(call, True)
        plan.backward(Saved(call, output, statistics, output, statistics[0]))
    assert torch.float32 in dtypes
    assert dtypes <= {dtype, torch.float32, torch.bool, torch.uint8, torch.int32, torch.int64}


def test_autocast_on_apples_gpus_is_noticed():
    assert not torch_internals._may_autocast_on_a_mac()
    torch.set_autocast_enabled("mps", True)
    try:
        assert torch_internals._may_autocast_on_a_mac()
    finally:
        torch.set_autocast_enabled("mps", False)
