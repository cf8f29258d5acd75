"""Vision towers that split their tokens by `cu_seqlens` make one packed call for each block."""

import copy
import inspect
import pickle

import pytest
import torch

import snugattn

from support.language import transformers
from support.other_devices import play
from support.recording import python_calls
from support.sites import Watcher, served
from support.versions import after_torch_2_6

BLOCKS = 3
GRIDS = [[1, 6, 8], [1, 4, 2], [1, 2, 4], [1, 2, 2]]  # (frames, rows, columns) of each picture
_SIZES = {"depth": BLOCKS, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1, "initializer_range": 0.3}
_WIDE = {"hidden_size": 32, "intermediate_size": 16, "out_hidden_size": 32}
_TOWERS = {
    "qwen2_vl": ("Qwen2VisionTransformerPretrainedModel", {"embed_dim": 32, "hidden_size": 32}),
    "qwen2_5_vl": (
        "Qwen2_5_VisionTransformerPretrainedModel",
        _WIDE | {"window_size": 8, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": ("Qwen3VLVisionModel", _WIDE | {"num_position_embeddings": 16, "deepstack_visual_indexes": [1]}),
    "glm4v": ("Glm4vVisionModel", _WIDE | {"image_size": 8}),
}


def tower(name, implementation="eager"):
    class_name, options = _TOWERS[name]
    kind = getattr(getattr(getattr(transformers.models, name), f"modeling_{name}"), class_name)
    torch.manual_seed(0)
    return kind(kind.config_class(**_SIZES, **options, attn_implementation=implementation))


def results(model, grids=GRIDS, **keywords):
    """The output and the parameters' gradients, and the number of calls that we served."""
    grids = torch.tensor(grids, device=model.device)
    patches = torch.randn(int(grids.prod(1).sum()), 12, generator=torch.Generator().manual_seed(0), device="cpu")
    model.zero_grad()
    with served() as calls:
        output = model(patches.to(model.device), grids, **keywords).pooler_output
    output.sin().mean().backward()
    return [output.detach(), *(x.grad for x in model.parameters() if x.grad is not None)], calls.total()


def assert_as_eager(model, eager, calls=BLOCKS, **inputs):
    (found, counted), (expected, uncounted) = results(model, **inputs), results(eager, **inputs)
    assert (counted, uncounted) == (calls, 0)
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= 1e-4 * other.norm() + 1e-7


@pytest.mark.parametrize("name", _TOWERS)
def test_one_call_for_each_block(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # its convolutions round to TF32
    eager, by_name, enabled = (tower(name, way).to(device) for way in ("eager", "snugattn", "sdpa"))
    snugattn.enable(enabled)
    assert_as_eager(by_name, eager)
    assert_as_eager(enabled, eager, grids=GRIDS[:1])


def test_the_offsets_are_read_once_in_a_pass_and_anew_in_the_next():
    model, eager = tower("qwen2_vl", "snugattn"), tower("qwen2_vl")
    offsets = torch.tensor([0, 48, 56, 64, 68], dtype=torch.int32)
    assert python_calls(lambda: results(model, cu_seqlens=offsets)).count("_in_one_piece") == 1
    offsets[1] = 20
    assert_as_eager(model, eager, cu_seqlens=offsets)


def test_offsets_that_miss_some_tokens_still_get_the_layers_error():
    with pytest.raises(RuntimeError, match="split_with_sizes"):
        results(tower("qwen2_vl", "snugattn"), cu_seqlens=torch.tensor([0, 48, 60]))


def test_the_offsets_of_packed_text_do_not_reach_a_tower():
    offsets = torch.tensor([0, 5, 68])
    assert_as_eager(tower("qwen2_vl", "snugattn"), tower("qwen2_vl"), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = tower("qwen2_5_vl", "snugattn")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_as_eager(model, tower("qwen2_5_vl"))


@after_torch_2_6("cannot compile today's transformers")
def test_a_compiled_block():
    torch.compiler.reset()
    model = tower("qwen2_5_vl", "snugattn")
    model.blocks[0].compile(backend="aot_eager")
    assert_as_eager(model, tower("qwen2_5_vl"))


def test_whoever_intercepts_pytorchs_function_sees_each_piece():
    model = tower("qwen2_vl", "snugattn")
    with Watcher() as watcher:
        results(model)
    assert watcher.lengths == [48, 8, 8, 4] * BLOCKS


def test_checkpointing_recomputes_the_pieces_that_a_mode_saw():
    model, eager = tower("qwen2_vl", "snugattn"), tower("qwen2_vl")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with Watcher():
        assert_as_eager(model, eager, calls=len(GRIDS) * BLOCKS)
    assert_as_eager(model, eager)


def test_saving_copying_and_disabling(tmp_path):
    model, eager = tower("qwen2_5_vl"), tower("qwen2_5_vl")
    snugattn.enable(model)
    for folder, one in (("ours", model), ("eager", eager)):
        one.save_pretrained(tmp_path / folder)
    for file in (tmp_path / "eager").iterdir():
        assert file.read_bytes() == (tmp_path / "ours" / file.name).read_bytes()
    assert_as_eager(copy.deepcopy(model), eager)
    snugattn.disable(model)
    assert_as_eager(model, eager, calls=0)


@pytest.mark.parametrize("way", ["unpickled", "chosen later"])
def test_a_tower_whose_classes_have_not_met_snugattn(way, monkeypatch):
    stored, model = pickle.dumps(tower("qwen2_vl", "snugattn")), tower("qwen2_vl")
    layer = type(model.blocks[0].attn)
    monkeypatch.setattr(layer, "forward", inspect.unwrap(layer.forward))
    if way == "unpickled":
        model = pickle.loads(stored)
    else:
        model.set_attn_implementation("snugattn")
    assert_as_eager(model, tower("qwen2_vl"))


def test_pytorch_gets_each_picture_on_a_device_without_our_kernels(monkeypatch):
    play(monkeypatch)
    with served() as calls:
        found, _ = results(tower("qwen2_vl", "snugattn"))
    torch.testing.assert_close(found, results(tower("qwen2_vl", "sdpa"))[0])
    assert calls == {"stock": BLOCKS * len(GRIDS)}
