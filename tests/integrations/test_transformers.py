"""`attn_implementation="snugattn"` and `enable`, against eager attention."""

import contextlib
import copy
import pickle

import pytest
import torch

import snugattn
from snugattn._core import mask_cache
from snugattn._integrations import transformers_described, transformers_masks
from snugattn._masks.base import band_and_tensor

from support.children import run_code
from support.language import DECODERS, WINDOW, tiny, transformers
from support.memory import peak_bytes
from support.sites import Watcher, served
from support.versions import after_torch_2_6, needs_torchscript

pytestmark = pytest.mark.filterwarnings("error:snugattn. (cannot|found):RuntimeWarning")
TEXTS = ["Attention is the part of a transformer in which every token may look at", "The cat"]


def padded(side):
    present = torch.arange(11) < torch.tensor([[11], [6]])
    return {
        "input_ids": torch.randint(3, 50, (2, 11)),
        "attention_mask": (present.flip(1) if side == "left" else present).long(),
    }


def results(model, inputs):
    """The output at every token that is no padding, and the parameters' gradients."""
    model.zero_grad()
    output = model(**inputs)[0]
    if inputs.get("attention_mask", torch.ones(())).ndim == 2 and "decoder_input_ids" not in inputs:
        output = output[inputs["attention_mask"].bool()]
    if output.requires_grad:
        output.sin().mean().backward()
    return [output.detach(), *(x.grad for x in model.parameters() if x.grad is not None)]


def assert_as_eager(model, inputs, calls, reference_inputs=None):
    """Checks that a model with eager attention gives the same results once snugattn is enabled."""
    expected = results(model, reference_inputs or inputs)
    snugattn.enable(model)
    with served() as counted:
        found = results(model, inputs)
    assert counted.total() == calls
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= 1e-4 * other.norm() + 1e-8


def assert_generates_as_eager(model, inputs, cache, calls):
    def logits():
        options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
        made = model.generate(**inputs, min_new_tokens=6, max_new_tokens=6, cache_implementation=cache, **options)
        return torch.stack(made.logits)

    with served() as counted:
        found = logits()
    snugattn.disable(model)
    model.set_attn_implementation("eager")
    torch.testing.assert_close(found, logits(), atol=5e-4, rtol=1e-5)
    assert counted.total() == calls


@pytest.mark.parametrize(
    ("name", "kind", "first", "each_step"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM", 6, 6),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", 30, 30),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", 18, 12),
        ("distilbert/distilbert-base-uncased", "AutoModel", 6, None),
    ],
)
def test_pretrained_models(name, kind, first, each_step):
    decoder = kind == "AutoModelForCausalLM"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left" if decoder else "right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False))
    model = getattr(transformers, kind).from_pretrained(name, attn_implementation="snugattn", dtype=torch.float32)
    for cache in ("dynamic", "static") if each_step else ():
        assert_generates_as_eager(model, inputs, cache, first + 5 * each_step)
        snugattn.enable(model)
    snugattn.disable(model)
    model.set_attn_implementation("eager")
    if "t5" in name:
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :5]
    with torch.no_grad():
        assert_as_eager(model, inputs, first)


@pytest.mark.parametrize("side", ["left", "right", None])
@pytest.mark.parametrize("name", [*DECODERS, "modernbert"])
def test_training_with_padding_windows_caps_and_sinks(name, side, device):
    with torch.device(device):
        model, inputs = tiny(name), padded(side) if side else {"input_ids": torch.randint(50, (2, 11))}
    assert_as_eager(model, inputs, 2)


def test_t5_trains_its_bias(device):
    with torch.device(device):
        model, inputs = tiny("t5"), padded("right") | {"decoder_input_ids": torch.randint(50, (2, 5))}
    assert_as_eager(model, inputs, 6)
    assert model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.grad.any()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
def test_generation(name, cache, device):
    with torch.device(device):
        inputs = padded("left")
        for given in (inputs, {name: tensor[:1] for name, tensor in inputs.items()}):
            assert_generates_as_eager(tiny(name, "snugattn"), given, cache, 12)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_several_tokens_after_a_cache(name):
    model, inputs = tiny(name), padded("right")
    expected = model(**inputs).logits[:, 7:]
    snugattn.enable(model)
    with served() as calls:
        cache = model(**{name: tensor[:, :7] for name, tensor in inputs.items()}).past_key_values
        found = model(inputs["input_ids"][:, 7:], inputs["attention_mask"], past_key_values=cache).logits
    torch.testing.assert_close(found[0], expected[0], atol=1e-4, rtol=0)
    assert calls.total() == 4


@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_documents_packed_by_their_positions(name, batches, device):
    with torch.device(device):
        positions = torch.cat([torch.arange(length) for length in (7, 1, 5)]).expand(batches, -1)
        model, tokens = tiny(name), torch.randint(50, (batches, 13))
    assert_as_eager(model, {"input_ids": tokens, "position_ids": positions, "use_cache": False}, 2)


def test_a_users_own_float_mask():
    assert_as_eager(
        tiny("llama"), {"input_ids": torch.randint(50, (2, 9)), "attention_mask": torch.randn(2, 1, 9, 9)}, 2
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = tiny("mistral").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_as_eager(model, padded("right") | {"use_cache": False}, 4)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_checkpointing_recomputes_what_a_mode_only_watched(name):
    model, inputs, gradients = tiny(name, "snugattn").train(), padded("right"), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for mode in (Watcher(), contextlib.nullcontext()):
        with mode:
            output = model(**inputs).logits
        gradients.append(torch.autograd.grad(output.sin().mean(), list(model.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace:DeprecationWarning")
@pytest.mark.parametrize("name", ["bert", "mistral"])
@needs_torchscript
def test_torchscript_traces_pytorchs_function_and_any_padding(name):
    model = tiny(name, "snugattn", use_cache=False).requires_grad_(False)

    def run(tokens, padding):
        return model(tokens, attention_mask=padding)[0] * padding[..., None]

    first, second = (tuple(padded(side).values()) for side in ("right", "left"))
    torch.testing.assert_close(torch.jit.trace(run, first, check_trace=False)(*second), run(*second), atol=1e-4, rtol=0)


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "one layer"])
@after_torch_2_6("cannot compile today's transformers as one graph")
def test_compiled(whole, device):
    with torch.device(device):
        model, inputs = tiny("mistral"), padded("right") | {"use_cache": False}
    torch.compiler.reset()
    expected = results(model, inputs)
    snugattn.enable(model)
    (model if whole else model.model.layers[0]).compile(fullgraph=True, backend="aot_eager")
    with served() as calls:
        torch.testing.assert_close(results(model, inputs), expected, atol=1e-4, rtol=1e-4)
    assert calls.total() == 2


@pytest.mark.parametrize("offsets", [(9, 9, 0, 0), (3, 9, 6, 0), (3, 6, 6, 3), (4, 12, 0, 0), (3, 12, 4, 0)], ids=str)
@pytest.mark.parametrize("padding", [False, True])
def test_a_described_mask_has_the_dense_ones_values(offsets, padding):
    utils = transformers.masking_utils
    sizes = dict(zip(("q_length", "kv_length", "q_offset", "kv_offset"), offsets, strict=True))
    given = {"batch_size": 2, "attention_mask": torch.rand(2, 9) > 0.3 if padding else None, **sizes}
    windows = utils.sliding_window_causal_mask_function(WINDOW), utils.sliding_window_bidirectional_mask_function(2)
    for function in (*windows, utils.causal_mask_function, utils.bidirectional_mask_function):
        arguments = given | {"mask_function": function, "allow_is_causal_skip": False}
        mask, dense = transformers_masks.make_mask(**arguments), utils.sdpa_mask(**arguments)
        if function in windows:
            assert (mask.window == transformers_masks.FULL) == (offsets == (3, 12, 4, 0))
        assert torch.equal(mask.contiguous().to("cpu")[:, :, :, :], dense)


def test_a_window_as_long_as_the_sequence_needs_no_mask():
    function = transformers.masking_utils.sliding_window_causal_mask_function(9)
    masks = [
        transformers_masks.make_mask(batch_size=1, q_length=n, kv_length=n, mask_function=function, local_size=9)
        for n in (9, 10)
    ]
    assert masks[0] is None
    assert masks[1][0, 0, 9].tolist() == [False] + [True] * 9


@pytest.mark.parametrize("kind", ["window", "padding", "unknown"])
def test_a_model_that_changes_its_mask_is_obeyed(kind):
    utils, last_two = transformers.masking_utils, torch.arange(5)[None] > 2
    given = {
        "window": {"mask_function": utils.sliding_window_causal_mask_function(2)},
        "padding": {"mask_function": utils.bidirectional_mask_function, "attention_mask": last_two},
        "unknown": {"mask_function": lambda batch, head, query, key: key > 2},
    }[kind]
    mask = transformers_masks.make_mask(batch_size=1, q_length=5, kv_length=5, allow_is_causal_skip=False, **given)
    mask[..., 4, 0] = True
    changed = transformers_described.for_attention(mask, 5, 5)[0, 0]
    assert changed[4].tolist() == [True, False, False, True, True]
    assert not changed[3, 0]


@pytest.mark.parametrize(("name", "calls"), [("bert", 2), ("llama", 2), ("llama4_text", 2), ("t5", 4)])
def test_layers_share_one_constant_mask_on_the_quick_path(name, calls, monkeypatch):
    """Those are an encoder's padding, a decoder's, a pattern that has no description, and cross-attention's padding."""
    tables = []

    def attention(*operands, mask, **options):
        tables.append(band_and_tensor(mask)[1])
        return snugattn.attention(*operands, mask=mask, **options)

    monkeypatch.setattr("snugattn._integrations.transformers.attention", attention)
    inputs = padded("right") | ({"decoder_input_ids": torch.randint(50, (2, 5))} if name == "t5" else {})
    assert_as_eager(tiny(name), inputs, 6 if name == "t5" else 2)
    assert sum(mask_cache.is_constant(table) for table in tables) == calls
    assert tables[0] is tables[1]


@pytest.mark.parametrize("kind", ["padding", "documents"])
@torch.no_grad()
def test_a_long_mask_is_never_dense(kind):
    length, model = 8192, tiny("mistral", "snugattn").model
    inputs = {"attention_mask": torch.arange(length)[None] > 9}
    if kind == "documents":
        inputs = {"position_ids": torch.arange(length)[None] % 3000}
    tokens = torch.randint(50, (1, length))
    assert peak_bytes(lambda: model(tokens, use_cache=False, **inputs), "cpu") < length**2 / 2


def test_models_that_share_a_configuration_are_apart():
    model = tiny("llama")
    other, inputs = type(model)(model.config), padded("right")
    snugattn.enable(model)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    snugattn.disable(model)
    assert model.config._attn_implementation == "eager"
    for one, wanted in ((other, 0), (model, 0), *[(twin, 2) for twin in twins]):
        with served() as calls:
            one(**inputs)
        assert calls.total() == wanted


def test_a_model_with_attention_of_its_own_is_left_as_it_is():
    with torch.device("meta"):
        model = tiny("bloom")
    with pytest.warns(RuntimeWarning, match=r"cannot reach 2 \w+Attention"):
        snugattn.enable(model)
    assert model.config._attn_implementation == "eager"


@torch.no_grad()
def test_a_model_that_takes_any_mask_for_floats_gets_floats():
    assert_as_eager(tiny("deepseek_v4"), padded("right"), 2)


@torch.no_grad()
def test_a_decoder_that_does_not_say_it_is_causal_gets_a_mask():
    with pytest.warns(RuntimeWarning, match="serves only part of this PegasusXModel: cannot reach 1 PegasusXGlobal"):
        model, eager = tiny("pegasus_x", "snugattn"), tiny("pegasus_x")
    eager.load_state_dict(model.state_dict())
    inputs = padded("right") | {"decoder_input_ids": torch.randint(50, (2, 5))}
    with served() as calls:
        torch.testing.assert_close(results(model, inputs), results(eager, inputs), atol=1e-4, rtol=0)
    assert calls.total() == 2


def test_a_sink_for_each_query():
    tensors = [torch.randn(2, 3, 5, size, requires_grad=True) for size in (8, 8, 8, 1)]
    query, key, value, sinks = tensors
    attend = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["snugattn"]
    found = attend(torch.nn.Module(), query, key, value, None, scaling=1.0, is_causal=False, sinks=sinks)[0]
    expected = (torch.cat([query @ key.mT, sinks], -1).softmax(-1)[..., :-1] @ value).transpose(1, 2)
    torch.testing.assert_close(*[(x, torch.autograd.grad(x.sin().sum(), tensors)) for x in (found, expected)])


def test_an_option_that_would_be_ignored_is_refused():
    with pytest.raises(ValueError, match=r"cannot take a choice of keys for each query \(indices=\)"):
        tiny("llama", "snugattn")(**padded("right"), indices=torch.zeros(2, 11, 3))


def test_the_name_is_known_if_transformers_is_imported_first():
    """Every other test here has the opposite order, since conftest.py imports snugattn."""
    run_code("""
        import transformers.modeling_utils
        import snugattn

        assert "snugattn" in transformers.masking_utils.AttentionMaskInterface()
    """)


def test_importing_snugattn_imports_no_library_that_it_attaches_to():
    run_code("import sys, snugattn; assert not {'torch', 'transformers', 'diffusers'} & sys.modules.keys()")
