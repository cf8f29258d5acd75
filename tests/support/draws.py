"""Random valid calls."""

import random
from typing import NamedTuple

import torch

from .patterns import Pattern, random_layout


class Draws(NamedTuple):
    """Two sources of chance. `kind` settles what kernels are compiled for, so calls that share it share those."""

    kind: random.Random
    call: random.Random


def sometimes(chance, one_in=2):
    return chance.randint(1, one_in) == one_in


def broadcast(chance, shape):
    return [chance.choice([full, 1]) for full in shape]


def scrambled(chance, shape, make):
    """A tensor of this shape, with its axes in any order, and perhaps a slice of a larger one."""
    order = chance.sample(range(4), 4) if sometimes(chance) else [*chance.sample(range(3), 3), 3]
    margin = chance.choice([0, 1, 8, 0])
    whole = make([shape[axis] + margin * (axis >= 2) for axis in order])
    return whole.permute([order.index(axis) for axis in range(4)])[:, :, margin:, margin:]


def offsets(chance, count, length):
    """With empty sequences, and tokens that no sequence has."""
    found = sorted(chance.randint(0, length) for _ in range(count + 1))
    if sometimes(chance, 3):
        found[1] = found[0]
    return found if sometimes(chance, 3) else [0, *found[1:-1], length]


def random_packing(chance, queries, keys):
    count = chance.randint(1, 5)
    q_offsets = offsets(chance, count, queries)
    k_offsets = None if queries <= keys and sometimes(chance) else offsets(chance, count, keys)
    rooms = torch.tensor(k_offsets or q_offsets).diff().tolist()
    return q_offsets, k_offsets, [chance.randint(0, room) for room in rooms] if sometimes(chance, 3) else None


def random_table(draws, shape):
    """Speckled, with a region that is all visible and one that is all hidden."""

    def make(sizes):
        table = torch.rand(sizes) < 0.7
        for shown in (True, False):
            table[tuple(slice(draws.call.randint(0, size // 2), None) for size in sizes)] = shown
            table = table.flip((0, 1, 2, 3))
        return table

    return scrambled(draws.kind, shape, make)


def random_pattern(draws, scores, device, packs=None):
    """It `packs` only if that is allowed, as it is by default for a batch of 1."""
    (kind, call), (batches, _, queries, keys) = draws, scores

    def how_many():
        return range(kind.choice([0, 0, 0, 1, 1, 2]))

    def side():
        return call.randint(0, max(queries, keys)) if sometimes(kind) else None

    pattern = Pattern(home=call.choice([None, device]))
    for _ in range(kind.randint(0, 2)):
        pattern.windows.append((side(), side() if sometimes(kind) else 0, call.choice(["top_left", "bottom_right"])))
    if sometimes(kind, 3):
        pattern.lengths = [call.choice([call.randint(0, keys)] * 6 + [0, keys]) for _ in range(batches)]
    if batches == 1 if packs is None else packs:
        pattern.packings = [random_packing(call, queries, keys) for _ in how_many()]
    for _ in how_many():
        outer = broadcast(call, scores[:2])[call.randint(0, 2) :]
        block = kind.choice([16, 23, 32, 48, 64, 128])
        pattern.layouts.append(random_layout(queries, keys, block, *outer, density=0.7))
    pattern.tensors = [random_table(draws, broadcast(kind, scores)) for _ in how_many()]
    return pattern


def random_options(draws, scores, dtype, one_in):
    """For `Site.check`."""
    kind, call = draws
    # Steeper slopes would let a sink push every output below float16's range; see the limits in docs/accuracy.md.
    makers = {
        "bias": lambda: normal(
            kind, broadcast(kind, scores), kind.choice([dtype, torch.promote_types(dtype, torch.float32)])
        ),
        "d_lse": lambda: torch.randn(scores[:3]),
        "softcap": lambda: call.choice([1.5, 30.0]),
        "alibi": lambda: torch.rand(scores[call.randint(0, 1) : 2]) * 8 / max(scores[2:]),
        "sinks": lambda: torch.randn(scores[1]) + 2,
        "dropout": lambda: call.choice([0.25, 0.1, 0.6]),
        "scale": lambda: call.uniform(0.01, 0.25) * kind.choice([1, 1, 1, -1]),
    }
    return {name: make() for name, make in makers.items() if sometimes(kind, one_in)}


def normal(chance, shape, dtype):
    return scrambled(chance, shape, lambda sizes: torch.randn(sizes).to(dtype))


def random_operands(chance, scores, key_heads, heads, dtype):
    """The query, key, value and d_output. `heads` is (the query's size, the value's)."""
    batches, _, _, keys = scores
    shapes = (*scores[:3], heads[0]), *((batches, key_heads, keys, size) for size in heads), (*scores[:3], heads[1])
    return [normal(chance, shape, dtype) for shape in shapes]


def random_derivatives(chance, options):
    """Which inputs have tangents, and which need gradients."""
    names = ["query", "key", "value", *sorted(options.keys() & {"bias", "sinks"})]
    moving = chance.sample(names, chance.randint(1, len(names)))
    return {"moving": moving, "needs": [name for name in names if name != "bias" or sometimes(chance)]}
