"""The operations that score and mask functions call, where Triton's own differ from torch's or are missing.

../../functions/ writes those functions, and they see every name of this module.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
_ALL_INTEGERS = tl.constexpr(2.0**23)  # from here on a float32 has no fraction


@triton.jit
def as_flag(condition: tl.tensor) -> tl.tensor:
    """Returns the condition as bools. The interpreter broadcasts a scalar one as integers, which 3.9's loads refuse."""
    return tl.where(condition, True, False)


@triton.jit
def approximate_tanh(x: tl.tensor) -> tl.tensor:
    """An NVIDIA card's own tanh, which has half precision."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def float_tanh(x: tl.tensor) -> tl.tensor:
    # Near 0 the closed form is a difference of near equals, so Taylor's series takes over.
    square = x * x
    series = -1382.0 / 155925.0 + square * (21844.0 / 6081075.0)
    series = -17.0 / 315.0 + square * (62.0 / 2835.0 + square * series)
    series = x + x * square * (-1.0 / 3.0 + square * (2.0 / 15.0 + square * series))
    decay = tl.exp2(tl.abs(x) * (-2.0 * LOG2_E))
    closed = (1.0 - decay) / (1.0 + decay)
    return tl.where(square < 0.2, series, tl.where(x < 0.0, -closed, closed))


@triton.jit
def multiply_add(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    x, y = tl.broadcast(x, tl.cast(y, tl.float32))
    x, z = tl.broadcast(x, tl.cast(z, tl.float32))
    return tl.fma(x, y, z)


@triton.jit
def float_mul(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return multiply_add(x, y, 0.0)


@triton.jit
def float_div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.div_rn(x, y)


@triton.jit
def float_neg(x: tl.tensor) -> tl.tensor:
    return x * -1.0


@triton.jit
def float_minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """NaN if either is. Turing lacks the instruction that does so."""
    return tl.where(as_flag(x < y) | as_flag(x != x), x, y)


@triton.jit
def float_maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(as_flag(x > y) | as_flag(x != x), x, y)


@triton.jit
def float_sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x)


@triton.jit
def float_rsqrt(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(x)


@triton.jit
def float_exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def float_expm1(x: tl.tensor) -> tl.tensor:
    series = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0 + x * (1.0 / 40320.0))))
    return tl.where(tl.abs(x) < 0.5, x + x * x * (0.5 + x * (1.0 / 6.0 + x * series)), tl.exp(x) - 1.0)


@triton.jit
def float_log1p(x: tl.tensor) -> tl.tensor:
    rounded = (1.0 + x) - 1.0  # the x of which the logarithm is really taken
    return tl.where(rounded == 0.0, x, tl.log(1.0 + x) * tl.where(rounded == x, 1.0, x / rounded))


@triton.jit
def float_sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(x * -1.0))


@triton.jit
def float_trunc(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0.0, tl.ceil(x), tl.floor(x))


@triton.jit
def float_round(x: tl.tensor) -> tl.tensor:
    """Rounds to the nearest integer, and a half to the even one, as an addition does."""
    size = tl.abs(x)
    rounded = tl.where(size < _ALL_INTEGERS, (size + _ALL_INTEGERS) - _ALL_INTEGERS, size)
    return tl.where(x < 0.0, -rounded, rounded)


@triton.jit
def float_pow(x: tl.tensor, power: tl.tensor) -> tl.tensor:
    size = tl.where(as_flag(power == 0.0) | as_flag(x == 1.0), 1.0, tl.exp2(power * tl.log2(tl.abs(x))))
    signed = tl.where(tl.floor(power * 0.5) * 2.0 == power, size, -size)
    return tl.where(x < 0.0, tl.where(tl.floor(power) == power, signed, float("nan")), size)


@triton.jit
def float_fmod(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's own is not exact, and has not the same sign in every release."""
    size, step = tl.abs(x), tl.abs(y)
    rest = multiply_add(tl.floor(tl.div_rn(size, step)) * -1.0, step, size)
    rest = tl.where(rest < 0.0, rest + step, rest)  # the quotient was rounded up to an integer
    return tl.where(x < 0.0, -rest, rest)


@triton.jit
def _opposes(rest: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Whether a remainder of a division towards zero has not the divisor's sign, as torch's has."""
    return as_flag(rest != 0) & (as_flag(rest < 0) ^ as_flag(divisor < 0))


@triton.jit
def float_remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    rest = float_fmod(x, y)
    return tl.where(_opposes(rest, y), rest + y, rest)


@triton.jit
def float_floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return float_round(tl.div_rn(x - float_remainder(x, y), y))


@triton.jit
def integer_remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    rest = x % y
    return tl.where(_opposes(rest, y), rest + y, rest)


@triton.jit
def integer_floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x // y - _opposes(x % y, y).to(x.dtype)


@triton.jit
def integer_pow(x: tl.tensor, power: tl.tensor) -> tl.tensor:
    """By repeated squaring, most of which the compiler drops for a constant. A negative power rounds towards zero."""
    found, square = tl.where((power & 1) != 0, x, 1), x
    for bit in tl.static_range(1, 31):
        square = square * square
        found = found * tl.where(((power >> bit) & 1) != 0, square, 1)
    return tl.where(as_flag(power < 0) & as_flag(tl.abs(x) != 1), 0, found)


@triton.jit
def is_between(least: tl.tensor, value: tl.tensor, most: tl.tensor) -> tl.tensor:
    """One comparison does for both ends, because a value below the least wraps round."""
    return as_flag((value - least).to(tl.uint32) < tl.maximum(most - least + 1, 0).to(tl.uint32))


@triton.jit
def position_in(index: tl.tensor, size: tl.tensor, unsigned: tl.constexpr, may_be_negative: tl.constexpr) -> tl.tensor:
    """An index into an axis. Without its sign a negative one is huge, so the least of these three is the right one."""
    found, count = index.to(unsigned), tl.cast(size, unsigned)
    if may_be_negative:
        found = tl.minimum(found, found + count)
    return tl.minimum(found, count - 1)


@triton.jit
def as_bytes(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64)


@triton.jit
def bytes_to(position: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """position * stride in 64 bits. From 32-bit factors that is one instruction, with the addition that follows."""
    return position.to(tl.int64) * tl.cast(stride, position.dtype).to(tl.int64)


@triton.jit
def load_element(address: tl.tensor, dtype: tl.constexpr, in_place: tl.constexpr) -> tl.tensor:
    """Loads from each address. Triton would load a tile in a layout of its own, and move it through shared memory.

    `in_place` has each thread load what it needs instead, and lets the compiler merge loads from one address.
    """
    if not in_place:
        found = tl.load(address.to(tl.pointer_type(dtype)))
    elif dtype.primitive_bitwidth == 8:
        found = tl.inline_asm_elementwise("ld.global.u8 $0, [$1];", "=r,l", [address], tl.int32, True, 1).to(dtype)
    elif dtype.primitive_bitwidth == 16:
        bits = tl.inline_asm_elementwise("ld.global.u16 $0, [$1];", "=r,l", [address], tl.int32, True, 1)
        found = bits.to(tl.int16).to(dtype, bitcast=True)
    elif dtype.primitive_bitwidth == 32:
        bits = tl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", [address], tl.int32, True, 1)
        found = bits.to(dtype, bitcast=True)
    else:
        found = tl.inline_asm_elementwise("ld.global.b64 $0, [$1];", "=l,l", [address], tl.int64, True, 1)
    return found


@triton.jit
def _turned_columns(tile: tl.tensor) -> tl.tensor:
    return tl.arange(0, tile.shape[0])[:, None] + tl.arange(0, tile.shape[1])[None, :]


@triton.jit
def skewed(tile: tl.tensor) -> tl.tensor:
    """Rotates row r of a tile to the left by r, which makes columns of its diagonals."""
    return tl.gather(tile, _turned_columns(tile) % tile.shape[1], 1)


@triton.jit
def diagonal_sums(skewed: tl.tensor, wraps: tl.constexpr) -> tl.tensor:
    """A row whose column c is the sum of the diagonal on which column - row = c - wraps * (the tile's width)."""
    return tl.sum(tl.where(_turned_columns(skewed) // skewed.shape[1] == wraps, skewed, 0.0), 0, keep_dims=True)


@triton.jit
def add_nonzero(pointers: tl.tensor, values: tl.tensor) -> None:
    pointers, values = tl.broadcast(pointers, values)
    tl.atomic_add(pointers, values, mask=values != 0.0, sem="relaxed")
