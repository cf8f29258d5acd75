"""One matmul at `spec.precision`. Tensor cores take no float32, so its operands are split into narrower terms."""

import triton
import triton.language as tl

from .spec import Spec


@triton.jit
def _tf32_high_low(values: tl.tensor) -> tl.tuple:
    """Returns (the values rounded to TF32's 11 bits, the remainder)."""
    high = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, values - high


@triton.jit
def add_correction_terms(acc: tl.tensor, left: tl.tensor, right: tl.tensor, transposed: tl.constexpr) -> tl.tensor:
    """Adds low @ high and high @ low, the two small terms of a 3xTF32 matmul.

    A transposed tile adds them in the other order, so that its scores have the same bits as forward's.
    """
    left_high, left_low = _tf32_high_low(left)
    right_high, right_low = _tf32_high_low(right)
    if transposed:
        acc = tl.dot(left_high, right_low, acc, input_precision="tf32")
    acc = tl.dot(left_low, right_high, acc, input_precision="tf32")
    if not transposed:
        acc = tl.dot(left_high, right_low, acc, input_precision="tf32")
    return acc


@triton.jit
def _bfloat16_terms(values: tl.tensor) -> tl.tuple:
    """Three bfloat16s that add up to each value exactly. Rounding by integer arithmetic is quicker than converting."""
    high = ((values.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    rest = values - high
    middle = (rest.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), middle.to(tl.bfloat16), (rest - middle).to(tl.bfloat16)


@triton.jit
def _matmul_bf16x6(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """left @ right in float32, from the six largest products of their bfloat16 terms.

    The main one's products have 16 bits, so the tensor cores cut next to nothing off their sum. The error is half that
    of 3xTF32, and less than that of a chain of float32 multiply-adds.
    """
    left_high, left_middle, left_low = _bfloat16_terms(left)
    right_high, right_middle, right_low = _bfloat16_terms(right)
    corrections = tl.dot(left_low, right_high)
    corrections = tl.dot(left_high, right_low, corrections)
    corrections = tl.dot(left_middle, right_middle, corrections)
    corrections = tl.dot(left_middle, right_high, corrections)
    corrections = tl.dot(left_high, right_middle, corrections)
    return tl.fma(corrections, 1.0, tl.dot(left_high, right_high))  # Triton would fold a plain sum into the matmul


@triton.jit
def add_main_term(acc: tl.tensor, left: tl.tensor, right: tl.tensor, spec: Spec) -> tl.tensor:
    """Adds left @ right, or in TF32 only high @ high, which the correction terms bring to float32's accuracy.

    The three together are Triton's "tf32x3", less the tests that keep an infinity from turning into NaN, which softmax
    does anyway.
    """
    if spec.precision == "ieee":
        acc = tl.dot(left, right, acc, input_precision="ieee")
    elif spec.precision == "bf16x6":
        acc += _matmul_bf16x6(left, right)
    else:  # tensor cores would cut the operands off, which shrinks every result by a thousandth
        acc = tl.dot(_tf32_high_low(left)[0], _tf32_high_low(right)[0], acc, input_precision="tf32")
    return acc
