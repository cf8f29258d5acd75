"""Determinism, autocast, streams, graphs and threads."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import snugattn

from support.children import run_code
from support.sites import GPU_BACKENDS, Site, leaves, operands, or_half, served
from support.values import assert_values, base_case

HALF, BRAIN = torch.float16, torch.bfloat16


def digest_of_a_step(site, with_bias):
    torch.manual_seed(7)
    length, dtype = (1024, or_half(BRAIN)) if site.device == "cuda" else (40, HALF)
    with torch.device(site.device):
        bias = torch.randn(1, 8, 1, length).to(dtype) if with_bias else None
        results = site.run(*operands(2, 8, length, length, 64, dtype, key_heads=2), bias=bias)
    return hashlib.sha256(b"".join(x.float().cpu().numpy().tobytes() for x in results.values())).hexdigest()


@pytest.mark.parametrize("with_bias", [False, True])
def test_the_bits_repeat(site, with_bias, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    assert len({digest_of_a_step(site, with_bias) for _ in range(2 if site.interpreted else 20)}) == 1


def test_the_bits_repeat_in_a_new_process(device):
    code = f"""
        import torch
        from faults.test_state import Site, digest_of_a_step
        torch.set_num_threads({torch.get_num_threads()})
        print(digest_of_a_step(Site({device!r}, None), True))
    """
    assert run_code(code).strip() == digest_of_a_step(Site(device, None), True)


def test_backward_twice_doubles_the_gradient(site):
    inputs = leaves(*operands(1, 2, 33, 33, 64))
    loss = site.attention(*inputs).square().sum()
    loss.backward(retain_graph=True)
    once = [tensor.grad.clone() for tensor in inputs]
    loss.backward()
    assert all(torch.equal(tensor.grad, 2 * gradient) for tensor, gradient in zip(inputs, once, strict=True))


@pytest.mark.parametrize("dtype", [BRAIN, HALF])
def test_autocast_casts_mixed_inputs(site, dtype):
    query, key, value = operands(1, 2, 33, 33, 64)
    inputs = leaves(query, key, value.to(BRAIN))
    with torch.autocast(site.device, dtype):
        output = site.attention(*inputs)
        output.sum().backward()
    expected = site.run(*(tensor.to(dtype) for tensor in inputs))
    assert torch.equal(output, expected["output"])
    for name, tensor in zip(("query", "key", "value"), inputs, strict=True):
        assert torch.equal(tensor.grad, expected[name].to(tensor.dtype))
    with pytest.raises(TypeError, match=r"value must have the query's dtype, torch.float32, got torch.bfloat16"):
        site.attention(*inputs)


def test_autocast_leaves_float64_alone(site):
    with torch.autocast(site.device, BRAIN):
        output = site.attention(*base_case(torch.float64))
    assert output.dtype == torch.float64
    assert_values(output, 3.4926527346, 1e-9)


def test_autocast_casts_a_float_mask_only_where_pytorch_does(device):
    with torch.device(device), torch.autocast(device, BRAIN):
        padding = torch.full((4,), torch.finfo(torch.float32).min)
        assert_values(snugattn.scaled_dot_product_attention(*base_case(), padding), 0)
        assert_values(snugattn.attention(*base_case(), bias=padding), 2.5)


@pytest.mark.parametrize("backend", [None, "tiled"])
def test_threads_make_the_first_call_together(device, backend):
    with torch.device(device):
        inputs = operands(1, 2, 31, 37, 24, HALF)
    with served() as calls, ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: snugattn.attention(*inputs, backend=backend), range(4)))
    assert calls.total() == 4
    expected = Site(device, backend).check(*inputs, needs=[])["output"]
    assert all(torch.equal(output, expected) for output in outputs)


@pytest.fixture(params=GPU_BACKENDS)
def gpu_site(request):
    with torch.device("cuda"):
        yield Site("cuda", request.param)


def test_a_side_stream(gpu_site):
    inputs = operands(2, 4, 100, 100, 64, HALF)
    expected = gpu_site.check(*inputs, d_output=torch.ones_like(inputs[0]))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = [torch.zeros_like(tensor) for tensor in inputs]
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream would read the zeros
        results = gpu_site.run(*(target.copy_(source) for target, source in zip(late, inputs, strict=True)))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected)


def test_no_call_waits_for_the_gpu(gpu_site):
    inputs, options = operands(2, 2, 70, 72, 16, HALF, key_heads=1), {"bias": torch.randn(70, 72), "dropout": 0.3}
    gpu_site.run(*inputs, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = gpu_site.run(*inputs, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results["output"].isfinite().all()


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_graph_replays_on_new_values(gpu_site, dropout):
    inputs = operands(2, 4, 100, 100, 64, HALF)
    gpu_site.run(*inputs, dropout=dropout)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = gpu_site.run(*inputs, dropout=dropout)
    for tensor in inputs:
        tensor.normal_()
    torch.manual_seed(2)
    expected = [gpu_site.run(*inputs, dropout=dropout) for _ in range(2)]
    assert torch.equal(expected[0]["output"], expected[1]["output"]) == (dropout == 0)
    torch.manual_seed(2)
    for eager in expected:
        graph.replay()
        torch.testing.assert_close(results, eager)


def test_a_graph_replays_tangents_and_second_derivatives(gpu_site):
    inputs = operands(2, 4, 100, 100, 64, HALF)
    tangents = {"query": inputs[1], "key": inputs[2], "value": inputs[0]}
    gpu_site.run(*inputs, tangents=tangents)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = gpu_site.run(*inputs, tangents=tangents)
    for tensor in inputs:
        tensor.normal_()
    graph.replay()
    torch.testing.assert_close(results, gpu_site.run(*inputs, tangents=tangents), atol=0, rtol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_inputs_on_a_gpu_that_is_not_current(gpu_site):
    with torch.device("cuda:1"):
        results = gpu_site.check(*operands(1, 2, 100, 100, 64, HALF))
    assert results["output"].device == torch.device("cuda:1")
    assert torch.cuda.current_device() == 0
