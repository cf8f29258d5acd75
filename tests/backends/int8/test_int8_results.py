"""The int8 kernels keep the accuracy rule, whose plain operations then round the queries and keys to int8 too."""

import random

import pytest
import torch

from snugattn._backends.triton.variant import HALF_SUM_KEYS

from support.accuracy import Definition, assert_accurate
from support.draws import Draws, random_operands, random_options, random_pattern, sometimes
from support.int8_sites import Int8Site, relative_error
from support.patterns import Pattern, causal, random_layout
from support.sites import operands
from support.soak import Replayed, on_a_busy_stream

HALF, BRAIN = torch.float16, torch.bfloat16


@pytest.mark.parametrize(("size", "value_size"), [(40, 40), (128, 128), (160, 72)])
def test_grouped_heads_and_lengths_that_end_inside_a_tile(site, size, value_size):
    site.check(*operands(2, 2, 70, 150, size, HALF, key_heads=1, value_size=value_size))


@pytest.mark.parametrize("size", [48, 64, 72, 80, 96, 104, 136, 192, 200, 256])
def test_other_heads(gpu_site, size):
    dtype = BRAIN if size % 16 else HALF
    for queries, keys in ((1, 1), (129, 63), (700, 2 * HALF_SUM_KEYS + 65)):
        gpu_site.check(*operands(2, 6, queries, keys, size, dtype, key_heads=2))


def masks_for(queries, keys):
    is_real = (torch.arange(keys) >= torch.tensor([[0], [keys // 3]]))[:, None, None]
    packing = [3, queries // 3, queries // 3, queries - 1], [0, 70, 90, keys], [69, 5, keys - 99]
    return {
        "causal": Pattern([causal("bottom_right")]),
        "window": Pattern([(keys // 2, 9, "top_left")]),
        "lengths": Pattern(lengths=[keys - 9, 0]),
        "padding": Pattern(tensors=[is_real]),
        "packed": Pattern([causal("bottom_right")], packings=[packing]),
        "layout": Pattern(layouts=[random_layout(queries, keys, 128, 2, density=0.7)]),
    }


@pytest.mark.parametrize("name", ["causal", "window", "lengths", "padding", "packed", "layout"])
def test_each_mask(site, name):
    queries, keys, sizes = (130, 200, [64]) if site.interpreted else (1500, 2 * HALF_SUM_KEYS + 200, [64, 128])
    for size, dtype in zip(sizes, site.dtypes, strict=True):
        inputs = operands(1 if name == "packed" else 2, 2, queries, keys, size, dtype, key_heads=1)
        site.check(*inputs, mask=masks_for(queries, keys)[name])


@pytest.mark.parametrize("names", [["bias"], ["softcap"], ["sinks", "scale"]], ids=" ".join)
def test_options_see_the_scores_that_smoothing_took_away(site, names):
    query, key, value = operands(1, 2, 70, 150, 64, HALF)
    options = {"bias": torch.randn(1, 1, 1, 150).half(), "softcap": 3.0, "sinks": torch.randn(2) + 4, "scale": 0.2}
    site.check(query, key + torch.randn(64).half(), value + 1, **{name: options[name] for name in names})


@pytest.mark.parametrize("listed", [False, True])
def test_a_later_span_of_keys_may_raise_the_row_max_or_not(site, listed):
    keys = 2 * HALF_SUM_KEYS + 70
    query, key, value = operands(1, 1, 16, keys, 64, HALF)
    for row, place in enumerate((5, HALF_SUM_KEYS - 1, HALF_SUM_KEYS, keys - 1)):
        key[:, :, place] = query[:, :, row]
    site.check(query, key, value + 1, mask=(torch.arange(keys) // 300 != 2)[None, None, None] if listed else None)


def test_an_offset_in_the_keys_costs_no_accuracy(site):
    query, key, value = operands(1, 2, 64, 200, 64, HALF)
    key += 30 * torch.randn(1, 2, 1, 64).half()
    assert relative_error(site.attention(query, key, value), query, key, value) < 0.015


def test_an_offset_in_the_values_costs_only_the_rounding_of_the_output(site):
    query, key, value = operands(1, 1, 16, HALF_SUM_KEYS, 64, HALF)
    value += 30 * torch.randn(64).half()
    right = Definition(query, key, value, query).evaluate(torch.float64)["output"]
    assert (site.attention(query, key, value) - right).norm() < 1.1 * (right.half() - right).norm()


def test_smoothing_does_not_round_all_values_the_same_way(site):
    """Equal weights over many keys give a small output, in which such a bias would stand out."""
    query, key, value = operands(1, 1, 16, 2 * HALF_SUM_KEYS, 64, HALF)
    assert relative_error(site.attention(query * 0, key, value), query * 0, key, value) < 2e-3


def test_the_rule_rejects_one_dropped_key_and_a_scale_that_is_off():
    inputs = operands(1, 2, 64, 200, 64, HALF)
    for fault in ({"visible": torch.arange(200) != 7}, {"scale": 1.05 / 8}):
        wrong = Definition(*inputs, inputs[0], **fault).evaluate()["output"]
        with pytest.raises(AssertionError, match="output: error"):
            assert_accurate(Definition(*inputs, inputs[0], precision="int8"), {"output": wrong})


@pytest.mark.parametrize("number", range(8))
def test_random_calls(gpu_site, number):
    """Any strides, masks and options. Those that `hopper` has no kernel for are left out of its calls."""
    for index in range(4):
        kind, call = draws = Draws(random.Random(number), random.Random(f"{number} {index}"))
        portable, packs, dtype = gpu_site.backend == "triton", sometimes(kind, 3), kind.choice([HALF, BRAIN])
        heads = [kind.randint(8, 256) if portable and number % 2 else kind.randrange(40, 257, 8) for _ in range(2)]
        key_heads, keys = call.randint(1, 3), call.randint(1, 2500)
        scores = 1 if packs else call.randint(1, 3), key_heads * call.randint(1, 3), call.randint(20, 700), keys
        options, pattern = random_options(draws, scores, dtype, 4), random_pattern(draws, scores, "cuda", packs)
        left_out = ["dropout"] if portable else ["dropout", "alibi", "bias", "scale"]
        if not portable:
            pattern.layouts, pattern.tensors = [], []
        options = {name: option for name, option in options.items() if name not in left_out}
        gpu_site.check(*random_operands(call, scores, key_heads, heads, dtype)[:3], mask=pattern, **options)


def test_many_waves_repeat_their_bits(gpu_site):
    inputs = operands(2, 12, 3000, 3000, 128, BRAIN)
    first = gpu_site.check(*inputs)["output"]
    assert all(torch.equal(gpu_site.attention(*inputs), first) for _ in range(50))


class ReplayedInt8(Int8Site, Replayed):
    pass


def test_every_kernel_runs_on_the_current_stream_and_in_a_graph(gpu_site):
    inputs = operands(1, 4, 600, 1500, 128, BRAIN)
    gpu_site.check(*inputs)
    on_a_busy_stream(gpu_site, inputs, {})
    ReplayedInt8(*gpu_site).check(*inputs)


def test_a_graph_quantises_the_keys_of_each_replay(gpu_site):
    inputs, graph = operands(1, 4, 600, 1500, 128, BRAIN), torch.cuda.CUDAGraph()
    gpu_site.attention(*inputs)
    with torch.cuda.graph(graph):
        output = gpu_site.attention(*inputs)
    for factor in (3, 0.01):
        for tensor in inputs:
            tensor.normal_(factor, factor)
        graph.replay()
        assert torch.equal(output, gpu_site.attention(*inputs))
