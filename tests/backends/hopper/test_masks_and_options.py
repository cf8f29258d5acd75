"""Windows, packed sequences, padding, a bias of one row, softcap and sinks in the Gluon kernels."""

import itertools
import random

import pytest
import torch

from snugattn import masks
from snugattn._backends.hopper.roles import HopperRole
from snugattn._backends.triton.variant import Role

from support.hopper import HOPPER, ON_HOPPER_ALONE, kernels
from support.patterns import Pattern, causal
from support.sites import operands

pytestmark = ON_HOPPER_ALONE

HALF, BRAIN = torch.float16, torch.bfloat16
# A head for each form of the kernels: three warpgroups, dQ by the consumers, and one gradient for each consumer.
each_form = pytest.mark.parametrize(("size", "warpgroups"), [(64, 3), (128, 2), (256, 2)], indirect=["warpgroups"])


def offsets_of(lengths, first=0):
    return [*itertools.accumulate(lengths, initial=first)]


def padding(keys, *ranges):
    """A mask that shows each batch one range of keys."""
    positions = torch.arange(keys)
    return torch.stack([(positions >= first) & (positions < stop) for first, stop in ranges])[:, None, None]


@each_form
@pytest.mark.parametrize("right", [0, None])
def test_windows_of_every_width(size, warpgroups, right):
    """Narrower than a warp's rows, at the edges of tiles, and wider than the sequence, with more queries or keys."""
    for left, (queries, keys) in zip([0, 5, 63, 64, 127, 128, 300, 2000], itertools.cycle([(700, 901), (901, 650)])):
        inputs = operands(2, 4, queries, keys, size, BRAIN, key_heads=2)
        pattern = Pattern([(left, right, "bottom_right")], lengths=[keys, keys - 200], home="cuda")
        assert HopperRole.BACKWARD in kernels(*inputs, mask=pattern.mask())
        HOPPER.check(*inputs, mask=pattern)


@pytest.mark.parametrize("size", [40, 128])
def test_a_window_in_short_main_loops_of_many_waves(size):
    for left, right in ((100, 0), (200, 37)):
        HOPPER.check(*operands(2, 24, 1000, 1000, size, HALF, key_heads=8), mask=Pattern([(left, right, "top_left")]))


def test_a_wide_window_takes_its_tiles_from_a_table():
    inputs, pattern = operands(2, 4, 2700, 2700, 128, BRAIN, key_heads=1), Pattern([(2100, 0, "top_left")])
    assert HopperRole.QUERY_TABLE in kernels(*inputs, mask=pattern.mask())
    HOPPER.check(*inputs, mask=pattern)


@each_form
@pytest.mark.parametrize(
    "band", [[], [causal("bottom_right")], [(90, 10, "top_left")]], ids=["all", "causal", "window"]
)
def test_packed_sequences(size, warpgroups, band):
    """Some are empty, or shorter than a tile, or have unused keys; and some tokens belong to none."""
    q_offsets = offsets_of([1, 0, 63, 64, 65, 300, 128, 7, 513, 40], first=3)
    k_offsets = offsets_of([5, 9, 200, 64, 0, 300, 129, 400, 513, 1], first=70)
    pattern = Pattern(band, packings=[(q_offsets, k_offsets, [5, 9, 31, 64, 0, 300, 129, 140, 513, 1])], home="cuda")
    inputs = operands(1, 20, q_offsets[-1] + 66, k_offsets[-1] + 150, size, HALF, key_heads=10)
    assert {HopperRole.QUERY_TABLE, HopperRole.KEY_TABLE} <= kernels(*inputs, mask=pattern.mask())
    HOPPER.check(*inputs, mask=pattern, d_lse=torch.randn(inputs[0].shape[:3]))


def test_more_sequences_than_one_run_of_the_table_holds():
    chance = random.Random(0)
    offsets = offsets_of(chance.choice([0, 1, 3, 9, 20]) for _ in range(600))
    inputs = operands(1, 2, offsets[-1], offsets[-1], 128, BRAIN)
    HOPPER.check(*inputs, mask=Pattern([causal()], packings=[(offsets, None, None)]))


def test_few_packed_tiles_split_the_queries():
    inputs = operands(1, 1, 2100, 300, 128, BRAIN)
    HOPPER.check(*inputs, mask=Pattern([causal()], packings=[([0, 1500, 2100], [0, 170, 300], [170, 100])]))


@pytest.mark.parametrize("size", [64, 128])
def test_a_sequence_does_not_depend_on_its_neighbours(size):
    """Not even in its last bit, though the tiles of short sequences overlap in memory."""
    offsets = offsets_of([50, 20, 200, 30, 90])
    mask, inputs = Pattern(packings=[(offsets, None, None)]).mask(), operands(1, 2, 390, 390, size, HALF)
    d_output = torch.randn_like(inputs[0])
    clean = HOPPER.run(*inputs, mask=mask, d_output=d_output)
    for tensor in (*inputs, d_output):
        tensor[:, :, :50] = tensor[:, :, 70:270] = tensor[:, :, 300:] = torch.nan
    for name, result in HOPPER.run(*inputs, mask=mask, d_output=d_output).items():
        for rows in (slice(50, 70), slice(270, 300)):
            assert torch.equal(result[:, :, rows], clean[name][:, :, rows]), name


@each_form
@pytest.mark.parametrize("band", [[], [causal()]], ids=["all", "causal"])
def test_padding(size, warpgroups, band):
    """On the right, on the left, on both sides, of everything and of nothing; and then with holes."""
    inputs = operands(6, 8, 500, 700, size, BRAIN, key_heads=4)
    shown = padding(700, (0, 333), (190, 700), (129, 131), (0, 0), (0, 700), (260, 600))
    assert {HopperRole.QUERY_TABLE, HopperRole.BACKWARD} <= kernels(*inputs, mask=Pattern(band, tensors=[shown]).mask())
    HOPPER.check(*inputs, mask=Pattern(band, tensors=[shown]))
    shown[::2, ..., 128:400] = False
    HOPPER.check(*inputs, mask=Pattern(band, tensors=[shown & (torch.rand(700) < 0.8)]))


def test_padding_that_differs_between_heads():
    """Under GQA a backward CTA would need several key rows, so the portable backward serves."""
    shown = padding(2500, (0, 2500), (300, 2300), (2100, 2200), (0, 1)).view(1, 4, 1, -1)
    for key_heads, backward in ((4, HopperRole.BACKWARD), (2, Role.BACKWARD)):
        inputs = operands(2, 4, 200, 2500, 64, HALF, key_heads=key_heads)
        assert backward in kernels(*inputs, mask=shown)
        HOPPER.check(*inputs, mask=shown)


def test_keys_behind_padding_may_overflow_the_scores():
    query, key, value = operands(1, 2, 200, 600, 64, BRAIN)
    shown = (torch.rand(600) < 0.5).view(1, 1, 1, -1)
    expected = HOPPER.attention(query, key, value, mask=shown)
    assert torch.equal(HOPPER.attention(query, key.masked_fill(~shown.mT, 3e38), value, mask=shown), expected)


@each_form
@pytest.mark.parametrize("dtype", [BRAIN, torch.float32])
def test_a_bias_of_one_row(size, warpgroups, dtype):
    """Dense, and as padding of each usual value. A row that is all `finfo.min` is uniform, and one of -inf is 0."""
    inputs, hidden = operands(4, 3, 300, 777, size, BRAIN), ~padding(777, (0, 500), (400, 777), (0, 0), (77, 100))
    biases = [torch.randn(4, 3, 1, 777).to(dtype) * 3]
    biases += [torch.where(hidden, x, 0.0).to(dtype) for x in (-1e4, torch.finfo(dtype).min, -torch.inf)]
    assert HopperRole.BACKWARD in kernels(*inputs, bias=biases[0])
    for bias in biases:
        HOPPER.check(*inputs, bias=bias, needs=["query", "key", "value"])


def test_a_trained_bias_takes_the_portable_backward():
    inputs, bias = operands(2, 3, 300, 500, 64, HALF), torch.randn(1, 3, 1, 500, requires_grad=True)
    assert {HopperRole.FORWARD, Role.BACKWARD, Role.D_BIAS} <= kernels(*inputs, bias=bias)
    HOPPER.check(*inputs, bias=bias, scale=-0.1)


@each_form
def test_softcap_and_sinks(size, warpgroups):
    inputs, sinks = operands(2, 4, 600, 600, size, HALF, key_heads=2), torch.tensor([-torch.inf, 0.0, 3.0, 9.0])
    assert HopperRole.BACKWARD in kernels(*inputs, softcap=2.0, sinks=sinks.requires_grad_())
    for softcap in (1.5, 50.0):
        HOPPER.check(*inputs, causal="top_left", softcap=softcap, sinks=sinks, d_lse=torch.randn(2, 4, 600))


@pytest.mark.parametrize(("size", "value_size"), [(40, 40), (80, 80), (104, 64), (128, 128), (192, 128), (256, 256)])
def test_all_options_at_once(size, value_size):
    inputs = operands(1, 4, 900, 900, size, BRAIN, key_heads=2, value_size=value_size)
    shown = [(torch.rand(1, 1, 1, 900) < 0.9), padding(900, (30, 850))]
    pattern = Pattern([(250, 0, "top_left")], packings=[([0, 40, 500, 900], None, None)], tensors=shown, home="cuda")
    options = {"bias": torch.randn(1, 1, 1, 900), "softcap": 5.0, "sinks": torch.randn(4)}
    assert HopperRole.BACKWARD in kernels(*inputs, mask=pattern.mask(), **options)
    HOPPER.check(*inputs, mask=pattern, needs=["query", "key", "value", "sinks"], **options)


@pytest.mark.parametrize("size", [64, 128])
def test_options_with_one_tile_of_keys(size):
    inputs, shown = operands(3, 50, 400, 100, size, HALF), padding(100, (0, 77), (70, 100), (0, 0))
    pattern = Pattern([(150, 0, "top_left")], tensors=[shown])
    assert HopperRole.POSTPROCESS not in kernels(*inputs, mask=pattern.mask())
    HOPPER.check(*inputs, mask=pattern)


def test_a_graph_reads_offsets_and_padding_at_each_replay():
    """Its counters of work tiles start from 0 each time, too."""
    inputs = operands(1, 40, 1000, 1000, 128, HALF)
    offsets, shown = torch.tensor([0, 500, 1000], dtype=torch.int32), padding(1000, (0, 1000))
    mask, graph, stream = masks.Packed(offsets) & shown, torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        HOPPER.run(*inputs, mask=mask)
        with torch.cuda.graph(graph, stream=stream):
            replayed = HOPPER.run(*inputs, mask=mask)
        for cut, stop in ((130, 700), (900, 950)):
            offsets[1], shown[...] = cut, padding(1000, (0, stop))
            graph.replay()
            for name, expected in HOPPER.run(*inputs, mask=mask).items():
                torch.testing.assert_close(replayed[name], expected, atol=1e-3 * (name == "query"), rtol=0)
    stream.synchronize()
