"""`generate_batch`, which is transformers' continuous batching, against eager attention on each request alone."""

import copy
import inspect

import pytest
import torch

import snugattn
from snugattn._integrations import transformers as integration
from snugattn._integrations import transformers_batching

from support.language import DECODERS, assert_batches_as_eager, generate_batch, tiny, transformers
from support.sites import has_kernels_for, served

PACKAGE = "transformers.generation.continuous_batching"
PADDING = {"q_padding_interval_size": 8, "kv_padding_interval_size": 64}
# Whether the layers update a paged cache. In earlier releases, attention does that.
LAYERS_UPDATE_PAGES = "cache.update(" in inspect.getsource(transformers.models.llama.modeling_llama.LlamaAttention)


@pytest.fixture
def calls(monkeypatch):
    """A list that gains "paged", "packed" or "dense" at each call of continuous batching that reaches us."""
    found = []

    def paged(*operands, **options):
        found.append("paged")
        return snugattn.attention_with_cache(*operands, **options)

    def gathered(*arguments, stock=transformers_batching.gathered):
        key, value, mask = stock(*arguments)
        found.append("dense" if isinstance(mask, torch.Tensor) else "packed")
        return key, value, mask

    monkeypatch.setattr(transformers_batching, "attention_with_cache", paged)
    monkeypatch.setattr(transformers_batching, "gathered", gathered)
    return found


def enabled(name, **changes):
    eager = tiny(name, **changes)
    model = copy.deepcopy(eager)
    snugattn.enable(model)
    return model, eager


@pytest.mark.parametrize("name", DECODERS)
def test_windows_caps_and_sinks_need_no_dense_mask(name, calls):
    model, eager = enabled(name)
    with served() as counted:
        assert_batches_as_eager(model, eager)
    assert set(calls) == ({"packed", "paged"} if name == "llama" else {"packed"})
    assert counted.total() >= len(calls)
    assert model.config._attn_implementation == "snugattn"


def test_a_model_that_asks_for_a_mask_gets_none(calls, monkeypatch):
    """A release such as 5.19 does not know of the paged cache where it makes masks."""
    asked = []

    def without_the_cache(**given):
        asked.append(given)
        given = given | dict.fromkeys(given.keys() & {"cache", "past_key_values"})
        return transformers.masking_utils.create_causal_mask(**given)

    monkeypatch.setattr(transformers.models.llama.modeling_llama, "create_causal_mask", without_the_cache)
    assert_batches_as_eager(*enabled("llama"))
    assert asked
    assert set(calls) == {"packed", "paged"}


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_caps_and_sinks_with_a_block_table(name, calls):
    options = {"layer_types": ["full_attention"] * 2}
    eager, model = tiny(name, **options), tiny(name, "snugattn", **options)
    model.load_state_dict(eager.state_dict())
    assert_batches_as_eager(model, eager)
    assert set(calls) == {"packed", "paged"}


@pytest.mark.skipif(not LAYERS_UPDATE_PAGES, reason="this transformers cannot batch these models with any attention")
@pytest.mark.parametrize("name", ["diffllama", "jetmoe", "deepseek_v3"])
def test_a_layer_that_rearranges_its_cache_gets_no_block_table(name, calls):
    assert_batches_as_eager(*enabled(name))
    assert set(calls) == {"packed"}


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_the_padding_that_cuda_graphs_need(name, monkeypatch):
    """On a CPU, transformers pads only the steps that it compiles."""
    monkeypatch.setattr(torch, "compile", lambda step, **_: step)
    assert_batches_as_eager(*enabled(name), default_compile_level=1, **PADDING)


def test_a_layer_that_nobody_vouches_for_gets_the_dense_mask(calls):
    class Layer(transformers.models.llama.modeling_llama.LlamaAttention):
        pass

    model, eager = enabled("llama")
    model.model.layers[0].self_attn.__class__ = Layer
    assert_batches_as_eager(model, eager)
    assert set(calls) == {"dense"}


def test_an_installed_flash_attn_does_not_take_our_place(calls, monkeypatch):
    model = tiny("llama", "snugattn").bfloat16()
    monkeypatch.setattr(f"{PACKAGE}.continuous_api.is_flash_attn_2_available", lambda **_: True)
    assert all(result.error is None for result in generate_batch(model))
    assert "paged" in calls


def test_other_models_are_batched_as_before():
    tiny("llama", "snugattn")
    model = tiny("llama", "sdpa")
    with served() as counted:
        assert_batches_as_eager(model, copy.deepcopy(model))
    assert not counted


def test_a_manager_that_is_kept_serves_again(calls):
    model, eager = enabled("llama")
    for _ in range(2):
        calls.clear()
        assert_batches_as_eager(model, eager, persistent=True)
        assert "paged" in calls
    model.destroy_cached_continuous_batching_manager()


def test_what_a_block_table_cannot_serve_is_refused():
    query, table = torch.randn(1, 2, 3, 8), torch.zeros(3, 1, dtype=torch.int32)
    pages = {"block_table": table, "write_index": [], "k_cache": query, "v_cache": query}
    with pytest.raises(ValueError, match=r"cannot decode with a block table; pass .*max_blocks_per_request=0"):
        integration.attend(torch.nn.Module(), query, query, query, None, position_bias=query, **pages)


def test_a_layer_that_withholds_the_paged_cache_is_refused():
    query, attend = torch.randn(1, 2, 3, 8), transformers.AttentionInterface()._global_mapping["paged|snugattn"]
    with pytest.raises(ValueError, match="this Module gave it no paged cache"):
        attend(torch.nn.Module(), query, query, query, None)


def test_pretrained_smollm2_gives_eagers_tokens(calls):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = ["Attention is the part of a transformer in which every token may look at", "The cat", "1, 2, 3,"]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="snugattn", dtype=torch.float32)
    found = [result.generated_tokens for result in generate_batch(model, prompts)]
    assert set(calls) == {"packed", "paged"}
    model.set_attn_implementation("eager")
    for prompt, tokens in zip(prompts, found, strict=True):
        expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=len(tokens))
        assert expected[0, len(prompt) :].tolist() == tokens


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_cuda_graphs_are_replayed_with_other_offsets(name, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(graph), replay(graph))[1])
    torch.use_deterministic_algorithms(False)  # not all of PyTorch's deterministic kernels can be captured
    experts = {"experts_implementation": "batched_mm"} if name == "gpt_oss" else {}  # the others wait for the GPU
    model, eager = (one.cuda() for one in enabled(name, **experts))
    with served() as counted:
        assert_batches_as_eager(model, eager, **PADDING)
    assert len(replays) > len(set(replays)) > 0
    assert counted.total() > 0
    assert counted["tiled"] == 0 or not has_kernels_for(model.dtype)
