"""Layers as trainers and research code write them. `preflight` passes where `enable` serves, with the real sizes."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import sympy
import torch
from torch import nn
from torch.nn import functional

import snugattn
from snugattn._integrations import layer_config, layers

from support import shared_attention as attention
from support.children import run_code
from support.recording import python_calls
from support.shared_attention import attend, attend_and_count
from support.sites import served, sizes_called

WIDTH = 24


def split(x, heads):
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).flatten(2)


class Apart(nn.Module):
    """It keeps only its number of heads, and they are wider together than its input."""

    def __init__(self, key_heads=4):
        super().__init__()
        self.heads, self.dim = 4, WIDTH
        self.a, self.b, self.c = (nn.Linear(WIDTH, heads * 10) for heads in (4, key_heads, key_heads))
        self.out = nn.ModuleList([nn.Linear(40, WIDTH)])

    def forward(self, x):
        query, key, value = (part(x).unflatten(-1, (-1, 10)).transpose(1, 2) for part in (self.a, self.b, self.c))
        return self.out[0](merged(functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)))


def grouped():
    return Apart(key_heads=1)


def adapted():
    peft = pytest.importorskip("peft")
    return peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=["a", "b", "c"]), Apart())


class Fused(nn.Module):
    """It has one projection for all three, beside an MLP, and its attention is a function of another module."""

    def __init__(self):
        super().__init__()
        self.heads_num = 2
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH))

    def project(self, x):
        return [split(part, self.heads_num) for part in self.qkv(x).chunk(3, -1)]

    def forward(self, x):
        return self.mlp(self.out(merged(attend(*self.project(x)))))


class ThroughItsModule(Fused):
    def forward(self, x):
        return merged(attention.attend(*self.project(x)))


class Projections(Fused):
    forward = None


class Holding(Projections):
    def __init__(self):
        super().__init__()
        self.kernel = functional.scaled_dot_product_attention

    def forward(self, x):
        return merged(self.kernel(*self.project(x)))


class TwoStreams(nn.Module):
    """It attends over what its parts project, and only they know the heads."""

    def __init__(self, mode="fused"):
        super().__init__()
        self.image, self.text, self.mode = Projections(), Projections(), mode

    def forward(self, x):
        pairs = zip(self.image.project(x), self.text.project(x), strict=True)
        query, key, value = (torch.cat(pair, 2) for pair in pairs)
        return merged(attend(query, key, value, mode=self.mode))


class Core(nn.Module):
    def forward(self, *operands):
        return functional.scaled_dot_product_attention(*operands)


class AroundACore(Projections):
    def __init__(self):
        super().__init__()
        self.core = Core()

    def forward(self, x):
        return merged(self.core(*self.project(x)))


SERVED = [Apart, grouped, adapted, Fused, ThroughItsModule, Holding, TwoStreams, AroundACore]


@pytest.mark.parametrize("make", SERVED)
def test_it_passes_with_the_sizes_that_are_served(monkeypatch, make):
    model, x = make(), torch.randn(2, 5, WIDTH)
    expected = model(x)
    assert snugattn.preflight(model).ok
    found = {layer_config.config_of(layer.module, layer.parent)[:4] for layer in layers.find(model)}
    snugattn.enable(model)
    assert found == sizes_called(monkeypatch, lambda: torch.testing.assert_close(model(x), expected))


@pytest.mark.parametrize("make", [Fused, ThroughItsModule, Holding])
def test_the_switch_is_for_one_model_and_its_copies(make):
    model, other, x = make(), make(), torch.randn(2, 5, WIDTH)
    snugattn.enable(model)
    with served() as calls:
        for one in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            one(x)
        snugattn.disable(model)
        model(x)
    assert calls.total() == 2


def test_shared_attention_compiles():
    model, x, graphs = nn.Sequential(Fused(), ThroughItsModule(), Holding()), torch.randn(2, 5, WIDTH), []
    expected = model(x)
    snugattn.enable(model)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with served() as calls:
        torch.testing.assert_close(compiled(x), expected)
    assert (len(graphs), calls.total()) == (1, 3)


GAIN = 1


class Amplified(Projections):
    def forward(self, x):
        return GAIN * merged(attend(*self.project(x)))


def plain_values(query, key, value):
    return value


each_mode = pytest.mark.parametrize(
    "prepare", [lambda model: model, partial(torch.compile, fullgraph=True, backend="eager")], ids=["eager", "compiled"]
)


@each_mode
@pytest.mark.parametrize(
    ("make", "scope", "name", "value"),
    [
        (Fused, vars(attention), "SCALE", 9.0),
        (Amplified, globals(), "GAIN", 3),
        (Amplified, globals(), "attend", plain_values),
        (ThroughItsModule, vars(attention), "attend", plain_values),
        (ThroughItsModule, vars(attention), "_fused", plain_values),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_a_converted_layer_sees_what_the_program_assigns_later(monkeypatch, prepare, make, scope, name, value):
    torch.compiler.reset()
    model, x = make(), torch.randn(2, 5, WIDTH)
    stock = copy.deepcopy(model)
    snugattn.enable(model)
    model = prepare(model)
    before = model(x)
    monkeypatch.setitem(scope, name, value)
    torch.testing.assert_close(model(x), stock(x))
    assert not torch.allclose(model(x), before)


class SetsTheScale(Projections):
    def forward(self, x):
        attention.SCALE = 7.0
        return merged(attention.attend(*self.project(x))) * attention.SCALE


class HasItsScaleSet(Projections):
    """Its attention has the name of its module, as in Wan and kohya's scripts."""

    def forward(self, x):
        return merged(attention.attention(*self.project(x)))


class CountedAttention(Projections):
    def forward(self, x):
        global GAIN
        GAIN += 1
        return merged(attend_and_count(*self.project(x))) * attend_and_count.gain


@each_mode
@pytest.mark.parametrize("make", [SetsTheScale, HasItsScaleSet, CountedAttention])
def test_the_program_sees_what_a_converted_layer_assigns(monkeypatch, prepare, make):
    def run(model):
        monkeypatch.setattr(attention, "SCALE", None)
        monkeypatch.setattr(attention, "CALLS", 0)
        monkeypatch.setitem(globals(), "GAIN", 1)
        return model(x), attention.SCALE or 0, attention.CALLS, GAIN

    torch.compiler.reset()
    model, x = make(), torch.randn(2, 5, WIDTH)
    expected = run(prepare(copy.deepcopy(model)))
    snugattn.enable(model)
    with served() as calls:
        torch.testing.assert_close(run(prepare(model)), expected)
    assert calls.total() == 1


@pytest.mark.parametrize(("call", "layers_served"), [("attend", 1), ("attention.attention", 0)])
def test_a_forward_with_hundreds_of_names(monkeypatch, call, layers_served):
    names = ", ".join(f"self.name{number}" for number in range(300))
    scope = {"attention": attention, "attend": attend}
    exec(f"def forward(self, x): return ({names}) if x is None else {call}(x, x, x)", scope)
    model, x = type("Long", (nn.Module,), {"forward": scope["forward"]})(), torch.randn(1, 2, 5, 8)
    monkeypatch.setattr(attention, "SCALE", None)
    expected = model(x)
    with warnings.catch_warnings(record=True) as warned, served() as calls:
        warnings.simplefilter("always")
        snugattn.enable(model)
        torch.testing.assert_close(model(x), expected)
    assert (calls.total(), len(warned)) == (layers_served, 1 - layers_served)


class UsesALibrary(Projections):
    def forward(self, x):
        return merged(attend(*self.project(x))) * float(sympy.simplify("2 / 2"))


def test_a_library_with_no_attention_is_not_analysed():
    calls = python_calls(lambda: snugattn.enable(UsesALibrary()))
    assert calls.count("enter") < 10


def attention_with_cache(*operands):
    return snugattn.attention_with_cache(*operands)


class NamedAsOurs(Projections):
    def forward(self, x):
        return attention_with_cache(*self.project(x))


def test_a_wrapper_of_our_function_may_have_its_name():
    assert snugattn.enable(nn.Sequential(NamedAsOurs())) == ["0"]


class ReadsASetting(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = Fused()

    def forward(self, x):
        return self.attend(x) * (attention.SCALE or 1)


def test_a_name_that_only_sounds_like_attention_makes_no_layer():
    assert snugattn.enable(ReadsASetting()) == ["attend"]


class HiddenAttention(Projections):
    def __init__(self):
        super().__init__()
        self.kernels = [functional.scaled_dot_product_attention]

    def forward(self, x):
        return merged(self.kernels[0](*self.project(x)))


class Ambiguous(Apart):
    def __init__(self):
        super().__init__()
        self.more = nn.Sequential(nn.Linear(8, 3 * 32), nn.Linear(32, 8))
        del self.dim


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (TwoStreams(mode="math"), "while `mode == 'fused'` is false"),
        (HiddenAttention(), "in a way of its own"),
        (Ambiguous(), "NOT CHECKED"),
    ],
)
def test_what_is_unserved_or_unknown_does_not_pass(model, words):
    report = snugattn.preflight(model)
    assert not report.ok
    assert words in " ".join(str(report).split())


def test_a_layer_that_imports_xformers_as_it_runs_needs_the_drop_in():
    code = """
    import torch, snugattn.xformers

    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.heads, self.qkv, self.out = 2, torch.nn.Linear(8, 48), torch.nn.Linear(16, 8)

        def forward(self, x):
            import xformers.ops

            return xformers.ops.memory_efficient_attention(*self.qkv(x).unflatten(-1, (3, 2, 8)).unbind(2))

    assert not snugattn.preflight(Attention()).ok
    snugattn.xformers.install()
    assert snugattn.preflight(Attention()).ok
    """
    assert run_code(code).splitlines()[-1].split()[:4] == ["Attention", "1", "2", "8"]
