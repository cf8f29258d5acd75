"""The precision of `patch_torch` and of `enable`, and how a layer is kept exact."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention

import snugattn
from snugattn import flash_attn, xformers
from snugattn._launch import kept_exact

from support.int8 import Attention, Model, compiled
from support.sites import Watcher

TOKENS = torch.ones(1, 5, 4)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


class Imported(nn.Module):
    def forward(self, x):
        return scaled_dot_product_attention(x, x, x)


class Holding(nn.Module):
    def __init__(self):
        super().__init__()
        self.function = functional.scaled_dot_product_attention

    def forward(self, x):
        return self.function(x, x, x)


class OnXformers(nn.Module):
    def forward(self, x):
        return xformers.ops.memory_efficient_attention(x, x, x)


class Asking(nn.Module):
    def forward(self, x):
        return snugattn.attention(x[None], x[None], x[None], precision="int8")[0]


def test_the_latest_patch_decides_for_pytorchs_function_and_for_xformers(precisions):
    model = Model(Attention(), Imported(), OnXformers())  # the second is not reached
    with snugattn.patch_torch(precision="int8"):
        assert precisions(lambda: model(TOKENS)) == ["int8"] * 2
        with snugattn.patch_torch():
            assert precisions(lambda: model(TOKENS)) == ["exact"] * 2
        assert precisions(lambda: functional.scaled_dot_product_attention(TOKENS, TOKENS, TOKENS)) == ["int8"]
    assert precisions(lambda: model(TOKENS)) == ["exact"]


def test_the_patch_leaves_the_other_functions_exact(precisions):
    x = TOKENS[:, :, None]
    functions = (
        lambda *given: snugattn.attention(*(one.transpose(1, 2) for one in given)),
        lambda *given: snugattn.scaled_dot_product_attention(*(one.transpose(1, 2) for one in given)),
        flash_attn.flash_attn_func,
        xformers.ops.memory_efficient_attention_forward_requires_grad,
    )
    with snugattn.patch_torch("int8"):
        assert precisions(lambda: [function(x, x, x) for function in functions]) == ["exact"] * 4


@pytest.mark.parametrize("kind", [Attention, Imported, Holding])
def test_each_layer_has_the_precision_of_its_last_enable(precisions, kind):
    model = Model(kind(), kind())
    snugattn.enable(model, precision="int8")
    snugattn.enable(model.blocks[0], precision="exact")
    for one in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert precisions(lambda: one(TOKENS)) == ["exact", "int8"]  # noqa: B023
    for patched in ("exact", "int8"):
        with snugattn.patch_torch(patched):
            assert precisions(lambda: model(TOKENS)) == ["exact", "int8"]
            with Watcher():  # the call then comes back through the patch
                assert precisions(lambda: model(TOKENS)) == ["exact", "int8"]
    snugattn.disable(model)
    assert precisions(lambda: model(TOKENS)) == []


def test_a_layer_that_calls_xformers_is_converted_at_its_precision(precisions, monkeypatch):
    monkeypatch.setitem(globals(), "xformers", type(torch)("xformers"))
    kind = type("Own", (OnXformers,), {})
    model = Model(kind(), kind())
    snugattn.enable(model, "int8")
    snugattn.enable(model.blocks[0])
    with snugattn.patch_torch("int8"):
        assert precisions(lambda: model(TOKENS)) == ["exact", "int8"]
    assert precisions(lambda: model(TOKENS)) == ["exact", "int8"]


def test_enable_warns_of_a_layer_whose_precision_it_cannot_set():
    with pytest.warns(RuntimeWarning, match=r"cannot set the precision of 1 OnXformers, such as blocks\.1"):
        snugattn.enable(Model(Attention(), OnXformers()), "int8")


def test_a_compiled_model_follows_each_change_of_precision(precisions):
    model = Model(Attention())
    run = compiled(model)
    for precision in ("int8", "exact"):
        with snugattn.patch_torch(precision):
            assert precisions(lambda: run(TOKENS)) == [precision]
    for precision in ("int8", "exact"):
        snugattn.enable(model, precision)
        assert precisions(lambda: run(TOKENS)) == [precision]


def test_diffusers_layers_keep_their_precision_under_a_new_processor(precisions):
    diffusion = pytest.importorskip("support.diffusion")
    model, inputs, *_ = diffusion.flux()
    snugattn.enable(model, "int8")
    snugattn.enable(model.transformer_blocks[0])
    assert precisions(lambda: model(**inputs)) == ["exact", "int8"]
    model.set_attn_processor(next(iter(model.attn_processors.values())).__class__())
    assert precisions(lambda: pickle.loads(pickle.dumps(model))(**inputs)) == ["exact", "int8"]


@pytest.mark.filterwarnings("error:snugattn")
def test_transformers_layers_have_their_own_precision_or_else_the_patchs(precisions):
    language, tokens = pytest.importorskip("support.language"), torch.arange(3, 9)[None]
    model = language.tiny("llama", "sdpa")
    with pytest.warns(RuntimeWarning, match="enable that whole model first"):
        snugattn.enable(model.model.layers[0])
    snugattn.enable(model, "int8")
    assert snugattn.enable(model.model.layers[0]) == ["self_attn"]
    assert precisions(lambda: pickle.loads(pickle.dumps(model))(tokens)) == ["exact", "int8"]
    with Watcher():
        assert precisions(lambda: model(tokens)) == ["exact", "int8"]
    snugattn.disable(model)
    model.set_attn_implementation("snugattn")
    assert precisions(lambda: model(tokens)) == ["exact"] * 2
    with snugattn.patch_torch("int8"):
        assert precisions(lambda: model(tokens)) == ["int8"] * 2


@pytest.mark.parametrize(
    ("name", "kept"),
    [("blocks.1", [1, 2]), ("blocks.1.blocks.0", [1]), ("blocks.0", [0, 1]), ("b*.[23]", [3]), ("locks", [])],
)
def test_a_module_is_kept_exact_by_any_run_of_its_names_parts(precisions, name, kept):
    matched = set()
    with kept_exact.install([name], matched.add):
        model = Model(Attention(), Model(OnXformers(), Asking()), Attention())
    assert matched == ({name} if kept else set())
    with snugattn.patch_torch("int8"):
        for one in (model, pickle.loads(pickle.dumps(model))):
            assert precisions(lambda: one(TOKENS)) == ["exact" if i in kept else "int8" for i in range(4)]  # noqa: B023


def test_a_compiled_module_is_kept_exact_beside_others_of_its_class(precisions):
    with kept_exact.install(["blocks.1"], lambda _: None):
        model = Model(Attention(), Attention(), Attention())
    whole = compiled(model)
    blocks = [torch.compile(block, backend="eager", fullgraph=True) for block in model.blocks]
    with snugattn.patch_torch("int8"):
        assert precisions(lambda: whole(TOKENS)) == ["int8", "exact", "int8"]
        assert precisions(lambda: [block(TOKENS) for block in blocks]) == ["int8", "exact", "int8"]
