"""`attention_with_cache` under `torch.compile` and `torch.export`, and its cost on the host."""

import pytest
import torch

import snugattn
from snugattn import _dispatch, masks

from support.kv_caches import Scene
from support.recording import python_calls, record_launches
from support.versions import HAS_KERNELS

CAUSAL = (None, 0, "bottom_right")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("appends", [False, True])
def test_the_operators_declare_what_they_write(appends):
    scene = Scene([7, 5], [2, 2], dtype=torch.float32, page_size=4, appends=appends)
    given, caches = scene.arguments, [cache.nan_to_num() for cache in scene.caches]
    tensors = scene.query, *caches, given["lengths"], given.get("key"), given.get("value"), given["pages"], *[None] * 3
    operator = torch.ops.snugattn.append_and_attend if appends else torch.ops.snugattn.attend_to_cache
    torch.library.opcheck(operator.default, (*tensors, 0.3, None, True, [2**40, 2**40, 2**40, 0], None))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_one_compiled_graph_serves_new_lengths_and_batch_sizes(compiler):
    compiled = torch.compile(snugattn.attention_with_cache, backend=compiler, fullgraph=True, dynamic=True)
    with torch.device("cuda" if compiler == "inductor" else "cpu"):
        first, second = (
            Scene([held] * count, [1, 3] * (count // 2), page_size=5, packed=True, margin=1)
            for held, count in ((40, 6), (61, 10))
        )
        first.check(None, [CAUSAL], compiled)
        with torch.compiler.set_stance("fail_on_recompile"):
            second.check(None, [CAUSAL], compiled)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2, 2, 1, 8, 16))

    def forward(self, x, lengths):
        new = {"key": x[:, :1], "value": -x[:, 1:], "mask": masks.Causal("bottom_right")}
        return snugattn.attention_with_cache(x, self.cache[0], self.cache[1], lengths, **new)


@pytest.mark.parametrize("how", ["compile", "export", pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_a_traced_layer_writes_its_own_cache(how):
    with torch.device("cuda" if how == "reduce-overhead" else "cpu"):
        eager, layer, tokens = Layer(), Layer(), torch.randn(5, 2, 2, 1, 16)
        lengths = [torch.tensor([step, step + 2]) for step in range(len(tokens))]
    if how == "export":
        layer = torch.export.export(layer, (tokens[0], lengths[0])).run_decompositions().module()
    else:
        layer.compile(fullgraph=True, **{"backend": "aot_eager"} if how == "compile" else {"mode": how})
    for step in zip(tokens, lengths, strict=True):
        torch.testing.assert_close(layer(*step), eager(*step))
    assert eager.cache.any()
    assert torch.equal(layer.cache, eager.cache)


@pytest.mark.gpu
def test_a_compiled_call_does_not_copy_the_cache():
    with torch.device("cuda"):
        scene = Scene([20, 9], [1, 1], page_size=16, spare=100_000)
    compiled = torch.compile(snugattn.attention_with_cache, fullgraph=True)
    scene.call(compiled)
    torch.cuda.reset_peak_memory_stats()
    scene.call(compiled)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < scene.caches[0].nbytes / 4


@pytest.mark.gpu
def test_a_repeated_call_runs_no_more_python_than_one_with_key_lengths(without_native):
    with torch.device("cuda"):
        scene = Scene([2000, 9], [1, 1], appends=False)
    operands, lengths, causal = (scene.query, *scene.caches), scene.arguments["lengths"], masks.Causal("bottom_right")
    padding = causal & masks.KeyLengths(lengths.long())
    calls = (
        lambda: snugattn.attention_with_cache(*operands, lengths, mask=causal),
        lambda: snugattn.attention(*operands, mask=padding),
    )
    assert torch.equal(*(call() for call in calls))
    cached, plain = map(python_calls, calls)
    assert len(cached) <= len(plain), (cached, plain)


@pytest.mark.skipif(not HAS_KERNELS, reason="needs Triton")
def test_a_growing_batch_is_not_planned_anew(monkeypatch):
    launches, planned, plan = record_launches(monkeypatch, "H100"), [], _dispatch.new_route
    monkeypatch.setattr(_dispatch, "new_route", lambda *arguments: planned.append(1) or plan(*arguments))
    for count in range(20, 60):
        Scene([150 + count] * count, [1] * count, page_size=16, packed=True).call()
    assert {build.role.name for build, *_ in launches} <= {"APPEND", "DECODE", "COMBINE"}
    assert 1 <= len(planned) <= 8
