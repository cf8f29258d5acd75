"""What the custom node does inside ComfyUI: which calls it serves, and what they return."""

import contextlib
import importlib
import itertools
import logging
import sys

import pytest
import torch
from torch.nn import functional

import snugattn
from snugattn._comfyui import ATTENTION_MODULE, attention, node, startup
from snugattn._integrations import patch

from support import comfyui
from support.accuracy import Definition, assert_accurate
from support.memory import peak_bytes
from support.other_devices import RADEON, play
from support.sites import served

EXACT = ["basic", "sub_quad", "split", "xformers", "pytorch", "flash"]
CPU = torch.device("cpu")


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    """Starts the program with the node, and returns its module of models."""
    monkeypatch.syspath_prepend(comfyui.write(tmp_path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(functional, "scaled_dot_product_attention", functional.scaled_dot_product_attention)
    patches, patch_torch = contextlib.ExitStack(), patch.patch_torch
    monkeypatch.setattr(patch, "patch_torch", lambda precision: patches.enter_context(patch_torch(precision)))
    monkeypatch.setattr(attention, "announced", set())
    caplog.set_level(logging.INFO, "snugattn")

    def start(choice="split", per_model=False, device="cpu", before=lambda: None):
        vars(importlib.import_module("comfy.cli_args").args).update(choice=choice, device=device)
        before()
        startup.start([], per_model)
        return importlib.import_module("comfy.models")

    with patches:
        yield start
    for name in [name for name in sys.modules if name.partition(".")[0] == "comfy"]:
        del sys.modules[name]


def tokens(x):
    """(B, H, L, D) as (B, L, H * D)."""
    return x.transpose(1, 2).flatten(2)


def operands(key_heads=4, dtype=torch.float32, queries=5, keys=7):
    return [torch.randn(2, h, n, 16).to(dtype) for h, n in ((4, queries), (key_heads, keys), (key_heads, keys))]


def check(found, q, k, v, **options):
    found = found if found.ndim == 4 else found.unflatten(2, (q.shape[1], -1)).transpose(1, 2)
    assert found.dtype == q.dtype
    assert_accurate(Definition(q, k, v, torch.zeros_like(found), **options), {"output": found})


def check_served(function, **keywords):
    q, k, v = operands()
    check(function(*map(tokens, (q, k, v)), 4, **keywords), q, k, v)


def own_answer(function):
    return function(*map(tokens, operands()), 4)


def set_for(model, **inputs):
    kind = node.NODE_CLASS_MAPPINGS["SnugattnAttention"]
    assert (kind.INPUT_TYPES()["required"], kind.RETURN_TYPES) == ({"model": ("MODEL",)}, ("MODEL",))
    [result] = getattr(kind(), kind.FUNCTION)(model=model, **inputs)
    return result


@pytest.mark.parametrize("choice", EXACT)
def test_models_and_encoders_are_served_whatever_comfyui_chose(start, choice, caplog):
    models = start(choice)
    for _ in range(2):
        check_served(models.Model())
        check_served(models.optimized_attention_masked)
        check_served(models.optimized_attention_for_device(CPU))
        check_served(models.optimized_attention_for_device(CPU, mask=True, small_input=True))
    assert caplog.messages == [
        f"snugattn {snugattn.__version__} stands in for attention_{choice}",
        "snugattn: serving the diffusion models; the first call went to the torch back end",
        "snugattn: serving the encoders; the first call went to the torch back end",
    ]


@pytest.mark.parametrize("shape", [(2, 32, 9), (2, 32, 3, 4), (1, 384, 2, 3, 4)])
@pytest.mark.parametrize("choice", ["split", "xformers", "pytorch", "sage"])
def test_the_vae_is_served(start, choice, shape, device, caplog):
    fused = torch.randn(shape[0], 3 * shape[1], *shape[2:], device=device)
    found = start(choice).vae_attention()(*fused.chunk(3, 1))
    assert found.shape == shape
    check(*(x.flatten(2).mT[:, None] for x in (found, *fused.chunk(3, 1))))
    assert caplog.messages[-1].startswith("snugattn: serving the VAE; the first call went to the ")


def test_operands_of_different_dtypes_are_left_to_comfyui_unless_autocast_joins_them(start):
    model, (q, k, v) = start("split").Model(), map(tokens, operands())
    assert model(q, k, v.half(), 4) == "split"
    with torch.autocast("cpu", torch.bfloat16):
        assert model(q, k, v.bfloat16(), 4).dtype == torch.bfloat16


def test_a_model_that_calls_pytorch_itself_is_served(start):
    start()
    before = sum(snugattn.stats().values())
    functional.scaled_dot_product_attention(*operands())
    assert sum(snugattn.stats().values()) == before + 1


def test_models_that_were_imported_before_the_node_are_served(start):
    models = start(before=lambda: importlib.import_module("comfy.models"))
    check_served(models.Model())
    assert models.vae_attention()(*operands(queries=7)).shape == (2, 4, 7, 16)


@pytest.mark.parametrize("key_heads", [4, 2, 1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_layouts_grouped_heads_and_scales(start, dtype, key_heads, device):
    model = start().Model()
    q, k, v = (x.to(device) for x in operands(key_heads, dtype))
    for split, left_split, scale in itertools.product([False, True], [False, True], [None, 0.7]):
        keywords = {"enable_gqa": True} if key_heads < 4 else {}
        keywords |= {"scale": scale, "low_precision_attention": False} if scale else {}
        given = (q, k, v) if split else map(tokens, (q, k, v))
        found = model(*given, 4, skip_reshape=split, skip_output_reshape=left_split, **keywords)
        assert found.shape == ((2, 4, 5, 16) if left_split else (2, 5, 64))
        check(found, q, k, v, scale=scale)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32, torch.int64])
def test_masks(start, dtype, device):
    """The batch, the heads and the queries have one size, so that a mask on the wrong axis still broadcasts."""
    model = start("xformers").Model()
    q, k, v = (torch.randn(3, 3, length, 16, device=device).half() for length in (3, 7, 7))
    for shape in [(3, 7), (1, 7), (3, 3, 7), (3, 1, 7), (1, 3, 7), (3, 3, 3, 7), (3, 1, 1, 7), (1, 3, 3, 7)]:
        mask = torch.randn(shape, device=device) * 3
        mask = mask > -1 if dtype == torch.bool else mask.to(dtype)
        table = mask[:, None] if len(shape) == 3 else mask
        meaning = {"visible": table} if dtype == torch.bool else {"bias": table.float()}
        check(model(*map(tokens, (q, k, v)), 3, mask), q, k, v, **meaning)


def test_the_basic_function_reads_a_bool_matrix_as_padding(start):
    q, k, v = operands(queries=2)
    padding = torch.arange(7) < torch.tensor([[3], [6]])
    found = start().optimized_attention_for_device(CPU, small_input=True)(q, k, v, 4, mask=padding, skip_reshape=True)
    check(found, q, k, v, visible=padding[:, None, None])


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_padding_mask_is_not_spelt_out(start, dtype, device):
    model, x = start("xformers").Model(), torch.randn(1, 8192, 16, device=device)
    padding = (torch.arange(8192, device=device) < 8000).to(dtype).view(1, 1, -1)
    assert peak_bytes(lambda: model(x, x, x, 1, padding), device) < 8192 * 8192


@pytest.mark.parametrize("size", [64, 512])
@pytest.mark.parametrize("masked", [False, True])
def test_scores_that_overflow_float16_need_no_upcast(start, masked, size, device):
    q, k, v = (torch.randn(1, 2, 9, size, device=device).half() for _ in range(3))
    q, k = q * 400, k * 400
    assert (q.float() @ k.float().mT).amax() / size**0.5 > torch.finfo(torch.float16).max
    mask = torch.zeros(9, 9, device=device).half() if masked else None
    found = start().Model()(q, k, v, 2, mask, torch.float32, True, True)
    torch.testing.assert_close(found, ((q.double() @ k.double().mT / size**0.5).softmax(3) @ v.double()).half())


def test_sageattention_keeps_the_diffusion_models(start, caplog):
    models = start("sage")
    assert own_answer(models.Model()) == own_answer(models.optimized_attention_masked) == "sage"
    assert own_answer(models.optimized_attention_for_device(torch.device("cuda"))) == "sage"
    assert "leaves the diffusion models to" in caplog.text
    check_served(set_for(models.Model()))


def test_a_function_that_a_node_chooses_by_name_is_comfyuis_own(start):
    start("split")
    assert own_answer(sys.modules[ATTENTION_MODULE].attention_split) == "split"


@pytest.mark.parametrize("per_model", [False, True])
def test_another_nodes_override_goes_first(start, per_model):
    models, prepared = start(per_model=per_model), set_for if per_model else lambda model: model
    assert own_answer(prepared(models.Model(optimized_attention_override=lambda *_, **__: "other"))) == "other"
    doubled = prepared(models.Model(optimized_attention_override=lambda then, *a, **k: 2 * then(*a, **k)))
    check_served(lambda *arguments: doubled(*arguments) / 2)


def test_another_nodes_replacement_of_pytorchs_function_is_not_bypassed(start):
    models = start("pytorch")
    functional.scaled_dot_product_attention = lambda *_, **__: None
    assert own_answer(models.Model()) == models.vae_attention()(*operands()) == "pytorch"


def test_one_model_alone_is_served(start, caplog):
    stock = functional.scaled_dot_product_attention
    models = start(per_model=True)
    model = models.Model()
    check_served(set_for(set_for(model)).clone())
    assert caplog.messages[-1].startswith("snugattn: serving a model that the workflow sets; the first call went to")
    assert (own_answer(model), models.vae_attention()(*operands())) == ("split", "normal")
    assert functional.scaled_dot_product_attention is stock


def test_the_node_permits_int8_only_when_it_is_asked_to(start, precisions):
    models = start()
    choices, settings = node.SnugattnAttention.INPUT_TYPES()["optional"]["precision"]
    assert (choices, settings["default"]) == (["exact", "int8"], "exact")
    quick = set_for(models.Model(), precision="int8")
    each = quick, set_for(models.Model()), models.Model()
    assert precisions(lambda: [own_answer(model) for model in each]) == ["int8", "exact", "exact"]
    with pytest.raises(ValueError, match="precision must be"):
        set_for(models.Model(), precision="fp8")


def test_comfyui_keeps_the_precision_of_a_patch_that_came_before(start, precisions):
    with snugattn.patch_torch("int8"):
        models = start()
        each = models.Model(), set_for(models.Model())
        assert precisions(lambda: [own_answer(model) for model in each]) == ["int8", "exact"]


def test_a_comfyui_without_overrides_is_served_as_a_whole(start, caplog):
    models = start(before=lambda: delattr(importlib.import_module(ATTENTION_MODULE), "wrap_attn"))
    check_served(set_for(models.Model()))
    assert "too old to set attention for one model" in caplog.text


def test_a_device_without_our_kernels_is_left_alone(start, caplog):
    stock = functional.scaled_dot_product_attention
    models = start(device="mps")
    assert (own_answer(models.Model()), models.vae_attention()(*operands())) == ("split", "normal")
    assert functional.scaled_dot_product_attention is stock
    assert "no kernels for mps" in caplog.text


def test_on_a_card_without_our_kernels_only_pytorchs_calls_are_taken_and_left(start, monkeypatch, caplog):
    play(monkeypatch, RADEON)
    models = start(device="cuda")
    assert own_answer(models.Model()) == "split"
    assert functional.scaled_dot_product_attention is patch.scaled_dot_product_attention
    with served() as calls:
        check_served(set_for(models.Model()))
    assert calls.keys() == {"stock"}
    assert "the first call went to PyTorch's own attention" in caplog.text


def test_a_compiled_model_is_one_graph_and_is_logged(start, caplog):
    model = start("pytorch").Model()
    for compiled, part in ((model, "the diffusion models"), (set_for(model), "a model that the workflow sets")):
        check_served(torch.compile(compiled.__call__, fullgraph=True, backend="eager"))
        assert f"snugattn: serving {part}; the first call went to the compiler" in caplog.messages
