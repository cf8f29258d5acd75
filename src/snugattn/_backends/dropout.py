"""The dropout pattern: a pure function of a seed and (batch, head, query, key).

So backward rebuilds it whatever its tiles are, nothing of the scores' size is stored, and every back end drops the
same weights. Unlike a stream of random numbers, it costs the same in a tile and in its transpose.

Each head gets an origin and a salt from the seed. A weight is kept when a 32-bit hash of
origin + query * QUERY_STEP + key * KEY_STEP reaches a threshold. The salt enters halfway through the hash, so heads
whose counters overlap still differ. All arithmetic wraps in int32.

A head's number is only ever added to the seed's first word. So with a seed for each head, a head can be given another
number and keep its pattern.

PyTorch's kernels draw a pattern of their own. For the derivatives that they lack, `tiled` is given that pattern in
place of a seed: (B, H, Lq, Lk) bools, True where a weight is dropped.
"""

import functools

import torch


def _signed(word: int) -> int:
    return word - (1 << 32) if word >> 31 else word


# The multipliers and shifts are those of MurmurHash3's finaliser. The steps are 2^32 / g and 2^32 / g^2, made odd,
# for the plastic number g: that keeps positions with equal counters tens of thousands of steps apart.
FIRST_MULTIPLIER = _signed(0x85EBCA6B)
SECOND_MULTIPLIER = _signed(0xC2B2AE35)
QUERY_STEP = _signed(0xC13FA9A9)
KEY_STEP = _signed(0x91E10DA5)


def draw_seed(device: torch.device) -> torch.Tensor:
    """Draws a seed by an ordinary operator, so that `manual_seed`, checkpointing and CUDA graphs work as usual."""
    return torch.randint(-(1 << 31), (1 << 31) - 1, (2,), dtype=torch.int32, device=device)


@functools.cache
def zero_seed(device: torch.device) -> torch.Tensor:
    """The seed to which kernels add one that is passed by value. It is copied there, so it is ready for any stream."""
    return torch.zeros(2, dtype=torch.int32, device="cpu").to(device)


def kernel_arguments(seed: torch.Tensor, query: torch.Tensor) -> tuple[torch.Tensor, int, int]:
    """The tensor that the kernels read, and the two words that they add to it."""
    if seed.is_cpu and seed.ndim == 1:
        return zero_seed(query.device), *seed.tolist()  # type: ignore[return-value]
    return seed.contiguous(), 0, 0


def renumbered(seeds: torch.Tensor, old_numbers: torch.Tensor) -> torch.Tensor:
    """(B, H, 2) seeds under which each head has the pattern that it had under its old, int32, number."""
    numbers = torch.arange(old_numbers.numel(), dtype=torch.int32, device=seeds.device).view(old_numbers.shape)
    return torch.stack([seeds[..., 0] + (old_numbers - numbers) * QUERY_STEP, seeds[..., 1]], -1)


def threshold(probability: float) -> int:
    """The int32 hash below which a weight is dropped."""
    return min(round(probability * (1 << 32)), (1 << 32) - 1) - (1 << 31)


def gain(probability: float) -> float:
    """What a kept weight is multiplied by."""
    return 1.0 / (1.0 - probability) if probability < 1.0 else 0.0


def _fold_(word: torch.Tensor, bits: int) -> torch.Tensor:
    return word.bitwise_xor_((word >> bits).bitwise_and_((1 << (32 - bits)) - 1))


def _mix_(word: torch.Tensor, salt: torch.Tensor) -> torch.Tensor:
    return _fold_(_fold_(word, 16).mul_(FIRST_MULTIPLIER), 13).bitwise_xor_(salt).mul_(SECOND_MULTIPLIER)


def dropped(
    seed: torch.Tensor, head_numbers: torch.Tensor, queries: torch.Tensor, keys: torch.Tensor, probability: float
) -> torch.Tensor:
    """True where a weight is dropped. Seeds and int32 indices broadcast; a head's number is batch * heads + head."""
    if seed.dtype is torch.bool:
        return seed[:, :, 0, 0, queries, keys]
    low, high = head_numbers * QUERY_STEP + seed[..., 0], seed[..., 1]
    origin = _mix_(low.clone(), high)
    salt = _mix_(origin + high, low)
    return _mix_(origin + queries * QUERY_STEP + keys * KEY_STEP, salt) < threshold(probability)
