"""Settings of the whole process, and contexts other than the one that PyTorch starts in."""

import ctypes
import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import snugattn
from snugattn._backends.tiled import products
from snugattn._hardware import devices

from support.children import run_code
from support.sites import GPU_BACKENDS, Site, operands

HALF = torch.float16
MATMUL = torch.backends.cuda.matmul
needs_float16_sums = pytest.mark.skipif(not hasattr(MATMUL, "allow_fp16_accumulation"), reason="new in torch 2.7")
SETTINGS = [
    "allow_fp16_accumulation",
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_tf32",
]


@pytest.fixture
def restored_settings():
    values, library = [getattr(MATMUL, name) for name in SETTINGS], torch.backends.cuda.preferred_blas_library()
    yield
    for name, value in zip(SETTINGS, values, strict=True):
        setattr(MATMUL, name, value)
    if torch.cuda.is_available():
        torch.backends.cuda.preferred_blas_library(library)


@pytest.mark.gpu
@needs_float16_sums
@pytest.mark.parametrize("backend", ["triton", "tiled"])
@pytest.mark.parametrize("library", ["cublas", "cublaslt"])
@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16])
def test_no_matmul_setting_breaks_a_large_head(restored_settings, backend, library, dtype):
    """They change between calls, as under ComfyUI's nodes."""
    torch.backends.cuda.preferred_blas_library(library)
    for values in itertools.product([True, False], repeat=len(SETTINGS)):
        for name, value in zip(SETTINGS, values, strict=True):
            setattr(MATMUL, name, value)
        with torch.device("cuda"):
            Site("cuda", backend).check(*operands(1, 1, 300, 1027, 512, dtype))
        assert tuple(getattr(MATMUL, name) for name in SETTINGS) == values


@needs_float16_sums
def test_float16_accumulation_is_back_once_the_last_pass_has_ended(restored_settings):
    MATMUL.allow_fp16_accumulation = True
    first, second = (products.in_own_precision(torch.device("cpu"), HALF) for _ in range(2))
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not MATMUL.allow_fp16_accumulation
    second.__exit__(KeyboardInterrupt, None, None)
    assert MATMUL.allow_fp16_accumulation


class ReadsItsAddend(TorchDispatchMode):
    """Multiplies the addend by a beta of 0, as Apple's back end does up to torch 2.13."""

    products = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket not in (torch.ops.aten.baddbmm, torch.ops.aten.baddbmm_):
            return function(*args, **kwargs or {})
        self.products += 1
        zeros = 0 * args[0]
        return function(*args, **kwargs or {}).add_(zeros)


@pytest.mark.parametrize("moving", [(), ("query", "key")], ids=["gradients", "second derivatives"])
def test_no_product_is_given_unwritten_memory(monkeypatch, moving):
    """Every fresh buffer holds NaN here. The mode is entered inside the operators, which it could not see into."""
    multiply, mode = products.multiply, ReadsItsAddend()

    def watched(*arguments):
        with mode:
            return multiply(*arguments)

    for module in ("passes", "products"):
        monkeypatch.setattr(f"snugattn._backends.tiled.{module}.multiply", watched)
    Site("cpu", "tiled").check(*operands(1, 2, 9, 11, 8), moving=moving)
    assert mode.products >= 7


def test_a_gpus_block_of_scores_is_not_filled_before_its_matmul(monkeypatch):
    """PyTorch would copy any addend but the result itself into the result, which writes every block twice."""
    addends = []
    monkeypatch.setattr(torch, "baddbmm", lambda addend, *_, **__: addends.append(addend))
    with FakeTensorMode():
        total, operand = (torch.empty(1, 8, 8, dtype=dtype, device="cuda") for dtype in (torch.float32, HALF))
        products.multiply(total, operand, operand)
    assert [addend is total for addend in addends] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_green_context_waits_for_its_inputs(backend):
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    site = Site("cuda", backend)
    with torch.device("cuda"):
        inputs = operands(1, 2, 512, 512, 64, HALF)
    expected = site.run(*inputs, needs=[])
    for _ in range(2):
        late, context = (
            [torch.zeros_like(x) for x in inputs],
            green_contexts.GreenContext.create(num_sms=32, device_id=0),
        )
        torch.cuda.synchronize()
        context.set_context()
        try:
            torch.cuda._sleep(200_000_000)
            found = site.run(*(x.copy_(y) for x, y in zip(late, inputs, strict=True)), needs=[])["output"].clone()
            torch.cuda.synchronize()
        finally:
            context.pop_context()
        torch.testing.assert_close(found, expected["output"])


def in_a_context_of_the_programs():
    driver, context = devices.cuda_driver(), ctypes.c_void_p()
    assert driver.cuInit(0) == 0
    assert driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
    with torch.device("cuda"):
        for _ in range(2):
            Site("cuda", "triton").check(*operands(1, 2, 70, 70, 64, HALF), needs=[])
    assert snugattn.stats() == {"triton": 2}


@pytest.mark.gpu
def test_a_context_that_the_program_made_as_pycuda_does():
    run_code("from faults.test_process_settings import in_a_context_of_the_programs as test; test()")
