"""Whether a call is plain eager, or is being traced or transformed.

| Question | True when | What follows |
| is_traced | operators are being recorded, or a tensor has no memory to read | No pinned copies, no CUDA queries |
| is_transformed | torch.func or forward-mode AD is active | `requires_grad` does not show every derivative |
| hides_values | traced, or under torch.func | No value is read, and no tensor is cached |
| needs_operators | traced, or transformed | The call goes through the registered operators |

Other modules ask `torch.compiler.is_compiling()` only around code that Dynamo cannot trace. Every eager call passes
here, so this module reads torch's private names itself, and not through `torch_internals`.
"""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))

_UNBOUNDED = 1 << 62
_DYNAMO_KNOWS_RANGES = torch.__version__ >= "2.8"  # before, it cannot trace a question about a symbol's range
_is_negated, _is_zeros, _is_functional = Tensor.is_neg, Tensor._is_zerotensor, torch._is_functional_tensor


def is_lazy(tensor: Tensor) -> bool:
    """Whether a tensor's memory is not its value: it is negated on reading, stands for zeros, or wraps another tensor.

    PyTorch's dispatcher gives a registered operator the value of such a tensor.
    """
    return _is_negated(tensor) or _is_zeros(tensor) or _is_functional(tensor)


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether Dynamo, a dispatch mode or TorchScript's tracer is active, or a tensor is a subclass, meta or lazy."""
    if is_compiling() or _len_torch_dispatch_stack() or _is_tracing():
        return True
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or (tensor is not None and (tensor.is_meta or is_lazy(tensor))):
            return True
    return False


def is_transformed() -> bool:
    """Whether a tensor may carry a tangent or a batch axis that `requires_grad` does not show."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def hides_values(*tensors: Tensor | None) -> bool:
    """Whether the tensors' values cannot be read, and tensors that are made now must not outlive the call."""
    return is_traced(*tensors) or _are_functorch_transforms_active()


def is_exporting() -> bool:
    """Under Dynamo, PyTorch's function of this name always says yes in some releases. torch 2.6 does not have it."""
    return getattr(torch.compiler, "_is_exporting_flag", False)


def is_certain(claim: bool) -> bool:
    """Whether a claim about sizes holds. One about symbols must hold for all their values, so it adds no guard."""
    if type(claim) is bool and not is_compiling():
        return claim
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # it takes a second to import

    return (_DYNAMO_KNOWS_RANGES or not is_dynamo_compiling()) and statically_known_true(claim)


def at_most(size: int, most: int) -> bool:
    """Whether a size is at most `most`, for a choice that changes no result.

    torch.compile guards on a symbol, and compiles again beyond the limit. But a range that was declared, as for an
    export, must be kept whole, and a size that depends on data has no value. Those are small unless certainly large.
    """
    if type(size) is int and not is_dynamo_compiling():
        return size <= most
    may_guard = is_dynamo_compiling() and _DYNAMO_KNOWS_RANGES and not is_exporting()
    if may_guard and not is_certain(size < _UNBOUNDED):
        from torch.fx.experimental.symbolic_shapes import guard_or_true

        return guard_or_true(size <= most)
    return not is_certain(size > most)


def needs_operators(*tensors: Tensor | None) -> bool:
    """Whether a tracer or a transform must see a call on these tensors. They see only registered operators."""
    # It spells out `is_traced`, `is_lazy` and `is_transformed`, since each of those calls would show in a job's time.
    if is_compiling() or _len_torch_dispatch_stack() or _is_tracing():
        return True
    for x in tensors:
        if x is not None and (
            type(x) not in PLAIN_TYPES or x.is_meta or _is_negated(x) or _is_zeros(x) or _is_functional(x)
        ):
            return True
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()
