"""Values that only the GPU knows: no call waits for them, and none of them leads out of bounds."""

import functools

import pytest
import torch

import snugattn
from snugattn import masks

from support.caches import forget_plans
from support.patterns import Pattern, causal, random_layout
from support.sites import SITES, Site, leaves, operands

HALF = torch.float16
OURS = [site for site in SITES if site.values[0].backend != "torch"]
GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton", "tiled")]


def unchecked(monkeypatch, place, numbers):
    """A tensor whose values the mask cannot see, as if it were on a GPU."""
    if place.device == "cpu":
        monkeypatch.setattr("snugattn._masks.sequences._values", lambda held: None)
    return torch.tensor(numbers, device=place.device)


@pytest.mark.parametrize("place", OURS)
def test_wild_lengths_are_clamped(monkeypatch, place):
    inputs = [x.to(place.device) for x in operands(4, 1, 5, 70, 40, HALF)]
    expected = place.run(*inputs, mask=masks.KeyLengths([0, 70, 70, 0]))
    wild = masks.KeyLengths(unchecked(monkeypatch, place, [-3, 71, 2**32 + 5, -(2**63)]))
    torch.testing.assert_close(place.run(*inputs, mask=wild), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("place", OURS)
@pytest.mark.parametrize(
    ("wild", "tame"),
    [
        (([-5, 40, 20, 999],), ([0, 40, 40, 70],)),
        (([0, 2**63 - 1, 3, 4], [2**32, 0, -(2**63), 9]), ([0, 70, 70, 70], [70, 70, 70, 70])),
        (([0, 9, 30, 70], [0, 50, 10, 60], [2**63 - 1, 4, -1]), ([0, 9, 30, 70], [0, 50, 50, 60], [50, 0, 0])),
    ],
)
def test_wild_offsets_are_clamped(monkeypatch, place, wild, tame):
    def packed(q_offsets, k_offsets=None, k_lengths=None):
        return masks.Packed(q_offsets, k_offsets, k_lengths=k_lengths) & masks.Causal()

    inputs = [x.to(place.device) for x in operands(1, 1, 70, 70, 16, HALF)]
    expected = place.run(*inputs, mask=packed(*tame))
    results = place.run(*inputs, mask=packed(*[unchecked(monkeypatch, place, numbers) for numbers in wild]))
    torch.testing.assert_close(results, expected, atol=4e-3, rtol=2e-3)


def patterns(home):
    return {
        "lengths": Pattern([(50, 0, "bottom_right")], [170], home=home),
        "packed": Pattern([causal()], [190], [([0, 30, 30, 200], None, [20, 0, 170])], home=home),
        "layout": Pattern(layouts=[random_layout(200, 200, 32, 2)], home=home),
    }


@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize("home", [None, "cuda"])
@pytest.mark.parametrize("kind", patterns(None))
def test_no_call_waits_and_a_graph_replays(backend, home, kind):
    inputs = [x.cuda() for x in operands(1, 2, 200, 200, 32, HALF)]
    options = {"sinks": torch.zeros(2, device="cuda"), "alibi": torch.full((2,), 0.1, device="cuda")}
    run = functools.partial(Site("cuda", backend).run, *inputs, **options)
    first, fresh, captured_first = (patterns(home)[kind].mask() for _ in range(3) if torch.manual_seed(0))
    run(mask=first)  # a kernel's first-use check does wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(mask=fresh)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = [run(mask=fresh), run(mask=captured_first)]
    inputs[0].normal_()
    expected = run(mask=captured_first)  # before any replay has made what the capture prepared
    graph.replay()
    torch.testing.assert_close(captured, [expected, expected], atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", patterns(None))
def test_a_graph_replays_transforms_under_a_mask_on_the_host(kind):
    inputs = [x.cuda() for x in operands(1, 2, 200, 200, 32, HALF)]
    mask = patterns(None)[kind].mask() & masks.KeyLengths(torch.tensor([180], device="cuda"))

    def attend(query):
        return snugattn.attention(query, *inputs[1:], mask=mask)

    def run():
        duals = Site("cuda", None).run(*inputs, mask=mask, tangents={"query": inputs[1]}, needs=[])
        return duals, torch.func.jvp(attend, (inputs[0],), (inputs[1],)), torch.func.vmap(attend)(torch.stack(inputs))

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    inputs[0].normal_()
    graph.replay()
    torch.testing.assert_close(captured, run(), atol=0, rtol=0)


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_replay_sees_new_lengths(backend):
    inputs, lengths = [x.cuda() for x in operands(2, 4, 1, 900, 64, HALF, key_heads=1)], torch.tensor([5, 9]).cuda()
    run = functools.partial(snugattn.attention, *inputs, backend=backend)
    run(mask=masks.KeyLengths(lengths))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = run(mask=masks.KeyLengths(lengths))
    lengths += 700
    graph.replay()
    torch.testing.assert_close(output, run(mask=masks.KeyLengths([705, 709])), atol=1e-3, rtol=0)


@pytest.mark.parametrize("place", [site for site in SITES if site.values[0].backend == "triton"])
def test_a_layout_is_prepared_once(monkeypatch, place):
    from snugattn._backends.runtime import program

    inputs = leaves(*[x.to(place.device) for x in operands(1, 1, 64, 64, 16, HALF)])
    layout, dtypes, empty = torch.eye(2, dtype=torch.bool), [], program._empty
    forget_plans(monkeypatch)
    monkeypatch.setattr(program, "_empty", lambda *arguments: dtypes.append(arguments[-1]) or empty(*arguments))
    place.run(*inputs, mask=masks.BlockSparse(layout, 32))
    mask = masks.BlockSparse(layout, 32)
    for is_new in (True, False):
        dtypes.clear()
        place.run(*inputs, mask=mask)
        assert HALF in dtypes
        assert (torch.int32 in dtypes) == is_new  # of the block lists


@pytest.mark.gpu
@pytest.mark.parametrize("card", ["", "RTX 3060", "RX 7900 XTX"], ids=["this card", "99 KiB", "64 KiB"])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("size", [4, 32, 128])
def test_float32_causal_blocks_of_128(monkeypatch, card, size, dropout):
    if card:
        monkeypatch.setenv("SNUGATTN_PRETEND_GPU", card)
    with torch.device("cuda"):
        options = {"mask": Pattern([causal()], layouts=[random_layout(512, 512, 128, 2, density=0.7)], home="cuda")}
        inputs = operands(2, 2, 512, 512, size)
        options["d_output"] = torch.randn_like(inputs[0])
        Site("cuda", "triton").check(*inputs, dropout=dropout, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [16, 32, 64, 128])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_each_tile_that_layouts_get(block, size):
    with torch.device("cuda"):
        keys = 768 if size == 64 else 700
        pattern = Pattern(layouts=[random_layout(640, keys, block, 2)])
        Site("cuda", "triton").check(*operands(2, 2, 640, keys, size, torch.bfloat16), mask=pattern)
