"""Each way of permitting int8 reaches the real kernel."""

import pytest
import torch

import snugattn
from snugattn._hardware import devices

from support.int8 import Attention, Model
from support.sites import ON_TURING, leaves, operands

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(ON_TURING, reason="Turing has no int8 kernel")]


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    """A forced back end takes int8 at any length, and waits for its kernel to compile."""
    if not devices.describe(torch.device("cuda")).is_nvidia:
        pytest.skip("int8 needs an NVIDIA card")
    monkeypatch.setenv("SNUGATTN_BACKEND", "triton")
    with torch.device("cuda"):
        inputs, tokens = operands(1, 2, 512, 512, 64, torch.float16), torch.randn(1, 512, 128).half()
    return inputs, tokens


def assert_quantised(found, exact):
    assert 0 < (found.float() - exact.float()).norm() < 0.05 * exact.float().norm()


def test_repeated_calls_keep_their_own_precisions(forced):
    """By the third round the C++ module serves both."""
    (exact, int8), *later = ([snugattn.attention(*forced[0], precision=p) for p in ("exact", "int8")] for _ in range(4))
    assert_quantised(int8, exact)
    for pair in later:
        torch.testing.assert_close(pair, [exact, int8], rtol=0, atol=0)


def test_a_compiled_call_is_int8_in_inference_and_exact_in_training(forced):
    def attend(*inputs):
        return snugattn.attention(*inputs, precision="int8")

    torch.compiler.reset()
    inputs, compiled = forced[0], torch.compile(attend, fullgraph=True)
    assert_quantised(compiled(*inputs), snugattn.attention(*inputs))
    assert torch.equal(compiled(*inputs), attend(*inputs))
    for function in (attend, compiled):
        assert torch.equal(function(*leaves(*inputs)), snugattn.attention(*leaves(*inputs)))


@pytest.mark.parametrize("compiling", [False, True])
def test_the_patch_and_enable_agree_at_each_precision(forced, compiling):
    torch.compiler.reset()
    model, tokens, found = Model(Attention(2)), forced[1], {}
    run = torch.compile(model, fullgraph=True) if compiling else model
    for precision in ("int8", "exact"):
        with snugattn.patch_torch(precision):
            found[precision] = run(tokens)
    assert_quantised(found["int8"], found["exact"])
    for precision, expected in found.items():
        snugattn.enable(model, precision)
        assert torch.equal(run(tokens), expected)


def test_the_report_measures_the_kernels_error(forced):
    model = Model(Attention(2), Attention(2))
    snugattn.enable(model, "int8")
    snugattn.enable(model.blocks[0])
    report = snugattn.preflight(model, run=lambda: [model(forced[1]) for _ in range(4)])
    *_, calls, mean, worst, name = str(report).splitlines()[2].split()
    assert (report.ok, calls, name) == (True, "4", "blocks.1")
    assert 1e-4 < float(mean) <= float(worst) < 0.05
