"""`enable` on diffusers' models: the same results as stock, with every call served, whatever is done to them next."""

import contextlib
import copy
import pickle
import threading

import pytest
import torch

import snugattn

from support import diffusion
from support.diffusion import FAMILIES, assert_same, diffusers, flux, sd15, wan_vae
from support.sites import ON_TURING, served
from support.versions import after_torch_2_6

pytestmark = pytest.mark.filterwarnings("error:snugattn. (cannot|found):RuntimeWarning")
# One for each way to attention: a processor that calls PyTorch, the dispatcher, and a module's own forward.
each_route = pytest.mark.parametrize("family", [sd15, flux, wan_vae])


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def assert_served(tiny, expected, calls, model=None):
    with served() as counted:
        assert_same(tiny.run(model), expected)
    assert counted.total() == calls
    return counted


def enabled(family):
    """Returns the model with snugattn enabled, and a stock copy."""
    tiny = family()
    stock = tiny._replace(model=copy.deepcopy(tiny.model))
    snugattn.enable(tiny.model)
    return tiny, stock


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_on_and_off(family, device):
    with torch.device(device):
        tiny = family()
    expected, kinds = tiny.run(), [type(module) for module in tiny.model.modules()]
    names = snugattn.enable(tiny.model)
    assert snugattn.enable(tiny.model) == names
    assert all("Attention" in type(tiny.model.get_submodule(name)).__name__ for name in names)
    counted = assert_served(tiny, expected, tiny.calls)
    assert device == "cpu" or counted.keys() <= ({"torch", "tiled"} if ON_TURING else {"triton"})
    snugattn.disable(tiny.model)
    assert [type(module) for module in tiny.model.modules()] == kinds
    assert_served(tiny, expected, 0)


@pytest.mark.parametrize("xl", [False, True], ids=["SD", "SDXL"])
def test_a_whole_pipeline(tmp_path, capsys, xl):
    pipeline = diffusion.pipeline(tmp_path, xl)

    def image():
        with served() as calls:
            generator = torch.Generator().manual_seed(1)
            made = pipeline("a cat", num_inference_steps=2, guidance_scale=1, generator=generator, output_type="pt")
        return made.images, calls.total()

    expected, _ = image()
    snugattn.enable(pipeline)
    said = capsys.readouterr().err
    assert all(
        part in said for part in ("8 Attention in unet", "2 Attention in vae", "2 CLIPAttention in text_encoder")
    )
    torch.testing.assert_close(image(), (expected, 2 * 8 + 1 + (4 if xl else 2)), atol=1e-4, rtol=0)
    pipeline.save_pretrained(tmp_path / "saved")
    assert not any("snugattn" in file.read_text() for file in (tmp_path / "saved").glob("*/config.json"))
    snugattn.disable(pipeline)
    torch.testing.assert_close(image(), (expected, 0), atol=0, rtol=0)


def add_lora(tiny):
    lora = pytest.importorskip("peft").LoraConfig(r=2, target_modules=["to_k", "to_v"], init_lora_weights=False)
    tiny.model.add_adapter(lora)


def fuse(tiny):
    tiny.model.fuse_qkv_projections()


def fuse_and_unfuse(tiny):
    tiny.model.fuse_qkv_projections()
    tiny.model.unfuse_qkv_projections()


def checkpoint(tiny):
    tiny.model.enable_gradient_checkpointing()


def checkpoint_reentrantly(tiny):
    def function(module, *inputs):
        return torch.utils.checkpoint.checkpoint(module, *inputs, use_reentrant=True)

    tiny.model.enable_gradient_checkpointing(function)


@pytest.mark.parametrize(
    ("family", "change", "calls"),
    [
        *[(family, change, calls) for family, calls in ((sd15, 8), (flux, 2)) for change in (add_lora, fuse)],
        (sd15, fuse_and_unfuse, 8),
        (sd15, checkpoint, 16),
        (flux, checkpoint, 4),
        (flux, checkpoint_reentrantly, 4),
    ],
)
def test_what_is_done_afterwards(family, change, calls):
    tiny, stock = enabled(family)
    for one in (tiny, stock):
        torch.manual_seed(1)
        change(one)
    expected = stock.run()
    assert_served(tiny, expected, calls)
    snugattn.disable(tiny.model)
    assert_served(tiny, expected, 0)


def test_an_ip_adapter_loaded_and_unloaded(tmp_path):
    ours = diffusion.pipeline(tmp_path)
    stock = copy.deepcopy(ours)
    snugattn.enable(ours)
    width = diffusion.WIDTH
    projection = {"proj.weight": torch.randn(4 * width, 8), "proj.bias": torch.randn(4 * width)}
    projection |= {"norm.weight": torch.ones(width), "norm.bias": torch.zeros(width)}
    keys = {f"{number}.to_{x}_ip.weight": torch.randn(80, width) / 4 for number in (1, 3, 5, 7) for x in "kv"}
    plain = sd15()
    tiny = plain._replace(inputs={**plain.inputs, "added_cond_kwargs": {"image_embeds": [torch.randn(2, 1, 8)]}})
    for pipeline in (ours, stock):
        pipeline.unet._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": keys}])
        pipeline.set_ip_adapter_scale(0.7)
    assert ours.unet.state_dict().keys() == stock.unet.state_dict().keys()
    assert_served(tiny, tiny.run(stock.unet), 12, ours.unet)
    assert_served(tiny, tiny.run(stock.unet), 12, pickle.loads(pickle.dumps(ours.unet)))
    for pipeline in (ours, stock):
        pipeline.unload_ip_adapter()
    assert_served(plain, plain.run(stock.unet), 8, ours.unet)


@each_route
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_duplicate_has_its_own_weights_and_switch(family, duplicate):
    tiny, stock = enabled(family)
    twin = duplicate(tiny.model)
    snugattn.disable(tiny.model)
    with torch.no_grad():
        for weight in tiny.model.parameters():
            weight.zero_()
    assert_served(tiny, stock.run(), tiny.calls, twin)


def test_a_pickle_of_the_first_release_opens():
    stored = b"csnugattn._integrations.rebinding\nrevive\n(cdiffusers.models.attention_processor\nAttnProcessor2_0\ntR."
    tiny = sd15()
    expected = tiny.run()
    tiny.model.set_attn_processor(pickle.loads(stored))
    assert_served(tiny, expected, tiny.calls)


def test_other_models_are_left_alone_though_they_share_a_processor():
    tiny, other = sd15(), sd15()
    processor = diffusers.models.attention_processor.AttnProcessor2_0()
    for one in (tiny, other):
        one.model.set_attn_processor(processor)
    expected = other.run()
    snugattn.enable(tiny.model)
    assert_served(other, expected, 0)


def test_another_thread():
    tiny, _ = enabled(flux)
    with served() as calls:
        thread = threading.Thread(target=tiny.run)
        thread.start()
        thread.join()
    assert calls.total() == tiny.calls


def offload_by_layer(model, device):
    pytest.importorskip("accelerate").cpu_offload(model, device)


def offload_by_group(model, device):
    diffusers.hooks.apply_group_offloading(model, device, offload_type="leaf_level")


def hook_every_module(model, device):
    accelerate = pytest.importorskip("accelerate")
    for module in model.modules():
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
        diffusers.hooks.HookRegistry.check_if_exists_or_initialize(module).register_hook(
            diffusers.hooks.ModelHook(), "x"
        )
    model.to(device)


@each_route
@pytest.mark.parametrize("offload", [offload_by_layer, offload_by_group, hook_every_module])
@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_offloading(family, offload, first, device):
    tiny = family()
    inputs = {name: tensor.to(device) for name, tensor in tiny.inputs.items()}

    @torch.no_grad()
    def run(model):
        with served() as calls:
            return (tiny.method(model, **inputs) if tiny.method else model(**inputs))[0], calls

    expected, _ = run(copy.deepcopy(tiny.model).to(device))
    for step in (lambda model: offload(model, torch.device(device)), snugattn.enable)[:: 1 if first else -1]:
        step(tiny.model)
    for wanted in (tiny.calls, 0):
        output, calls = run(tiny.model)
        assert_same([output], [expected])
        assert calls.total() == wanted
        snugattn.disable(tiny.model)


@pytest.mark.parametrize("family", [diffusion.pixart, flux])
@after_torch_2_6("cannot compile today's diffusers as one graph")
def test_compiled_whole_with_checkpointing(family, device):
    with torch.device(device):
        tiny, stock = enabled(family)
    for one in (tiny, stock):
        checkpoint(one)
    torch.compiler.reset()
    compiled = torch.compile(tiny.model, fullgraph=True, backend="aot_eager")
    assert_served(tiny, stock.run(), 2 * tiny.calls, compiled)


@torch.no_grad()
def test_a_model_that_was_compiled_first_is_compiled_again():
    block, frames = wan_vae().model.decoder.mid_block.attentions[0], torch.randn(1, 12, 1, 3, 3)
    compiled = torch.compile(block, fullgraph=True, backend="eager")
    expected = compiled(frames)
    for switch, wanted in ((snugattn.enable, 1), (snugattn.disable, 0)):
        switch(compiled)
        with served() as calls:
            torch.testing.assert_close(compiled(frames), expected)
        assert calls.total() == wanted


def test_the_dispatcher_reads_two_axes_as_padding():
    tiny, stock = enabled(flux)
    tiny.inputs["joint_attention_kwargs"] = {"attention_mask": torch.rand(2, 23) > 0.3}
    assert_served(tiny, stock.run(), 2)


def test_slicing_is_named_with_its_remedy():
    tiny = sd15()
    tiny.model.set_attention_slice(1)
    with pytest.warns(RuntimeWarning, match=r"cannot reach 8 Attention, such as down_.*disable_attention_slicing"):
        assert snugattn.enable(tiny.model) == []


def attend_in_a_helper(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x)


class Indirect(torch.nn.Module):
    def forward(self, x):
        return attend_in_a_helper(x)


def test_any_module_that_calls_pytorchs_attention():
    model, x = torch.nn.Sequential(Indirect(), Indirect()), torch.randn(2, 5, 8)
    expected = model(x)
    assert snugattn.enable(model) == ["0", "1"]
    with served() as calls:
        torch.testing.assert_close(model(x), expected)
        attend_in_a_helper(x)
    assert calls.total() == 2


def test_what_has_no_attention_to_reach():
    with pytest.warns(RuntimeWarning, match="found no attention in this Linear"):
        snugattn.enable(torch.nn.Linear(2, 2))
    with pytest.warns(RuntimeWarning, match="cannot reach 1 MultiheadAttention.*patch_torch"):
        snugattn.enable(torch.nn.TransformerEncoderLayer(8, 2))
    for function in (snugattn.enable, snugattn.disable, snugattn.preflight):
        with pytest.raises(TypeError, match="model must be a torch module, or a pipeline that holds one, got str"):
            function("stable-diffusion")


@pytest.mark.parametrize("way", ["patch", "enable first", "enable last"])
@pytest.mark.parametrize(
    ("family", "blocks"), [(sd15, "mid_block.attentions.0.transformer_blocks"), (flux, "transformer_blocks")]
)
def test_skipping_the_scores_as_perturbed_attention_guidance_does(family, blocks, way):
    tiny = family()
    for layer in tiny.model.get_submodule(blocks).modules():
        vars(layer).setdefault("is_cross_attention", False)  # diffusers asks for it, and Flux's layers lack it
    unskipped, stock = tiny.run(), tiny._replace(model=copy.deepcopy(tiny.model))
    skip = diffusers.hooks.LayerSkipConfig([0], blocks, skip_attention=False, skip_attention_scores=True, skip_ff=False)
    if way == "enable first":
        snugattn.enable(tiny.model)
    for model in (tiny.model, stock.model):
        diffusers.hooks.apply_layer_skip(model, skip)
    if way == "enable last":
        snugattn.enable(tiny.model)
    expected = stock.run()
    assert not torch.allclose(expected[0], unskipped[0], atol=1e-4)
    with snugattn.patch_torch() if way == "patch" else contextlib.nullcontext():
        assert_served(tiny, expected, tiny.calls - 1)


def test_the_default_processors_can_be_set_on_a_converted_model():
    tiny, stock = enabled(sd15)
    tiny.model.set_default_attn_processor()
    assert_served(tiny, stock.run(), 0)
