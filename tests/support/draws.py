"""Random tensors and masks, drawn through Hypothesis."""

import torch
from hypothesis import strategies as st

from .patterns import Pattern, random_layout


def scrambled(data, shape, make):
    """A tensor of this shape, with its axes in any order, and perhaps a slice of a larger one."""
    order, margin = data.draw(st.permutations(range(4))), data.draw(st.sampled_from([0, 1, 8]))
    whole = make([shape[axis] + margin * (axis >= 2) for axis in order]).permute(
        [order.index(axis) for axis in range(4)]
    )
    return whole[:, :, margin:, margin:]


def sometimes(data, one_in=2):
    return data.draw(st.integers(1, one_in)) == one_in


def offsets(data, count, length):
    """With empty sequences, and tokens that no sequence has."""
    found = sorted(data.draw(st.lists(st.integers(0, length), min_size=count + 1, max_size=count + 1)))
    return found if sometimes(data, 3) else [0, *found[1:-1], length]


def random_packing(data, queries, keys):
    count = data.draw(st.integers(1, 5))
    if queries <= keys and sometimes(data):
        q_offsets, k_offsets = offsets(data, count, queries), None
    else:
        q_offsets, k_offsets = offsets(data, count, queries), offsets(data, count, keys)
    rooms = torch.tensor(k_offsets or q_offsets).diff().tolist()
    return q_offsets, k_offsets, [data.draw(st.integers(0, room)) for room in rooms] if sometimes(data, 3) else None


def random_table(data, shape):
    """Speckled, with a region that is all visible and one that is all hidden."""

    def make(sizes):
        table = torch.rand(sizes) < 0.7
        for shown in (True, False):
            table[tuple(slice(data.draw(st.integers(0, size // 2)), None) for size in sizes)] = shown
            table = table.flip((0, 1, 2, 3))
        return table

    return scrambled(data, shape, make)


def random_pattern(data, scores, device):
    batches, _, queries, keys = scores
    side = st.none() | st.integers(0, max(queries, keys))
    window = st.tuples(side, st.just(0) | side, st.sampled_from(["top_left", "bottom_right"]))
    pattern = Pattern(data.draw(st.lists(window, max_size=2)), home=data.draw(st.sampled_from([None, device])))

    def how_many():
        return range(data.draw(st.sampled_from([0, 0, 0, 1, 1, 2])))

    if sometimes(data, 3):
        pattern.lengths = [data.draw(st.integers(0, keys)) for _ in range(batches)]
    if batches == 1:
        pattern.packings = [random_packing(data, queries, keys) for _ in how_many()]
    for _ in how_many():
        outer = broadcast(data, scores[:2])[data.draw(st.integers(0, 2)) :]
        pattern.layouts.append(
            random_layout(queries, keys, data.draw(st.sampled_from([16, 23, 32, 48, 64, 128])), *outer, density=0.7)
        )
    pattern.tensors = [random_table(data, broadcast(data, scores)) for _ in how_many()]
    return pattern


def broadcast(data, shape):
    return [data.draw(st.sampled_from([full, 1])) for full in shape]
