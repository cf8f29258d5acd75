"""A user's program that asks transformers for "flash_attention_2", and checks each named model against eager attention.

python transformers_program.py DEVICE MODEL...
"""

import sys
from unittest import mock

import torch
from torch.testing import assert_close

import snugattn

from support.language import assert_batches_as_eager, tiny, transformers
from support.sites import served

DEVICE, *MODELS = sys.argv[1:]
DOCUMENTS = (7, 1, 5)


def results(model, *calls):
    """The outputs of these calls at every token that is no padding, and the parameters' gradients."""
    model.zero_grad()
    rows = [model(**x)[0][x.get("attention_mask", torch.ones_like(x["input_ids"])).bool()] for x in calls]
    torch.cat(rows).sin().mean().backward()
    return [torch.cat(rows).detach(), *(x.grad for x in model.parameters() if x.grad is not None)]


def check_training(model, eager, inputs, *reference_calls):
    with served() as calls:
        found = results(model, inputs)
    assert calls.total() == model.config.num_hidden_layers
    for one, other in zip(found, results(eager, *reference_calls or [inputs]), strict=True):
        assert (one - other).norm() <= 1e-4 * other.norm() + 1e-8


def check_generation(model, eager, inputs):
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    with served() as calls:
        found = model.generate(**inputs, **options).logits
    assert calls.total() == 6 * model.config.num_hidden_layers
    assert_close(found, eager.generate(**inputs, **options).logits, atol=5e-4, rtol=1e-5)


def check(name):
    torch.manual_seed(0)
    eager, model = tiny(name), tiny(name, "flash_attention_2")
    model.load_state_dict(eager.state_dict())
    eager, model = eager.to(DEVICE), model.to(DEVICE)
    tokens, present = (
        torch.randint(3, 50, (2, 13)).to(DEVICE),
        (torch.arange(13) < torch.tensor([[13], [6]])).to(DEVICE),
    )
    plain, left_padded = {"input_ids": tokens}, {"input_ids": tokens, "attention_mask": present.flip(1).long()}
    check_training(model, eager, plain)
    check_training(model, eager, plain | {"attention_mask": present.long()})
    documents = [{"input_ids": x} for x in tokens[:1].split(DOCUMENTS, 1)]
    for with_offsets in (False, True) if model.can_generate() else (True,):  # ModernBERT's layers get no positions
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)
        packed = collator([{"input_ids": x["input_ids"][0].tolist()} for x in documents])
        packed = {key: x.to(DEVICE) if torch.is_tensor(x) else x for key, x in packed.items() if key != "labels"}
        check_training(model, eager, packed, *documents)
    if model.can_generate():
        check_generation(model, eager, plain)
        check_generation(model, eager, left_padded)
    if name == "llama":  # it decodes with flash_attn_with_kvcache, and on a GPU in CUDA graphs
        assert_batches_as_eager(model, eager)


if DEVICE == "cpu":  # transformers offers flash-attn only where there is a GPU. It remembers the answer
    with mock.patch("transformers.utils.import_utils.is_torch_cuda_available", return_value=True):
        assert transformers.utils.is_flash_attn_2_available()
    requirements = transformers.modeling_flash_attention_utils.FLASH_ATTENTION_COMPATIBILITY_MATRIX[2]
    requirements["supported_devices"] = [(lambda: True, "cpu")]
    transformers.generation.continuous_batching.initialization.is_torch_xpu_available = lambda: True  # a block table
for name in MODELS:
    print(name, flush=True)
    check(name)
assert sys.modules["flash_attn"] is snugattn.flash_attn
