"""P @ V with float16 sums, which GeForce cards compute twice as fast as float32 ones, in half the registers.

The sums are a row tile whose neighbouring columns are packed in pairs, each in a uint32. As plain halves the compiler
would separate them between a loop's steps, and spend time on joining them again.
"""

import triton
import triton.language as tl

from .spec import Spec


@triton.jit
def _packed(halves: tl.tensor) -> tl.tensor:
    even, odd = tl.split(tl.reshape(halves.to(tl.uint16, bitcast=True), (halves.shape[0], halves.shape[1] // 2, 2)))
    return even.to(tl.uint32) | (odd.to(tl.uint32) << 16)


@triton.jit
def _unpacked(pairs: tl.tensor) -> tl.tensor:
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return tl.reshape(halves, (pairs.shape[0], 2 * pairs.shape[1])).to(tl.float16, bitcast=True)


@triton.jit
def _rescaled(pairs: tl.tensor, factors: tl.tensor, spec: Spec) -> tl.tensor:
    """Unpacks the sums, and multiplies each row. Left to itself, LLVM would pair up different rows for that."""
    if spec.takes_ptx:
        both = tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $1, $1;", "=r,f", [factors], tl.uint32, True, 1)
        halves = _unpacked(
            tl.inline_asm_elementwise("mul.f16x2 $0, $1, $2;", "=r,r,r", [pairs, both[:, None]], tl.uint32, True, 1)
        )
    else:
        halves = _unpacked(pairs) * factors.to(tl.float16)[:, None]
    return halves


@triton.jit
def zero_half_sums(spec: Spec) -> tl.tuple:
    sums = (tl.full((spec.block_q, spec.v.main // 2), 0, tl.uint32),)
    if spec.v.tail > 0:
        sums = (sums[0], tl.full((spec.block_q, spec.v.tail // 2), 0, tl.uint32))
    return sums


@triton.jit
def add_half_matmul(sums: tl.tuple, rescale: tl.tensor, weights: tl.tensor, v: tl.tuple, spec: Spec) -> tl.tuple:
    """sums * rescale + weights @ v."""
    result = ()
    for piece in tl.static_range(len(v)):
        earlier = _rescaled(sums[piece], rescale, spec)
        result = result + (_packed(tl.dot(weights.to(tl.float16), v[piece], earlier, out_dtype=tl.float16)),)
    return result


@triton.jit
def fold_half_sums(acc: tl.tuple, rescale: tl.tensor, sums: tl.tuple) -> tl.tuple:
    """acc * rescale + sums, in float32."""
    result = ()
    for piece in tl.static_range(len(acc)):
        result = result + (tl.fma(acc[piece], rescale[:, None], _unpacked(sums[piece]).to(tl.float32)),)
    return result
