"""SageAttention and comfy-kitchen as peers of int8. Neither has a backward, and both quantise within the timed call."""

from types import ModuleType

from ..case import Attend, Case
from . import operands

_LARGEST_SAGE_HEAD, _LARGEST_KITCHEN_HEAD = 128, 256


def sageattention(module: ModuleType, case: Case, mode: str) -> Attend | None:
    w = case.workload
    has_options = w.is_sparse or w.is_beyond_stock or w.padding or w.dropout
    if mode != "forward" or has_options or not operands.can_be_stated(case) or w.head_size > _LARGEST_SAGE_HEAD:
        return None
    # Release 1.0.6 subtracts the keys' mean in place. That changes no weight, so one copy serves all of its calls.
    query, key, value = case.query.detach(), case.key.detach().clone(), case.value.detach()
    return lambda case: module.sageattn(query, key, value, tensor_layout="HND", is_causal=w.causal)


def comfy_kitchen(module: ModuleType, case: Case, mode: str) -> Attend | None:
    """It takes one mask or bias as a tensor, and has no other form for a causal mask."""
    w = case.workload
    tables = [table.detach() for table in (case.mask, case.bias) if table is not None]
    has_options = case.pattern is not None or w.is_beyond_stock or w.dropout or len(tables) > 1
    if mode != "forward" or has_options or w.head_size > _LARGEST_KITCHEN_HEAD:
        return None
    query, key, value = (x.detach() for x in (case.query, case.key, case.value))
    options = {"attn_mask": tables[0]} if tables else {}
    return lambda case: module.int8_attention(query, key, value, **options)
