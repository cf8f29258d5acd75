"""`attention_with_cache` under `torch.compile` and `torch.export`, and its cost on the host."""

import gc
import traceback

import pytest
import torch
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func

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


def append(key_cache, value_cache, x, lengths):
    return snugattn.attention_with_cache(x, key_cache, value_cache, lengths, key=x, value=-x)


def without_offsets(graph, _):
    """Stands in for Inductor, which is slow on a CPU, and refuses what that would compile wrongly."""
    assert "storage_offset" not in graph.code
    assert "auto_functionalized" not in graph.code
    return make_boxed_func(graph)


def watchful(graph, inputs):
    return aot_module_simplified(graph, inputs, without_offsets)


# Ways to find one layer's caches in a pool: what is done before the compiled code, and the code.
VIEWS = {
    "before": (lambda pool, layer: pool[layer].unbind(), append),
    "transposed inside": (
        lambda pool, layer: pool[layer].transpose(2, 3).unbind(),
        lambda keys, values, *rest: append(keys.transpose(1, 2), values.transpose(1, 2), *rest),
    ),
    "split inside": (lambda pool, layer: [pool[layer]], lambda both, *rest: append(both[0], both[1], *rest)),
    "all inside": (lambda pool, layer: [pool], lambda pool, *rest: append(pool[1, 0], pool[1, 1], *rest)),
}


@pytest.mark.parametrize(
    ("views", "dynamic", "compiler", "place"),
    [
        *(pytest.param(x, x == "all inside", watchful, "cpu", id=x) for x in VIEWS),
        *(pytest.param(x, y, "inductor", "cuda", marks=pytest.mark.gpu) for x in VIEWS for y in (False, True)),
    ],
)
def test_compiled_caches_may_be_views_of_one_tensor(views, dynamic, compiler, place):
    before, inside = VIEWS[views]
    compiled = torch.compile(inside, backend=compiler, dynamic=dynamic, fullgraph=True)
    with torch.device(place):
        pool, x, lengths = torch.randn(3, 2, 4, 5, 9, 16), torch.randn(4, 5, 1, 16), torch.tensor([8, 0, 3, 5])
    twin = pool.clone()
    for layer in (1, 2):
        found, expected = compiled(*before(pool, layer), x, lengths), inside(*before(twin, layer), x, lengths)
        torch.testing.assert_close(found, expected)
        assert torch.equal(pool, twin)
    if place == "cpu":
        with pytest.raises(ValueError, match="must fit in the cache"):
            compiled(*before(pool, 1), x + 1, lengths + 1)
        assert torch.equal(pool, twin)


def test_a_graph_that_was_compiled_for_the_first_layer_writes_the_next_layers_cache():
    before, inside = VIEWS["split inside"]
    compiled = torch.compile(inside, backend="aot_eager", fullgraph=True)
    pool, x, lengths = torch.randn(2, 2, 4, 5, 9, 16), torch.randn(4, 5, 1, 16), torch.tensor([8, 0, 3, 5])
    twin = pool.clone()
    for layer in (0, 1):
        assert torch.equal(compiled(*before(pool, layer), x, lengths), inside(*before(twin, layer), x, lengths))
        assert torch.equal(pool, twin)


# Arguments that interleave, from a pool of (sequences, 2 * layers, heads, slots, size), and the code that takes them.
INTERLEAVED = {
    "with each other": (lambda pool, layer: (pool[:, 2 * layer], pool[:, 2 * layer + 1]), append),
    "with a tensor that is read later": (
        lambda pool, layer: (pool[:, layer], torch.ones_like(pool[:, 0]), pool[:, 5]),
        lambda keys, values, other, *rest: append(keys, values, *rest) + other[:, :, :1],
    ),
}


@pytest.mark.parametrize("views", INTERLEAVED)
@pytest.mark.parametrize(
    ("compiler", "place"),
    [("aot_eager", "cpu"), ("inductor", "cpu"), pytest.param("inductor", "cuda", marks=pytest.mark.gpu)],
)
def test_interleaved_arguments_are_written_in_their_own_places(views, compiler, place):
    before, inside = INTERLEAVED[views]
    with torch.device(place):
        pool, x, lengths = torch.randn(4, 6, 5, 9, 16), torch.randn(4, 5, 1, 16), torch.tensor([8, 0, 3, 5])
    compiled, twin = torch.compile(inside, backend=compiler), pool.clone()
    for layer in range(3):
        if layer == 2:
            torch.compiler.reset()  # which leaves the disk cache
        found, expected = compiled(*before(pool, layer), x, lengths), inside(*before(twin, layer), x, lengths)
        torch.testing.assert_close(found, expected)
        assert torch.equal(pool, twin)


def test_interleaved_arguments_cannot_be_one_graph():
    pool, x = torch.zeros(4, 2, 5, 9, 16), torch.randn(4, 5, 1, 16)
    with pytest.raises(torch._dynamo.exc.Unsupported) as raised:
        torch.compile(append, backend="aot_eager", fullgraph=True)(*pool.unbind(1), x, torch.tensor([8, 0, 3, 5]))
    assert "take the views inside" in "".join(traceback.format_exception(raised.value))
    assert not pool.any()


@pytest.mark.parametrize("layer", [0, 1], ids=["through the base", "by indexing"])
@pytest.mark.parametrize(
    ("compiler", "place"), [("aot_eager", "cpu"), pytest.param("inductor", "cuda", marks=pytest.mark.gpu)]
)
def test_compiled_operands_may_be_views_of_slots_that_the_call_writes(layer, compiler, place):
    def shift(both, lengths, take=lambda x: x):
        query, key, value = (take(x[:, :, 1:5]) for x in (both[0], both[1], both[0]))
        return snugattn.attention_with_cache(query, both[0], both[1], lengths, key=key, value=value)

    with torch.device(place):
        pool, lengths = torch.randn(2, 2, 3, 2, 9, 16), torch.tensor([2, 0, 3])
    twin = pool.clone()
    found = torch.compile(shift, backend=compiler, fullgraph=True)(pool[layer], lengths)
    torch.testing.assert_close(found, shift(twin[layer], lengths, torch.clone))
    assert torch.equal(pool, twin)


def test_an_export_leaves_the_batch_size_open_beside_slopes_for_each_sequence():
    class Sloped(torch.nn.Module):
        def forward(self, x, lengths, slopes):
            return snugattn.attention_with_cache(x, x, x, lengths, alibi=slopes)

    def inputs(count):
        return torch.randn(count, 4, 5, 16), torch.arange(count), torch.rand(count, 4)

    program = torch.export.export(Sloped(), inputs(3), dynamic_shapes=[{0: torch.export.Dim("batch", max=99)}] * 3)
    given = inputs(4)
    assert torch.equal(program.module()(*given), Sloped()(*given))


def test_an_exported_call_refuses_a_gradient_before_it_writes():
    x, lengths = torch.randn(2, 2, 1, 16), torch.tensor([0, 3])
    layer = torch.export.export(Layer(), (x, lengths)).module()
    with pytest.raises(RuntimeError, match="has no gradient"):
        layer(x.requires_grad_(), lengths)
    assert not layer.cache.any()


@pytest.mark.gpu
@pytest.mark.parametrize("together", [False, True], ids=["two tensors", "halves of one"])
def test_a_compiled_call_does_not_copy_the_cache(together):
    with torch.device("cuda"):
        scene = Scene([20, 9], [1, 1], page_size=16, spare=100_000)
    if together:
        scene.caches = torch.stack(scene.caches).unbind()
    compiled = torch.compile(snugattn.attention_with_cache, fullgraph=True)
    scene.call(compiled)
    gc.collect()  # or what earlier tests left may be freed during the call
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
