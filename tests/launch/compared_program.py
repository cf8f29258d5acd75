"""A program that uses attention in awkward places, and prints a digest of all that it could notice of being timed."""

import gc
import hashlib
import json
import pickle
import threading
import weakref

import torch
import xformers.ops
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import snugattn

torch.set_num_threads(1)
torch.manual_seed(0)
seen = {}


def note(name, *tensors):
    data = b"".join(bytes(x.detach().contiguous().view(torch.uint8).flatten().tolist()) for x in tensors)
    seen[name] = hashlib.sha256(data + bytes(torch.get_rng_state().tolist())).hexdigest()


def operand(length, **options):
    return torch.randn(1, 2, length, 8, **options)


def attend(x, **options):
    return functional.scaled_dot_product_attention(x, x, x, **options)


for reentrant, length in ((False, 4), (True, 8)):
    x, bias, hooked = operand(length, requires_grad=True), torch.randn(length, length, requires_grad=True), []
    x.register_hook(hooked.append)
    for _ in range(3):
        checkpoint(
            lambda x, b: attend(x, attn_mask=b, dropout_p=0.5), x, bias, use_reentrant=reentrant
        ).sum().backward()
    note(f"checkpoint {reentrant}", x.grad, bias.grad, *hooked)

x, packed = operand(12, requires_grad=True), []
with (
    torch.autocast("cpu"),
    torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(0) or t.detach(), lambda t: t),
):
    y = attend(x, is_causal=True)
(gradient,) = torch.autograd.grad(y.float().square().sum(), x, create_graph=True)
note("autocast", y, gradient, torch.tensor([len(packed)]))

with torch.inference_mode():
    x, mask = operand(16), torch.rand(16, 16) < 0.7
    note("inference", attend(x, attn_mask=mask), attend(x, attn_mask=mask))

gc.disable()
x, mask = operand(24, requires_grad=True), torch.rand(24, 24) < 0.7
references = [weakref.ref(x.untyped_storage()), weakref.ref(mask.untyped_storage())]
attend(attend(x, attn_mask=mask), attn_mask=mask)
del x, mask
seen["freed"] = [reference() is None for reference in references]
gc.enable()


class Subclass(torch.Tensor):
    pass


class Spy(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls += "attention" in function.__name__
        return function(*args, **kwargs or {})


x = operand(32)
note("vmap", torch.vmap(attend)(x[None]))
note("subclass", attend(x.as_subclass(Subclass)))
note("softcap", snugattn.attention(x, x, x, softcap=2.0))
note("xformers", xformers.ops.memory_efficient_attention(x, x, x, xformers.ops.LowerTriangularMask()))
for function in (attend, lambda x: snugattn.attention(x, x, x)):
    note("compiled", torch.compile(function, backend="eager", fullgraph=True)(x))
with Spy() as spy:
    snugattn.attention(x, x, x)
seen["mode"] = spy.calls

x, outputs = operand(48), []
threads = [threading.Thread(target=lambda: outputs.extend(attend(x) for _ in range(5))) for _ in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
note("threads", *outputs)

seen["pickled"] = pickle.loads(pickle.dumps(snugattn.attention)) is snugattn.attention
seen["stats"] = snugattn.stats()
print(json.dumps(seen))
functional.scaled_dot_product_attention(x, x[..., :3], x)
