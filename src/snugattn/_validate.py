"""Checks of arguments. Every error names the argument, what it was and what is expected."""

import math
import numbers
from collections.abc import Sequence

import torch

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def tensor(name: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if value.is_nested else value.layout} one")
    return value


def operands(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    if query.dtype not in DTYPES:
        raise TypeError(f"query must be float16, bfloat16, float32 or float64, got {query.dtype}")
    for name, operand in (("query", query), ("key", key), ("value", value)):
        if operand.ndim != 4:
            raise ValueError(f"{name} must have 4 axes (batch, heads, length, head size), got {tuple(operand.shape)}")
        if operand.dtype != query.dtype:
            raise TypeError(f"{name} must have the query's dtype, {query.dtype}, got {operand.dtype}")
        same_device(name, operand, query)
    batches, heads, _, head_size = query.shape
    key_batches, key_heads, _, key_size = key.shape
    if key_batches != batches or key_size != head_size:
        raise ValueError(
            f"key must have the query's batch size, {batches}, and head size, {head_size}, got {tuple(key.shape)}"
        )
    if value.shape[:3] != key.shape[:3]:
        raise ValueError(
            f"value must have the key's batch size, heads and length, {tuple(key.shape[:3])}, got {tuple(value.shape)}"
        )
    if key_heads != heads and (key_heads == 0 or heads % key_heads != 0):
        raise ValueError(f"key must have a number of heads that divides the query's {heads}, got {key_heads}")


def same_device(name: str, value: torch.Tensor, query: torch.Tensor) -> None:
    if value.device != query.device:
        raise ValueError(f"{name} must be on the query's device, {query.device}, got {value.device}")


def broadcast(name: str, table: torch.Tensor, scores: Sequence[int]) -> torch.Tensor:
    """A mask or bias with as many axes as the scores have."""
    missing = len(scores) - table.ndim
    if missing < 0 or any(size != 1 and size != full for size, full in zip(table.shape, scores[missing:], strict=True)):
        raise ValueError(
            f"{name} must broadcast to the scores' (batch, heads, queries, keys), {tuple(scores)}, "
            f"got {tuple(table.shape)}"
        )
    return table[(None,) * missing] if missing else table


def _number(name: str, value: object) -> float:
    if isinstance(value, (float, int, torch.SymFloat, torch.SymInt, numbers.Real)):
        return float(value)
    if isinstance(value, torch.Tensor) and value.ndim == 0 and not value.requires_grad:
        return float(value)
    raise TypeError(f"{name} must be a number that needs no gradient, got {type(value).__name__}")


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
