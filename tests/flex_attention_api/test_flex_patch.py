"""PyTorch's `flex_attention` under the patch."""

import inspect

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import flex_attention as flex

import snugattn
from snugattn._front.arguments import normalise
from snugattn._front.flex import inductor_choice
from snugattn._hardware import devices
from snugattn._integrations.torch_flex import stand_in

from support.children import finish
from support.flex_calls import (
    assert_near,
    assert_same_with_gradients,
    causal,
    compiled,
    dense,
    distance,
    listing,
    operands,
    visible_in,
)
from support.launching import run, write
from support.sites import served
from support.versions import needs_triton

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
KINDS, BLOCK = torch.tensor([[[[2, 0, 0, 1], [0, 1, 0, 0], [1, 0, 2, 0]]]]), (16, 16)  # which `causal` does not give


def inductor(graph, _):
    """Has Inductor's name, and none of its cost."""
    return graph


def later_release(query, key, value, score_mod=None, block_mask=None, kernel_options=None, *, unheard_of=None):
    return "torch's own"


serve = stand_in(later_release, lambda: True)


def test_an_uncompiled_call_ignores_the_lists_as_pytorch_does():
    given, mask, stock = operands(), listing(KINDS, BLOCK, (40, 56), causal), flex.flex_attention
    with snugattn.patch_torch(), served() as calls:
        held = flex.flex_attention
        assert inspect.signature(held) == inspect.signature(stock)
        found = held(*given, distance, mask)
    assert calls.total() == 1
    assert flex.flex_attention is stock
    assert_same_with_gradients(found, dense(*given, distance, causal)[0], given)
    with served() as calls:
        assert_near(found, held(*[x.detach() for x in given], distance, mask))
    assert not calls


@pytest.mark.parametrize("backend", ["eager", inductor])
def test_a_compiled_call_means_what_its_compiler_would_make_of_it(monkeypatch, backend):
    monkeypatch.setenv("SNUGATTN_BACKEND", "tiled")
    given, mask = operands(), listing(KINDS, BLOCK, (40, 56), causal)
    with snugattn.patch_torch():
        found = compiled(flex.flex_attention, backend)(*given, distance, block_mask=mask)
    visible = visible_in(KINDS, BLOCK, *given[:2], causal) if backend is inductor else causal
    assert_same_with_gradients(found, dense(*given, distance, visible)[0], given)


def test_a_compiled_call_is_left_without_a_fused_kernel_or_a_known_compiler():
    given = operands()
    with served() as calls:
        assert compiled(serve, inductor)(*given, distance) == "torch's own"
        assert compiled(serve, lambda graph, _: graph)(*given, distance) == "torch's own"
    assert calls == {"stock": 1}


@pytest.fixture
def card(monkeypatch):
    """Has the choice made for a card of the given name, whose Triton works."""
    monkeypatch.setattr("snugattn._backends.compiler.toolchain.interpreting", lambda: False)
    monkeypatch.setattr("snugattn._backends.compiler.toolchain.reasons", lambda *_: [])
    return lambda name: monkeypatch.setattr(devices, "describe", lambda _: devices.named(name))


def is_ours(query, key, score=distance):
    return inductor_choice.is_ours(*normalise(query, key, key, mask=snugattn.masks.Function(causal), score=score))


def sixteen_heads(length, size, dtype=torch.float16):
    return torch.empty(2, 16, length, size, dtype=dtype)


@needs_triton
@pytest.mark.parametrize(
    ("name", "queries", "keys", "size", "dtype", "expected"),
    [
        ("H100", 8192, 8192, 128, torch.float16, True),
        ("H100", 8191, 8192, 128, torch.float16, False),
        ("H100", 4096, 4096, 128, torch.float32, True),
        ("A100", 4096, 4096, 128, torch.float16, True),
        ("A100", 512, 512, 128, torch.float16, False),
        ("RTX 3060", 512, 512, 128, torch.float16, True),
        ("RTX 3060", 512, 512, 64, torch.float16, False),
        ("RTX 3060", 16, 8192, 128, torch.float16, False),
        ("MI300X", 512, 512, 128, torch.float16, False),
        ("A100", 8192, 8192, 512, torch.float16, False),
        ("A100", 8192, 8192, 64, torch.float64, False),
    ],
    ids=str,
)
def test_which_compiled_calls_are_served(card, name, queries, keys, size, dtype, expected):
    card(name)
    with served() as calls:
        assert is_ours(sixteen_heads(queries, size, dtype), sixteen_heads(keys, size, dtype)) == expected
    assert calls["stock"] == (not expected)


@needs_triton
@pytest.mark.parametrize(("name", "size", "expected"), [("H100", 64, True), ("H100", 128, False), ("L4", 128, True)])
def test_which_large_calls_are_served_with_only_a_mask(card, name, size, expected):
    card(name)
    operand = sixteen_heads(16384, size)
    assert is_ours(operand, operand, score=None) == expected


@needs_triton
@pytest.mark.skipif(torch.__version__ < "2.8", reason="before, Dynamo cannot tell whether a size may be guarded")
def test_dynamic_lengths_compile_once_on_each_side_of_the_choice(card):
    card("H100")
    graphs = []
    choose = compiled(
        lambda x: torch.full((), is_ours(x, x)), lambda graph, _: graphs.append(graph) or graph, dynamic=True
    )
    found = [bool(choose(sixteen_heads(length, 128))) for length in (500, 600, 9000, 10_000, 700)]
    assert (found, len(graphs)) == ([False, False, True, True, False], 2)


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, gradient: gradient)


class Subclass(torch.Tensor):
    pass


class Watcher(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


PLACES = torch.arange(112.0).view(56, 2)
UNTRACEABLE = {
    "operator": lambda s, b, h, q, k: torch.ops.aten.tanh(s),
    "autograd function": lambda s, b, h, q, k: Straight.apply(s),
    "list": lambda s, b, h, q, k: torch.stack([s, -s]).amax(0),
    "rows in a function": lambda s, b, h, q, k: s + torch.dot(PLACES[q], PLACES[k]),
    "rows compared": lambda s, b, h, q, k: s + (PLACES[q] == PLACES[k]),
}


@pytest.mark.parametrize("score_mod", UNTRACEABLE.values(), ids=UNTRACEABLE)
def test_a_function_that_cannot_be_recorded_is_left(score_mod):
    given = operands()
    assert serve(*given, score_mod) == compiled(serve)(*given, score_mod) == "torch's own"


def test_what_is_not_ours_is_left():
    query, key, value = given = operands()
    captured, found = PLACES.as_subclass(Subclass), []
    with torch.device("cpu"):
        assert isinstance(serve(*given, kernel_options={"BACKEND": "TRITON"}), torch.Tensor)
    with Watcher():
        found.append(serve(*given))
    make_fx(lambda x: found.append(serve(x, key, value)) or x)(query)
    torch.vmap(lambda x: found.append(serve(x, key, value)) or x)(query[None])
    found += [
        serve(*given, unheard_of=1),
        serve(*given, kernel_options={"BACKEND": "FLASH"}),
        serve(*given, kernel_options={"SM_SCALE": 1.0}),
        serve(*given, lambda s, b, h, q, k: s + captured[q, 0]),
        serve(*given, lambda s, b, h, q, k: {}["missing"]),
        serve(query.as_subclass(Subclass), key, value),
        serve(*[torch.nested.as_nested_tensor(x, layout=torch.jagged) for x in given]),
        serve(*[x.to(torch.float8_e4m3fn) for x in given]),
        serve(query, key[:, :2], value[:, :2]),
        serve(query[:, :, :0], key, value),
    ]
    assert found == ["torch's own"] * 13
    for args, kwargs in ((given[:2], {}), (given, {"query": query}), (given, {"scale": 1.0})):
        with pytest.raises(TypeError, match="later_release"):
            serve(*args, **kwargs)


def test_an_export_keeps_pytorchs_operator():
    class Model(torch.nn.Module):
        def forward(self, x):
            return x + isinstance(serve(x, x, x), str)

    x = torch.zeros(1, 1, 4, 8)
    assert torch.export.export(Model(), (x,), strict=True).module()(x).all()


def test_a_program_under_run(tmp_path):
    program = """
    import sys, torch, snugattn
    x = torch.ones(1, 1, 4, 8)
    snugattn.attention(x, x, x), snugattn.flex_attention(x, x, x)
    assert "torch.nn.attention.flex_attention" not in sys.modules
    from torch.nn.attention.flex_attention import flex_attention
    print(flex_attention(x, x, x, lambda score, b, h, q, k: score + k).allclose(x))
    """
    output, errors = finish(run(write(tmp_path / "program.py", program)))
    assert output == "True\n"
    assert "attention calls served: torch 2, tiled 1" in errors


def test_transformers_with_padding(monkeypatch):
    transformers = pytest.importorskip("transformers")
    from transformers import masking_utils
    from transformers.integrations import flex_attention as integration

    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))
    tokens, is_real = torch.randint(16, (2, 9)), torch.arange(9) >= torch.tensor([[0], [4]])
    expected = model(tokens, is_real.long())[0][is_real]
    # transformers compiles both of these with Inductor, which would take a minute.
    monkeypatch.setenv("SNUGATTN_BACKEND", "tiled")
    monkeypatch.setattr(masking_utils, "create_block_mask", lambda _compile, **given: flex.create_block_mask(**given))
    model.set_attn_implementation("flex_attention")
    with snugattn.patch_torch(), served() as calls:
        attend = compiled(flex.flex_attention, inductor)
        monkeypatch.setattr(integration, "WrappedFlexAttention", lambda training: lambda: attend)
        found = model(tokens, is_real.long())[0][is_real]
    assert calls == {"tiled": 1}
    assert_same_with_gradients(found, expected, [model.layers[0].self_attn.k_proj.weight])
