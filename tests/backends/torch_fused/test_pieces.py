"""Windows, packed sequences, layouts and caches on PyTorch's kernels. `check` fills what they exclude with NaN."""

import itertools
import random

import pytest
import torch

import snugattn
from snugattn import _serve, masks
from snugattn._backends.base import Saved
from snugattn._backends.torch_fused import pieces_cutting, pieces_varlen
from snugattn._backends.torch_fused.whole import Whole
from snugattn._compat import torch_internals
from snugattn._core.problem import Inputs, Needs, Options, Problem
from snugattn._front.arguments import normalise
from snugattn._hardware import devices
from snugattn._masks.base import resolve

from support.accuracy import Definition, assert_accurate
from support.cuda_kernels import pretending
from support.draws import Draws, random_operands, random_options, random_pattern
from support.kv_caches import Scene, check_a_random_call
from support.memory import peak_bytes
from support.patterns import Pattern, causal, random_layout
from support.sites import Site, leaves, operands, served
from support.varlen_kernels import hide_tables

HALF = torch.float16
CARD = "GTX 1080 Ti"
BANDS = [[], [causal()], [causal("bottom_right")], [(20, 0, "top_left")], [(20, 0, "bottom_right")]]
# Every tile is read in place; small ones are gathered into several batches; all are gathered into one.
COSTS = {"in place": (1, 4000, 0), "mixed": (3000, 20000, 0), "gathered": (1 << 16, 1 << 25, 0)}


@pytest.fixture(params=COSTS)
def costs(request, monkeypatch):
    for name in ("_ON_CPU", "_ON_GPU"):
        monkeypatch.setattr(pieces_cutting, name, pieces_cutting.Costs(*COSTS[request.param]))
    monkeypatch.setattr(pieces_cutting, "_FEWEST_QUERIES", 8)
    monkeypatch.setattr(pieces_cutting, "_MOST_KEPT_INDICES", 1 << 20 if request.param == "gathered" else 0)
    monkeypatch.setattr(pieces_cutting, "_cuts", {})


@pytest.fixture(params=["stand-ins", pytest.param("GPU", marks=pytest.mark.gpu)])
def unread(request, monkeypatch):
    """The torch back end on an old card, whose host cannot read the lengths and offsets at `unread.device`."""
    if request.param == "GPU":
        monkeypatch.setenv("SNUGATTN_PRETEND_GPU", CARD)
        with torch.device("cuda"):
            yield Site("cuda", "torch")
    else:
        hide_tables(monkeypatch)
        with pretending(monkeypatch, CARD):
            yield Site("cpu", "torch")


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given) or function(*given, **named))
    return calls


def test_random_calls(anywhere, costs, request):
    chance = random.Random(request.node.name)
    for _ in range(10):
        dtype, *heads = chance.choice([(HALF, 24, 40), (torch.float32, 5, 16), (torch.bfloat16, 16, 16)])
        batches, key_heads, group = (chance.randint(1, 2) for _ in range(3))
        draws, scores = Draws(chance, chance), (batches, key_heads * group, *(chance.randint(1, 90) for _ in range(2)))
        options = random_options(draws, scores, dtype, 3)
        options = {name: x for name, x in options.items() if name in ("bias", "dropout", "scale")}
        *inputs, d_output = random_operands(chance, scores, key_heads, heads, dtype)
        anywhere.check(*inputs, d_output=d_output, mask=random_pattern(draws, scores, None), **options)


@pytest.mark.parametrize("outer", [(), (4,), (2, 1), (2, 4)], ids=str)
def test_a_layout_beside_every_other_option(anywhere, costs, outer):
    pattern = Pattern([(40, 9, "bottom_right")], [75, 33], layouts=[random_layout(70, 75, 16, *outer)])
    pattern.tensors.append(torch.rand(2, 1, 70, 75) < 0.9)
    inputs, bias = operands(2, 4, 70, 75, 16, HALF, key_heads=2), torch.randn(4, 1, 75).half()
    anywhere.check(*inputs, mask=pattern, bias=bias, dropout=0.25)


@pytest.mark.parametrize("size", [128, 192])
def test_float32_gradients_at_a_scale_that_is_no_power_of_two(device, size):
    with torch.device(device):
        Site(device, "torch").check(*operands(2, 3, 100, 100, size), mask=Pattern(BANDS[3]), scale=0.27)


def test_the_output_may_be_changed_in_place(unread):
    offsets = torch.tensor([0, 9, 40], device=unread.device)
    for mask in (masks.Window(5, 0), masks.Window(5, 5), masks.Packed(offsets)):
        assert not unread.attention(*leaves(*operands(1, 2, 40, 40, 16)), mask=mask).zero_().any()


def test_a_mask_that_is_kept_as_bits(anywhere, costs, monkeypatch):
    monkeypatch.setattr("snugattn._front.mask_snapshots._LARGEST_PLAIN_COPY", 0)
    pattern = Pattern([(20, 3, "top_left")], tensors=[torch.rand(2, 70, 75) < 0.7])
    anywhere.check(*operands(1, 2, 70, 75, 16), mask=pattern)


@pytest.mark.parametrize("home", [False, True], ids=["on the host", "unread"])
def test_a_second_derivative_drops_the_same_weights(card, costs, monkeypatch, home):
    if home and card.device == "cpu":
        hide_tables(monkeypatch)
    mask = Pattern(
        [causal()], packings=[([1, 9, 12, 30, 33, 40], None, None)], home=card.device if home else None
    ).mask()
    inputs = leaves(*operands(1, 2, 40, 40, 16))
    loss = card.attention(*inputs, mask=mask, dropout=0.5).square().sum()
    fused = torch.autograd.grad(loss, inputs, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs, create_graph=True), fused, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("band", BANDS, ids=str)
@pytest.mark.parametrize(("dtype", "size"), [(HALF, 20), (torch.bfloat16, 136)], ids=str)
def test_offsets_that_only_the_gpu_knows(unread, monkeypatch, band, dtype, size):
    """There are more sequences than a launch takes, with more queries than keys, fewer, or none of either."""
    monkeypatch.setattr(pieces_varlen, "_FEWEST_TOKENS", 1)
    launches = counted(monkeypatch, torch_internals, "varlen_backward")
    lengths = [(3, 3), (0, 5), (150, 70), (4, 0), (66, 170), (1, 1), (40, 1), (1, 40), *[(7, 9), (9, 7)] * 3]
    offsets = [[*itertools.accumulate(side, initial=2)] for side in zip(*lengths, strict=True)]
    pattern = Pattern(
        band, packings=[(*offsets, [max(keys - 1, min(keys, 1)) for _, keys in lengths])], home=unread.device
    )
    unread.check(*operands(1, 4, offsets[0][-1] + 3, offsets[1][-1] + 1, size, dtype, key_heads=2), mask=pattern)
    assert len(launches) > 1


@pytest.mark.parametrize("band", BANDS[2:], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(256, 256), (70, 201), (201, 70)])
@pytest.mark.parametrize(("dtype", "size"), [(HALF, 64), (torch.float32, 20), (torch.bfloat16, 136)], ids=str)
def test_the_kernel_applies_a_band_itself_where_it_is_right(unread, monkeypatch, band, queries, keys, dtype, size):
    launches = counted(monkeypatch, torch_internals, "varlen_backward")
    unread.check(*operands(2, 2, queries, keys, size, dtype, key_heads=1), mask=Pattern(band))
    assert len(launches) == (queries < keys if band == BANDS[2] else queries == keys)


@pytest.mark.parametrize("band", BANDS[2:], ids=str)
@pytest.mark.parametrize("queries", [1, 33])
def test_lengths_that_only_the_gpu_knows(unread, band, queries):
    query, *pair = operands(4, 4, queries, 600, 16, key_heads=2)
    for key, value in (pair, [x.contiguous() for x in pair], (pair[0], pair[1].contiguous())):
        unread.check(query, key, value, mask=Pattern(band, [0, 1, 130, 600], home=unread.device))


@pytest.mark.parametrize("spoilt", range(4), ids=["query", "key", "value", "d_output"])
@pytest.mark.parametrize("is_read", [True, False])
def test_nan_in_one_sequence_stays_there(unread, monkeypatch, spoilt, is_read):
    if is_read:
        monkeypatch.setattr("snugattn._backends.tiled.blocks.on_host", lambda tensor: tensor.is_cpu)
    given = [*operands(1, 1, 40, 40, 16, HALF), torch.randn(1, 1, 40, 16).half()]
    mask = Pattern(packings=[([0, 3, 10, 25, 40], None, None)], home=None if is_read else unread.device).mask()
    expected = unread.run(*given[:3], d_output=given[3], mask=mask)
    given[spoilt][:, :, 10:25] = torch.nan
    results, others = unread.run(*given[:3], d_output=given[3], mask=mask), [*range(10), *range(25, 40)]
    assert all(torch.equal(results[name][:, :, others], expected[name][:, :, others]) for name in results)
    assert results["query"][:, :, 10:25].isnan().all()


def short_sequences(count, home):
    offsets = [*itertools.accumulate(random.Random(0).choices(range(1, 9), k=count), initial=0)]
    mask = Pattern([causal()], packings=[(offsets, None, None)], home=home).mask()
    return operands(1, 1, offsets[-1], offsets[-1], 8, HALF), mask


def test_thousands_of_short_sequences_share_a_few_launches(anywhere, monkeypatch):
    calls, (inputs, mask) = counted(monkeypatch, Whole, "forward"), short_sequences(3000, None)
    anywhere.run(*inputs, mask=mask)
    assert 0 < len(calls) <= 3


def test_so_do_those_that_only_the_gpu_knows(unread, monkeypatch):
    calls = [counted(monkeypatch, torch_internals, name) for name in ("varlen", "varlen_backward")]
    inputs, mask = short_sequences(1000, unread.device)
    unread.run(*inputs, mask=mask)
    assert all(0 < len(launches) <= 7 for launches in calls)
    # The kernel's buffers have the size of its log-sum-exp, times the head size.
    assert max(given[10].numel() for given in calls[1]) <= 6 * inputs[0].shape[2]


@pytest.mark.parametrize("kind", ["window", "bottom-right", "packed", "layout"])
def test_memory_at_four_times_the_length(device, kind):
    def memory(length):
        with torch.device(device):
            inputs = operands(1, 1, length, length + 64 * (kind == "bottom-right"), 8)
            mask = {
                "window": lambda: masks.Window(127, 0),
                "bottom-right": lambda: masks.Causal("bottom_right"),
                "packed": lambda: masks.Packed(torch.arange(0, length + 1, 128)),
                "layout": lambda: masks.BlockSparse(torch.eye(length // 128, dtype=torch.bool).flip(0), 128),
            }[kind]()
        return peak_bytes(lambda: Site(device, "torch").run(*inputs, mask=mask), device)

    shortest = 1024 if device == "cpu" else 16384
    assert memory(4 * shortest) < 4.5 * memory(shortest)


@pytest.mark.parametrize(("first", "second"), [("torch", "tiled"), ("tiled", "torch")])
def test_either_backward_follows_either_forward(anywhere, costs, first, second):
    pattern = Pattern([(9, 0, "bottom_right")], packings=[([2, 20, 25, 31, 60], [0, 30, 30, 34, 50], None)])
    query, key, value = operands(1, 2, 62, 50, 16)
    visibility, needs = resolve(pattern.mask(), (1, 2, 62, 50), None), Needs(True, True, True)
    inputs, options = Inputs(query, key, value, packing=visibility.packing), Options(0.25, band=visibility.band)
    output, statistics = _serve.forward(_serve.route(inputs, options, needs, first), inputs, True)
    d_output = torch.randn_like(output)
    gradients = _serve.backward(Saved(inputs, output, statistics, d_output, None), options, needs, second)
    results = {"output": output, "lse": _serve.lse(statistics)} | dict(zip(Needs._fields[:3], gradients, strict=False))
    assert_accurate(Definition(query, key, value, d_output, pattern.dense(1, 62, 50)[0]), results)


def test_a_cut_is_not_kept_past_a_change_of_the_offsets_or_the_layout(anywhere):
    inputs = operands(1, 1, 64, 64, 8)
    for offsets in ([0, 9, 20, 64], [0, 11, 20, 64]):
        anywhere.check(*inputs, mask=Pattern(packings=[(offsets, None, None)]))
    for layout in (torch.eye(4, dtype=torch.bool), torch.eye(4, dtype=torch.bool).flip(0)):
        anywhere.check(*inputs, mask=Pattern(layouts=[(layout, 16)]))


def test_a_layout_on_the_gpu_is_read_only_for_a_large_call(unread, monkeypatch):
    layout = torch.eye(16, dtype=torch.bool)
    monkeypatch.setattr(pieces_cutting, "_ON_GPU", pieces_cutting._ON_GPU._replace(gathering=0))
    for scores, keys in ((256 * 256 + 1, 256), (256 * 256, 16)):
        monkeypatch.setattr(pieces_cutting, "_WORTH_A_WAIT", scores)
        calls = counted(monkeypatch, Whole, "forward")
        unread.check(*operands(1, 1, 256, 256, 8), mask=Pattern(layouts=[(layout, 16)], home=unread.device))
        assert {inputs.key.shape[2] for _, inputs, _ in calls} == {keys}


@pytest.mark.parametrize(
    ("card", "trains", "dropout", "is_gathered"),
    [
        (CARD, False, 0.0, True),
        (CARD, True, 0.0, False),
        (CARD, False, 0.1, False),  # as it will be in training
        ("H100", False, 0.0, False),
    ],
)
def test_a_layout_is_gathered_only_where_that_beats_the_dense_kernel(monkeypatch, card, trains, dropout, is_gathered):
    monkeypatch.setattr(pieces_cutting, "_ON_CPU", pieces_cutting._ON_GPU)
    mask = masks.BlockSparse(torch.eye(10, dtype=torch.bool), 32)
    inputs, options = normalise(*operands(1, 1, 320, 320, 16, HALF), mask=mask, dropout=dropout)
    found = pieces_cutting.cut(Problem.of(inputs, options, Needs(trains)), inputs, devices.named(card))
    assert [piece.width for piece in found] == [32 if is_gathered else 320]


def random_cached_calls(name):
    with served() as calls:
        for call in range(25):
            check_a_random_call(None, Draws(random.Random(f"{name} {call}"), random.Random(call)), 100)
    assert calls["torch"] >= 5


def test_random_calls_on_a_cache_on_a_cpu():
    random_cached_calls("read")


def test_random_calls_on_a_cache_that_is_not_read(unread):
    random_cached_calls("unread")


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("fresh", [[1, 1, 1], [3, 3, 3], [70, 1, 0]], ids=str)
@pytest.mark.parametrize("band", [BANDS[2], BANDS[4], [(300, 2, "bottom_right")]], ids=str)
def test_a_cache_is_served_a_few_sequences_at_a_time(unread, monkeypatch, page_size, fresh, band):
    monkeypatch.setattr("snugattn._backends.tiled.kv_cache.ELEMENTS_AT_ONCE", 2 * 2 * 620 * 16)
    scene = Scene([600, 0, 30], fresh, page_size=page_size, packed=fresh[0] == 70)
    scene.check("torch", band)
    output = snugattn.attention_with_cache(
        scene.query, *scene.caches, **scene.arguments, mask=Pattern(band).mask(), backend="torch"
    )
    scene.check_results({"output": output}, Pattern(band))


@pytest.mark.gpu
@pytest.mark.parametrize("home", [None, "cuda"])
def test_no_call_waits_and_a_graph_replays(home):
    with torch.device("cuda"):
        inputs, site, scene = (
            operands(1, 2, 200, 200, 32, HALF),
            Site("cuda", "torch"),
            Scene([40, 9], [1, 1], page_size=8),
        )
        patterns = [
            Pattern([(50, 0, "bottom_right")], [170], home=home),
            Pattern([causal()], [190], [([0, 9, 30, 30, 50, 200], None, None)], home=home),
            Pattern(layouts=[random_layout(200, 200, 32, 2, density=0.1)], home=home),
        ]
        made = [pattern.mask() for pattern in patterns]

    def run():
        return [site.run(*inputs, mask=mask) for mask in made], scene.call(backend="torch")

    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    inputs[0].normal_()
    graph.replay()
    torch.testing.assert_close(captured, run(), atol=4e-3, rtol=2e-3)


def test_tiled_keeps_the_few_queries_for_which_it_is_faster_on_a_cpu():
    def backend(queries, key_heads):
        inputs = operands(1, 4, queries, 99, 16, key_heads=key_heads)
        return snugattn.explain(*inputs, mask=masks.Window(50, 0, "bottom_right")).backend

    assert [backend(4, 2), backend(4, 4), backend(1, 2), backend(16, 2)] == ["tiled", "torch", "torch", "torch"]
    for dtype, name in ((torch.bfloat16, "tiled"), (torch.float32, "torch")):
        with served() as calls:
            Scene([9], [1], dtype=dtype).call()
        assert calls == {name: 1}
