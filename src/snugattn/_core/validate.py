"""Checks of arguments. Every error names the argument, what it was and what is expected."""

import math
import numbers
from collections.abc import Sequence

import torch
from torch.autograd import forward_ad

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LEAST_CAP = 1e-15  # scores are divided by the cap in float32


def tensor(name: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if value.is_nested else value.layout} one")
    return value


def operands(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    if query.dtype not in DTYPES:
        raise TypeError(f"query must be float16, bfloat16, float32 or float64, got {query.dtype}")
    device = query.device
    for name, operand in (("query", query), ("key", key), ("value", value)):
        if operand.ndim != 4:
            raise ValueError(f"{name} must have 4 axes (batch, heads, length, head size), got {tuple(operand.shape)}")
        if operand.dtype != query.dtype:
            raise TypeError(f"{name} must have the query's dtype, {query.dtype}, got {operand.dtype}")
        same_device(name, operand, device)
    batches, heads, _, head_size = query.shape
    key_batches, key_heads, keys, key_size = key.shape
    value_batches, value_heads, values, _ = value.shape
    if key_batches != batches or key_size != head_size:
        raise ValueError(
            f"key must have the query's batch size, {batches}, and head size, {head_size}, got {tuple(key.shape)}"
        )
    if value_batches != key_batches or value_heads != key_heads or values != keys:
        raise ValueError(
            f"value must have the key's batch size, heads and length, {tuple(key.shape[:3])}, got {tuple(value.shape)}"
        )
    if key_heads != heads and (key_heads == 0 or heads % key_heads != 0):
        swapped = keys > 0 and query.shape[2] % keys == 0
        hint = "; if they are (batch, length, heads, head size), pass each as .transpose(1, 2)" if swapped else ""
        raise ValueError(f"key must have a number of heads that divides the query's {heads}, got {key_heads}{hint}")


def floats(name: str, value: object, hint: str = "") -> torch.Tensor:
    found = tensor(name, value)
    if found.dtype not in DTYPES:
        raise TypeError(f"{name} must be a float tensor, got {found.dtype}{hint}")
    return found


def same_device(name: str, value: torch.Tensor, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(f"{name} must be on the query's device, {device}, got {value.device}")


def head_logits(name: str, value: object, query: torch.Tensor) -> torch.Tensor:
    logits = floats(name, value)
    same_device(name, logits, query.device)
    if logits.shape != query.shape[1:2]:
        raise ValueError(f"{name} must have one logit for each head, ({query.shape[1]},), got {tuple(logits.shape)}")
    return logits


def alibi(value: object, query: torch.Tensor, sequences: int | None = None) -> torch.Tensor:
    """Checks ALiBi slopes, and returns them as (B or 1, H). B is `sequences`, or else the query's batch size."""
    slopes = floats("alibi", value)
    same_device("alibi", slopes, query.device)
    batches, heads = query.shape[0] if sequences is None else sequences, query.shape[1]
    # Shapes of two lengths are never compared, or an export would demand that the batch size is not the head count.
    if slopes.shape not in (((1, heads), (batches, heads)) if slopes.ndim == 2 else ((heads,),)):
        raise ValueError(f"alibi must have the shape ({heads},) or ({batches}, {heads}), got {tuple(slopes.shape)}")
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi must not require a gradient, since it gets none; detach it, or train a bias= instead")
    return slopes if slopes.ndim == 2 else slopes[None]


def broadcast(name: str, table: torch.Tensor, scores: Sequence[int]) -> torch.Tensor:
    """Checks that a mask or bias broadcasts to the scores, and returns it with as many axes as they have."""
    missing = len(scores) - table.ndim
    fits = missing >= 0
    for size, full in zip(table.shape, scores[missing:], strict=False):
        if size != 1 and size != full:
            fits = False
    if not fits:
        padding = len(scores) == 4 and table.shape == (scores[0], scores[3])
        hint = f"; for (batch, keys) padding, pass {name}[:, None, None]" if padding else ""
        raise ValueError(
            f"{name} must broadcast to the scores' (batch, heads, queries, keys), {tuple(scores)}, "
            f"got {tuple(table.shape)}{hint}"
        )
    return table[(None,) * missing] if missing else table


def has_tangent(value: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(value).tangent is not None


def _number(name: str, value: object) -> float:
    if isinstance(value, (float, int, torch.SymFloat, torch.SymInt, numbers.Real)):
        return float(value)
    if isinstance(value, torch.Tensor) and value.ndim == 0 and not value.requires_grad and not has_tangent(value):
        return float(value)
    raise TypeError(f"{name} must be a number that needs no derivative, got {type(value).__name__}")


def count(name: str, value: object, hint: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    number = value if isinstance(value, (int, torch.SymInt)) else int(value)
    if number < 0:
        raise ValueError(f"{name} must not be negative, got {number}{hint}")
    return number  # type: ignore[return-value]


def counts(name: str, values: Sequence[int] | None) -> None:
    for index, number in enumerate(values or ()):
        count(f"{name}[{index}]", number)


def offsets(name: str, values: Sequence[int] | None) -> None:
    """Checks cu_seqlens, unless they are None because the host cannot read them."""
    counts(name, values)
    for index in range(1, len(values or ())):
        if values and values[index] < values[index - 1]:
            raise ValueError(
                f"{name} must not decrease, got {values[index]} after {values[index - 1]}; "
                "offsets are the running sum of the lengths, starting from 0"
            )


def offsets_within(name: str, values: Sequence[int], total: int, tokens: str) -> None:
    offsets(name, values)
    if values[-1] > total:
        raise ValueError(f"{name} must not go beyond the {total} {tokens}, got {values[-1]}")


def integers(name: str, value: torch.Tensor, axes: int) -> torch.Tensor:
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got {value.dtype}")
    if tensor(name, value).ndim != axes:
        raise ValueError(f"{name} must have {'1 axis' if axes == 1 else f'{axes} axes'}, got {tuple(value.shape)}")
    return value


def cap(name: str, value: object) -> float:
    number = _number(name, value)
    if not _LEAST_CAP <= number <= 1 / _LEAST_CAP:
        raise ValueError(
            f"{name} must be between {_LEAST_CAP:g} and {1 / _LEAST_CAP:g}, or None for no cap, got {number}"
        )
    return number


def scale(value: object, head_size: int) -> float:
    if value is None:
        return 1.0 / math.sqrt(max(head_size, 1))
    number = _number("scale", value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"scale must be finite, got {number}")
    return number


def probability(name: str, value: object) -> float:
    number = _number(name, value)
    if not 0.0 <= number <= 1.0:
        raise ValueError(f"{name} must be between 0 and 1, got {number}")
    return number
