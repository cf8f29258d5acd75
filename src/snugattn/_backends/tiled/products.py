"""Batched matmuls, added to a total, and the settings that they need."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

FEW_ROWS = 16  # under this many, BLAS keeps several partial sums for each product
_SHORT_SUM = 32  # features
_SMALL_PRODUCT = 1 << 19  # multiplications, which take a CPU about as long as the calls for short sums would


class _Float32Sums:
    """Turns `allow_fp16_accumulation` off while any thread is inside.

    With it on, cuBLAS would add up a long row in float16, and PyTorch refuses a product that returns float32.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._was_on = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            if getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False):  # new in torch 2.7
                torch.backends.cuda.matmul.allow_fp16_accumulation, self._was_on = False, True

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._was_on and not self._inside:
                torch.backends.cuda.matmul.allow_fp16_accumulation, self._was_on = True, False


_float32_sums = _Float32Sums()


@contextmanager
def in_own_precision(device: torch.device, operand_dtype: torch.dtype) -> Iterator[None]:
    """Keeps autocast and float16 accumulation from lowering the precision that a plan has chosen."""
    with (
        torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext(),
        _float32_sums if operand_dtype == torch.float16 else nullcontext(),
    ):
        yield


def multiply(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """total = beta * total + alpha * left @ right, where the operands may be narrower than the total.

    With a beta of 0 the total may be unwritten memory. It is then no input, since Apple's back end would read it.
    cuBLAS never does, and there PyTorch would first fill the whole total from any other addend.
    """
    addend = total if beta or total.is_cuda else total.new_zeros(()).expand_as(total)
    if left.dtype == total.dtype:
        return torch.baddbmm(addend, left, right, beta=beta, alpha=alpha, out=total)
    return torch.baddbmm(addend, left, right, total.dtype, beta=beta, alpha=alpha, out=total)


def dot_products(total: Tensor, left: Tensor, right: Tensor, group: int, alpha: float, beta: float = 0.0) -> Tensor:
    """`multiply` by the transpose of `right`, where the rows of `left` are the queries of a whole group.

    BLAS keeps several partial sums over the features if it is given few rows, and otherwise one, which is twice as
    far off. A group's rows together would lose the accuracy that each head has alone, so they get short sums.
    A small product has too few results for their errors to average out, so a CPU sums it in float64.
    """
    rows, features = left.shape[1:]
    if left.is_cpu and left.dtype == torch.float32 and total.numel() * features <= _SMALL_PRODUCT:
        wide = total.double() if beta else total.new_empty(total.shape, dtype=torch.float64)
        return total.copy_(multiply(wide, left.double(), right.double().mT, alpha, beta))
    if left.dtype.itemsize < 4 or not 1 < rows < FEW_ROWS * group or features <= _SHORT_SUM:
        return multiply(total, left, right.mT, alpha, beta)
    for some_left, some_right in zip(left.split(_SHORT_SUM, 2), right.mT.split(_SHORT_SUM, 1), strict=True):
        multiply(total, some_left, some_right, alpha, beta)
        beta = 1.0
    return total


def multiply_apart(total: Tensor, weights: Tensor, rows: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """`multiply`, except that a row that is not finite spoils only the results that give it some weight.

    This is for a block that spans several sequences, where 0 * NaN would carry one's NaN into the others.
    """
    spoilt = rows.isfinite().all(2, keepdim=True).logical_not_()
    multiply(total, weights, rows.masked_fill(spoilt, 0.0), alpha, beta)
    return total.masked_fill_(torch.bmm(weights, spoilt.to(weights.dtype)) != 0, torch.nan)
