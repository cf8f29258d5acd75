"""transformers' patterns as functions. A CPU has those only for huge masks, so most tests count any mask as huge."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import snugattn
from snugattn._backends import triton
from snugattn._core.functions import recorder
from snugattn._hardware import devices
from snugattn._integrations import transformers_rule_choice as choice
from snugattn._integrations import transformers_rules
from snugattn._integrations.transformers_described import for_attention
from snugattn._integrations.transformers_masks import make_mask
from snugattn._masks.base import Recorded

from support.language import tiny, transformers
from support.memory import peak_bytes
from support.sites import served
from support.versions import HAS_KERNELS, after_torch_2_6

utils = transformers.masking_utils
attend = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["snugattn"]
LAYER = torch.nn.Module()


@pytest.fixture
def huge(monkeypatch):
    monkeypatch.setattr(choice, "_MOST_DENSE_BYTES", 0)
    monkeypatch.setattr(choice, "_compiled_numbers", {})


@pytest.fixture
def never_dense(huge, monkeypatch):
    monkeypatch.setattr(transformers_rules, "spelt_out", lambda *_: pytest.fail("the function was spelt out"))


@pytest.fixture
def card(monkeypatch):
    """Has the choice made for a card of the given name, whose Triton works. The calls are still the CPU's."""

    def play(name):
        monkeypatch.setattr(choice, "devices", SimpleNamespace(describe=lambda _: devices.named(name)))

    monkeypatch.setattr(triton, "toolchain", SimpleNamespace(interpreting=lambda: False, reasons=lambda *_: []))
    choice._fuses.cache_clear()
    yield play
    choice._fuses.cache_clear()


def blocks(batches, length):
    """Each row has one picture, at a place of its own. The other tokens are text."""
    places = torch.arange(length) - torch.arange(batches)[:, None]
    return torch.where((places >= 2) & (places < 8), 0, -1)


def arguments(function, queries=9, keys=9, **more):
    sizes = {"batch_size": 2, "q_length": queries, "kv_length": keys}
    return sizes | {"mask_function": function, "allow_is_causal_skip": False} | more


def prefix(length):
    return lambda batch, head, query, key: (key <= query) | (key < length)


def of_model(name, maker, *settings):
    module = pytest.importorskip(f"transformers.models.{name}.modeling_{name}")
    return getattr(module, maker)(*settings)


def operands(length=9, size=8, batches=2, dtype=torch.float32):
    return torch.randn(3, batches, 2, length, size, dtype=dtype).unbind()


def assert_attends_as(mask, dense, layer=None):
    layer = layer or operands()
    expected = torch.nn.functional.scaled_dot_product_attention(*layer, dense)
    torch.testing.assert_close(attend(LAYER, *layer, mask)[0].transpose(1, 2), expected)


PATTERNS = {
    "pictures": lambda: utils.or_masks(utils.causal_mask_function, utils.blockwise_overlay(blocks(2, 12))),
    "chunks": lambda: utils.chunked_causal_mask_function(4, torch.tensor([0, 3])),
    "by head": lambda: lambda batch, head, query, key: (key + head) % 2 == query % 2,
    "t5gemma2": lambda: of_model("t5gemma2", "sliding_window_mask_function", 4, False),
    "nemotron": lambda: of_model("nemotron_asr_streaming", "chunked_limited_mask_function", 3, 2),
}


@pytest.mark.parametrize("offsets", [(9, 9, 0, 0), (3, 6, 6, 3), (5, 12, torch.tensor(4), 0)], ids=str)
@pytest.mark.parametrize("name", PATTERNS)
def test_a_function_has_the_dense_masks_values(name, offsets, huge):
    queries, keys, first_query, first_key = offsets
    given = arguments(PATTERNS[name](), queries, keys, q_offset=first_query, kv_offset=first_key)
    for padding in (None, torch.rand(2, 9) > 0.3):
        given["attention_mask"] = padding
        mask, dense = make_mask(**given), utils.sdpa_mask(**given)
        layer = operands(queries)[0], *operands(keys)[1:]
        assert isinstance(for_attention(mask, queries, keys, layer=(*layer, "exact")), Recorded)
        assert_attends_as(mask, dense, layer)
        assert torch.equal(mask, dense)


def test_a_model_that_takes_floats_reads_those_of_eager_attention(huge):
    given = arguments(prefix(4), config=SimpleNamespace(), dtype=torch.float16)
    mask = make_mask(**given)
    assert mask.steps is not None
    torch.testing.assert_close(mask.clone(), utils.eager_mask(**given), atol=0, rtol=0)


def test_a_mask_that_transformers_would_skip_is_skipped(huge):
    given = arguments(utils.chunked_causal_mask_function(10, torch.zeros(2, dtype=torch.long)), local_size=10)
    assert make_mask(**given | {"allow_is_causal_skip": True}) is None
    assert make_mask(**given).steps is not None


def test_the_mask_is_a_snapshot_that_is_recorded_once(never_dense, monkeypatch):
    groups, padding, first, width = blocks(2, 12), torch.rand(2, 12) > 0.2, torch.tensor(3), [2]
    function = utils.or_masks(utils.blockwise_overlay(groups), lambda b, h, query, key: abs(query - key) < width[0])
    given = arguments(function, 9, 12, attention_mask=padding, q_offset=first)
    dense = utils.sdpa_mask(**given)
    with torch.inference_mode():
        mask = make_mask(**given)
    groups.zero_(), padding.fill_(True), first.zero_(), width.clear()
    monkeypatch.setattr(recorder, "_record", lambda *_: pytest.fail("a layer recorded the function again"))
    layer = operands()[0].clone().requires_grad_(), *operands(12)[1:]
    for twin in (mask, mask.detach(), copy.copy(mask), pickle.loads(pickle.dumps(mask))):
        assert_attends_as(twin, dense, layer)


def test_a_layer_may_join_its_choice_of_keys_to_the_function(huge):
    given, layer, chosen = arguments(prefix(4)), operands(), torch.rand(9, 9) > 0.3
    mask = for_attention(make_mask(**given), 9, 9, layer=(*layer, "exact")) & chosen
    expected = snugattn.attention(*layer, mask=utils.sdpa_mask(**given) & chosen)
    torch.testing.assert_close(snugattn.attention(*layer, mask=mask), expected)


TIMES, TABLE = torch.arange(9, dtype=torch.bfloat16) * 100, torch.arange(81).view(9, 9) % 4 == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda batch, head, query, key: key <= query.flip(2),
        lambda batch, head, query, key: key < query.shape[2] - 2,
        lambda batch, head, query, key: TIMES[query] + 1 > TIMES[key],
        lambda batch, head, query, key: TABLE[query, key],
    ],
    ids=["not elementwise", "reads a shape", "rounds in half precision", "holds a dense mask"],
)
def test_some_functions_stay_dense(function, huge):
    mask = make_mask(**arguments(function))
    assert mask.steps is None
    assert torch.equal(mask, utils.sdpa_mask(**arguments(function)))


def test_a_step_and_a_traced_call_stay_dense(huge):
    assert type(make_mask(**arguments(prefix(4), 1, 9, q_offset=8))) is torch.Tensor
    with FlopCounterMode(display=False):
        assert type(make_mask(**arguments(prefix(4)))) is torch.Tensor


def test_the_layers_that_cannot_take_the_function_share_its_values(huge, monkeypatch):
    given = arguments(lambda batch, head, query, key: key <= query + batch, batch_size=1)
    mask, dense = make_mask(**given), utils.sdpa_mask(**given)
    assert_attends_as(mask, dense)  # with more rows than the mask has
    assert for_attention(mask, 9, 9) is for_attention(mask.detach(), 9, 9)
    monkeypatch.setenv("SNUGATTN_BACKEND", "torch")
    assert_attends_as(mask, dense, operands(batches=1))
    assert mask.dense is None


def test_a_model_that_changes_the_mask_is_obeyed(huge):
    mask, dense = make_mask(**arguments(prefix(4))), utils.sdpa_mask(**arguments(prefix(4))).clone()
    mask[..., 0] = dense[..., 0] = False
    assert_attends_as(mask, dense)


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("RTX 3090", (1, 1, 8192, 8192), True),
        ("RTX 3090", (16, 1, 2048, 2048), True),
        ("RTX 3090", (1, 1, 4096, 4096), False),
        ("RTX 3090", (64, 1, 16, 1 << 17), False),
        ("V100", (1, 1, 32768, 32768), False),
        ("V100", (1, 1, 65536, 65536), True),
        (None, (1, 1, 32768, 32768), False),
        (None, (1, 1, 65536, 65536), True),
    ],
    ids=str,
)
def test_which_masks_are_recorded(name, shape, expected, card):
    if name:
        card(name)
    assert choice.may_repay(shape, SimpleNamespace(hidden_size=2048), torch.device("cpu")) == expected


@pytest.mark.parametrize(
    ("name", "dtype", "size", "autocast", "expected"),
    [
        ("H100", torch.bfloat16, 256, False, True),
        ("H100", torch.bfloat16, 512, False, False),
        ("H100", torch.float32, 128, False, False),
        ("H100", torch.float32, 128, True, True),
        ("H100", torch.float64, 64, True, False),
        ("T4", torch.float16, 64, False, True),
        ("T4", torch.bfloat16, 64, False, False),
    ],
    ids=str,
)
def test_which_layers_get_the_function(name, dtype, size, autocast, expected, card, monkeypatch):
    card(name)
    monkeypatch.setattr(choice.function_choice, "LEAST_WORK", 0)
    mask, layer = make_mask(**arguments(prefix(4), 128, 128)), operands(128, size, dtype=dtype)
    with torch.autocast("cpu", enabled=autocast):
        exact, int8 = (for_attention(mask, 128, 128, layer=(*layer, x)) for x in ("exact", "int8"))
    assert mask.steps is not None
    assert isinstance(exact, Recorded) == expected
    assert int8 is mask.present


def gemma3(implementation="sdpa", **changes):
    """It has a sliding layer and a full one, and the tokens of a picture see each other in both."""
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "initializer_range": 0.3}
    text = sizes | {"vocab_size": 50, "num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
    text |= {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 16}
    vision = sizes | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=text | changes, vision_config=vision, mm_tokens_per_image=4)
    return transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()


def with_pictures(length=11, batches=2):
    present = torch.arange(length) < length - 2 * torch.arange(batches)[:, None]
    tokens, types = torch.randint(3, 50, (batches, length)), blocks(batches, length) + 1
    return {"input_ids": tokens, "attention_mask": present.long(), "token_type_ids": types, "use_cache": False}


def results(model, inputs):
    model.zero_grad()
    output = model(**inputs)[0]
    output.float().sin().mean(-1).sum().backward()
    return [output.detach(), *(x.grad for x in model.parameters() if x.grad is not None)]


def assert_as_before(model, inputs, expected_calls, prepare=lambda: None, tolerance=1e-4):
    expected = results(model, inputs)
    snugattn.enable(model)
    prepare()
    with served() as calls:
        found = results(model, inputs)
    assert calls == expected_calls
    for one, other in zip(found, expected, strict=True):
        assert (one - other).float().norm() <= tolerance * other.float().norm() + 1e-8


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_training_on_pictures_with_and_without_checkpointing(reentrant, never_dense):
    model = gemma3().train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_as_before(model, with_pictures(), {"tiled": 2 if reentrant is None else 4})


def test_a_short_prompt_keeps_the_dense_mask():
    assert_as_before(gemma3(), with_pictures(), {"torch": 2})


def test_training_in_chunks(never_dense):
    inputs = {name: with_pictures()[name] for name in ("input_ids", "attention_mask")}
    assert_as_before(tiny("llama4_text"), inputs, {"tiled": 2})


@pytest.mark.parametrize("first", [0, torch.tensor(0), torch.tensor(2)], ids=["no cache", "static", "continued"])
def test_documents_stay_apart_under_a_function(first, huge, monkeypatch):
    starts = torch.arange(9) == torch.tensor([[3], [6]])
    monkeypatch.setattr("snugattn._integrations.transformers_masks.find_starts", lambda *_: starts)
    given = arguments(prefix(12), 9, 12, q_offset=first)
    mask = make_mask(**given)
    assert mask.steps is not None
    monkeypatch.setattr(choice, "_MOST_DENSE_BYTES", 1 << 30)
    assert torch.equal(mask, make_mask(**given))
    assert mask.all() == (first != 0)


@torch.no_grad()
def test_a_long_mask_takes_no_memory(huge):
    length, model = 4096, tiny("llama4_text", "snugattn", num_hidden_layers=1).model
    tokens = torch.randint(50, (1, length))
    assert peak_bytes(lambda: model(tokens, use_cache=False), "cpu") < length**2


def compiled_layer(graphs, reads=False):
    def layer(query, key, value, mask):
        return attend(LAYER, query, key, value, mask & True if reads else mask)[0].transpose(1, 2)

    def count(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True, backend=count)


@pytest.mark.parametrize("reads", [False, True], ids=["passes it on", "reads it"])
@after_torch_2_6("cannot compile today's transformers as one graph")
def test_a_compiled_layer_takes_a_huge_masks_function_and_is_not_compiled_for_each(reads, huge):
    graphs, layer, servers = [], operands(), []
    run = compiled_layer(graphs, reads)
    for length, first in ((4, 0), (4, 2), (5, 0), (6, 0)):
        given = arguments(prefix(length), q_offset=first)
        with served() as calls:
            found = run(*layer, make_mask(**given))
        servers += calls
        torch.testing.assert_close(found, snugattn.attention(*layer, mask=utils.sdpa_mask(**given)))
    assert servers == ["torch" if reads else "tiled"] * 2 + ["torch"] * 2
    assert len(graphs) == 2


@after_torch_2_6("cannot compile today's transformers as one graph")
def test_a_compiled_layer_has_one_graph_for_all_other_masks(monkeypatch):
    graphs, layer, given = [], operands(), arguments(prefix(4))
    run, dense = compiled_layer(graphs), make_mask(**given)
    monkeypatch.setattr(choice, "may_repay", lambda *_: True)
    recorded = make_mask(**given)
    assert (dense.steps, recorded.steps is None) == (None, False)
    torch.testing.assert_close(run(*layer, dense), run(*layer, recorded))
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_KERNELS, reason="needs Triton")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled layers"])
def test_our_kernels_serve_a_long_prompt_with_pictures(compiled, monkeypatch):
    """The eager case is chosen by the real thresholds."""
    with torch.device("cuda"):
        model = gemma3(hidden_size=1024, head_dim=64, sliding_window=512, initializer_range=0.02).half()
        inputs = with_pictures(8192)
    layers = model.language_model.layers if compiled else ()
    if compiled:
        monkeypatch.setattr(choice, "_MOST_DENSE_BYTES", 0)
        torch.compiler.reset()
    monkeypatch.setattr(transformers_rules, "spelt_out", lambda *_: pytest.fail("the function was spelt out"))
    assert_as_before(model, inputs, {"triton": 2}, lambda: [x.compile(backend="aot_eager") for x in layers], 2e-2)
