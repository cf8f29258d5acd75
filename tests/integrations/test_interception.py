"""Whoever intercepts PyTorch's attention sees the same calls with snugattn as without it."""

import itertools
import pickle
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as imported_by_name
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import snugattn

from support.children import run_code
from support.ranks import on_ranks
from support.sites import Watcher, leaves, served

STOCK = functional.scaled_dot_product_attention


class Layer(nn.Module):
    def forward(self, tokens, causal=True):
        return functional.scaled_dot_product_attention(tokens, tokens, value=tokens, is_causal=causal)


class LayerWithAnImport(nn.Module):
    def forward(self, tokens):
        return imported_by_name(tokens, tokens, value=tokens, is_causal=True)


@contextmanager
def patched(layer):
    with snugattn.patch_torch():
        yield


@contextmanager
def enabled(layer):
    snugattn.enable(layer)
    yield


@contextmanager
def both(layer):
    with patched(layer), enabled(layer):
        yield


each_switch = pytest.mark.parametrize("switch", [patched, enabled, both])


def halving_the_query(recognised, function, args, kwargs):
    """A mode's handler, which counts on the arguments being spelt as the program spelt them."""
    if recognised:
        assert (len(args), list(kwargs)) == (2, ["value", "is_causal"])
        args = (args[0] / 2, args[1])
    return function(*args, **kwargs or {})


class LooksItUp(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return halving_the_query(function is functional.scaled_dot_product_attention, function, args, kwargs)


class KnowsItsName(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        recognised = getattr(function, "__name__", "") == "scaled_dot_product_attention"
        return halving_the_query(recognised, function, args, kwargs)


class ResolvesItsName(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        recognised = torch.overrides.resolve_name(function) == "torch.nn.functional.scaled_dot_product_attention"
        return halving_the_query(recognised, function, args, kwargs)


class StoredItInAGlobal(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return halving_the_query(function is STOCK, function, args, kwargs)


class StoresItWhenMade(TorchFunctionMode):
    def __init__(self):
        self.table = {"attention": {functional.scaled_dot_product_attention}}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return halving_the_query(function in self.table["attention"], function, args, kwargs)


class NamesTheBuiltin(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return halving_the_query(function is torch._C._nn.scaled_dot_product_attention, function, args, kwargs)


@each_switch
@pytest.mark.parametrize("made_first", [False, True])
@pytest.mark.parametrize(
    "kind", [LooksItUp, KnowsItsName, ResolvesItsName, StoredItInAGlobal, StoresItWhenMade, NamesTheBuiltin]
)
def test_a_function_mode_changes_the_call_that_we_then_serve(switch, kind, made_first):
    layer, tokens, early = Layer(), torch.randn(1, 2, 5, 8), kind()
    expected = STOCK(tokens / 2, tokens, tokens, is_causal=True)
    with switch(layer), served() as calls, torch.device("cpu"), early if made_first else kind():
        found = layer(tokens)
    torch.testing.assert_close(found, expected)
    assert calls.total() == 1


@each_switch
def test_each_of_two_modes_sees_the_call_once(switch):
    layer, tokens = Layer(), torch.randn(1, 2, 5, 8)
    with switch(layer), KnowsItsName(), LooksItUp():
        found = layer(tokens)
    torch.testing.assert_close(found, STOCK(tokens / 4, tokens, tokens, is_causal=True))


@pytest.mark.parametrize("switch", [patched, enabled])
@pytest.mark.parametrize("kind", [LooksItUp, StoredItInAGlobal])
def test_a_function_mode_around_a_compiled_layer(switch, kind):
    layer, tokens = Layer(), torch.randn(1, 2, 5, 8)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")  # "eager" would apply the mode twice
    with switch(layer):
        plain = compiled(tokens)
        with kind():
            halved = compiled(tokens)
    torch.testing.assert_close((plain, halved), [STOCK(tokens / n, tokens, tokens, is_causal=True) for n in (1, 2)])


def test_the_patch_does_not_take_the_builtins_place_in_torchs_list_of_functions():
    """The compiler shows a mode only the functions in that list, which is made once in a process."""
    run_code("""
        import torch, snugattn

        stock = torch.nn.functional.scaled_dot_product_attention
        with snugattn.patch_torch():
            assert stock in torch.overrides.get_overridable_functions()[torch.nn.functional]
    """)


@each_switch
def test_checkpointing_recomputes_what_a_mode_only_watched(switch):
    layer, (tokens,) = Layer(), leaves(torch.randn(1, 2, 5, 8))
    expected = torch.autograd.grad(layer(tokens).square().sum(), tokens)
    with switch(layer):
        with Watcher():
            output = checkpoint(layer, tokens, use_reentrant=False)
        torch.testing.assert_close(torch.autograd.grad(output.square().sum(), tokens), expected)


@each_switch
def test_a_tensor_subclass_that_looks_the_function_up(switch):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            found = super().__torch_function__(function, types, args, kwargs)
            return 2 * found if function is functional.scaled_dot_product_attention else found

    layer, tokens = Layer(), torch.randn(1, 2, 5, 8).as_subclass(Doubling)
    expected = layer(tokens)
    with switch(layer):
        torch.testing.assert_close(layer(tokens), expected)


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


@pytest.mark.parametrize("switch", [patched, enabled])
def test_a_compiled_layer_under_a_default_device_and_with_a_subclass(switch):
    layer, tokens = Layer(), torch.randn(1, 2, 5, 8)
    expected = layer(tokens)
    torch.compiler.reset()
    with switch(layer):
        with torch.device("cpu"), served() as calls:
            torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(tokens), expected)
        assert calls.total() == 1
        whole = not torch.__version__.startswith("2.6.")  # which traces no subclass
        found = torch.compile(layer, fullgraph=whole, backend="eager")(tokens.as_subclass(Tagged))
    assert type(found) is Tagged
    torch.testing.assert_close(found, expected)


class Wrapper:
    """A wrapper that stores the function by its name, as torch's `context_parallel` does."""

    def __enter__(self):
        inner = self.inner = functional.scaled_dot_product_attention
        setattr(functional, inner.__name__, lambda query, *args, **kwargs: inner(query / 2, *args, **kwargs))

    def __exit__(self, *_):
        setattr(functional, self.inner.__name__, self.inner)


@each_switch
def test_a_wrapper_changes_the_call_that_we_then_serve(switch):
    layer, tokens = Layer(), torch.randn(1, 2, 5, 8)
    with switch(layer), served() as calls, Wrapper():
        torch.testing.assert_close(layer(tokens), STOCK(tokens / 2, tokens, tokens, is_causal=True))
    assert calls.total() == 1
    assert functional.scaled_dot_product_attention is STOCK


def test_a_function_that_was_imported_by_name_is_seen_by_modes_and_by_no_wrapper():
    layer, tokens = LayerWithAnImport(), torch.randn(1, 2, 5, 8)
    with enabled(layer), served() as calls, Wrapper(), StoredItInAGlobal():
        found = layer(tokens)
    torch.testing.assert_close(found, STOCK(tokens / 2, tokens, tokens, is_causal=True))
    assert calls.total() == 1


def test_a_converted_layer_sees_the_other_functions_that_a_program_replaces(monkeypatch):
    class Gated(nn.Module):
        def forward(self, tokens):
            return functional.relu(functional.scaled_dot_product_attention(tokens, tokens, tokens))

    snugattn.enable(layer := Gated())
    monkeypatch.setattr(functional, "relu", torch.zeros_like)
    assert not layer(torch.ones(1, 1, 2, 4)).any()


def test_the_patch_leaves_an_earlier_wrapper_in_place_and_says_so():
    tokens = torch.randn(1, 2, 5, 8)
    with Wrapper(), pytest.warns(RuntimeWarning, match="already stands in its place"), snugattn.patch_torch():
        torch.testing.assert_close(Layer()(tokens), STOCK(tokens / 2, tokens, tokens, is_causal=True))
    assert functional.scaled_dot_product_attention is STOCK


@pytest.mark.parametrize("order", [*itertools.permutations(["first", "second", "wrapper"])], ids=" ".join)
def test_patches_and_a_wrapper_end_in_any_order(order, monkeypatch):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", STOCK)
    tokens, active = torch.randn(1, 2, 5, 8), {"first": snugattn.patch_torch(), "wrapper": Wrapper()}
    active["wrapper"].__enter__()
    active["second"] = snugattn.patch_torch()
    for name in order:
        active.pop(name).__exit__(None, None, None)
        with served() as calls:
            found = Layer()(tokens)
        torch.testing.assert_close(found, STOCK(tokens / (1 + ("wrapper" in active)), tokens, tokens, is_causal=True))
        assert calls.total() == bool(active.keys() - {"wrapper"})
    assert order[-1] == "wrapper" or functional.scaled_dot_product_attention is STOCK


def test_a_pickle_of_the_patched_function_opens_under_either_name():
    with snugattn.patch_torch():
        function = functional.scaled_dot_product_attention
        assert pickle.loads(pickle.dumps(function)) is function
        assert pickle.loads(b"csnugattn._integrations.patch\nattend\n.") is function


@pytest.mark.parametrize("whole_layer", [False, True])
def test_pytorchs_fast_path_keeps_its_result_and_is_mentioned_once(whole_layer):
    layer, tokens = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True).eval(), torch.randn(2, 5, 16)

    @torch.no_grad()
    def infer():
        return layer(tokens) if whole_layer else layer.self_attn(tokens, tokens, tokens, need_weights=False)[0]

    expected, merge_masks = infer(), nn.MultiheadAttention.merge_masks
    with snugattn.patch_torch(), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        layer(tokens)  # with gradients there is no fast path
        assert not said
        assert all(torch.equal(infer(), expected) for _ in range(2))
        assert ["set_fastpath_enabled(False)" in str(one.message) for one in said] == [True]
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with served() as calls:
                torch.testing.assert_close(infer(), expected)
        finally:
            torch.backends.mha.set_fastpath_enabled(True)
    assert calls.total() == 1
    assert nn.MultiheadAttention.merge_masks is merge_masks


def all_gather_on_the_host(tensor, gather_dim, group):
    """Two ranks on one GPU can only use Gloo, and PyTorch's ring crashes when Gloo gathers its CUDA tensors."""
    gathered = [torch.empty_like(tensor, device="cpu") for _ in range(2)]
    torch.distributed.all_gather(gathered, tensor.cpu())
    return torch.cat(gathered, gather_dim).to(tensor.device)


def with_context_parallel(rank, device):
    """On a CPU only PyTorch's math back end takes sharded tensors, and not with a causal mask. A GPU runs its ring."""
    from torch.distributed import _functional_collectives
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.experimental import context_parallel

    if device == "cuda":
        torch.cuda.set_device(0)
        _functional_collectives.all_gather_tensor = all_gather_on_the_host
    mesh, found = init_device_mesh(device, (2,)), {}
    backend, causal = (SDPBackend.MATH, False) if device == "cpu" else (SDPBackend.EFFICIENT_ATTENTION, True)
    for switch in (nullcontext, patched, enabled):
        torch.manual_seed(0)
        layer, tokens = Layer(), torch.randn(1, 2, 128, 8, device=device)
        with switch(layer), sdpa_kernel(backend), context_parallel(mesh, buffers=[tokens], buffer_seq_dims=[2]):
            found[switch.__name__] = layer(tokens, causal).tolist(), STOCK(*[tokens] * 3, is_causal=causal).tolist()
    return found


def test_context_parallel_on_two_ranks(device):
    differs_from_own_shard = []
    for found in on_ranks(2, with_context_parallel, device):
        expected, of_own_shard = map(torch.tensor, found.pop("nullcontext"))
        differs_from_own_shard.append(not torch.allclose(expected, of_own_shard, atol=1e-2))
        for output, _ in found.values():
            torch.testing.assert_close(torch.tensor(output), expected)
    assert any(differs_from_own_shard)
