"""Windows, lengths, packing and layouts, on every back end. `check` fills what they exclude with NaN."""

import pytest
import torch

from snugattn import masks
from snugattn._backends.tiled import blocks

from support.caches import forget_plans
from support.patterns import Pattern, causal, random_layout
from support.sites import SITES, leaves, operands, tokens
from support.values import assert_values, column

HALF = torch.float16
LARGE_HEAD = 264


# Each site with lists and a layout on the host, and our back ends with tensors that they may not read.
homes = pytest.mark.parametrize(
    ("site", "home"),
    [
        pytest.param(site.values[0], hidden, id=site.id + "-unread" * hidden, marks=site.marks)
        for site in SITES
        for hidden in (False, True)
        if not hidden or site.id in ("cpu-tiled", "gpu-tiled", "gpu-triton", "gpu-hopper")
    ],
    indirect=True,
)


@pytest.fixture
def home(request, site, monkeypatch):
    if request.param and site.device == "cpu":
        monkeypatch.setattr(blocks, "on_host", lambda tensor: tensor.is_floating_point())
    return site.device if request.param else None


def counting(site, queries, keys, mask, **options):
    """Runs attention with equal scores over the values 1, 2, 3 and so on."""
    return site.run(
        torch.zeros(1, 1, queries, 1), torch.zeros(1, 1, keys, 1), column(*range(1, keys + 1)), mask=mask, **options
    )


@pytest.mark.parametrize(
    ("queries", "mask", "expected"),
    [
        (5, masks.Window(2, 0), [1, 1.5, 2, 3, 4]),
        (5, masks.Window(2, None) & masks.Causal(), [1, 1.5, 2, 3, 4]),
        (5, masks.Window(0, 0), [1, 2, 3, 4, 5]),
        (5, masks.Window(1, 2), [2, 2.5, 3.5, 4, 4.5]),
        (5, masks.Window(10**30, None), 3),
        (2, masks.Window(1, 0), [1, 1.5]),
        (2, masks.Window(1, 0, "bottom_right"), [3.5, 4.5]),
        (7, masks.Window(1, 0), [1, 1.5, 2.5, 3.5, 4.5, 5, 0]),
        (2, masks.Causal() & masks.Window(1, 0, "bottom_right"), 0),
        (2, masks.KeyLengths([3]) & masks.Causal("bottom_right"), [1.5, 2]),
        (5, masks.Packed([0, 2, 5]) & masks.Causal(), [1, 1.5, 3, 3.5, 4]),
        (2, masks.Packed([0, 1, 2], [0, 3, 5], k_lengths=[2, 1]), [1.5, 4]),
    ],
    ids=str,
)
def test_known_values(site, queries, mask, expected):
    assert_values(counting(site, queries, 5, mask)["output"], expected)


@homes
def test_an_empty_sequence_and_a_token_in_none(site, home):
    results = counting(site, 6, 6, Pattern(packings=[([0, 2, 2, 5], None, None)], home=home).mask())
    assert_values(results["output"], [1.5, 1.5, 4, 4, 4, 0])
    assert_values(results["value"], [1, 1, 1, 1, 1, 0])


@pytest.mark.parametrize("queries", [1, 20])
@homes
def test_a_cache_with_nan_in_its_unused_slots(site, home, queries):
    query, key, value = operands(1, 2, queries, 128, 16, HALF)
    expected = site.run(query, key[:, :, :48], value[:, :, :48], mask=masks.Causal("bottom_right"))
    key[:, :, 48:] = value[:, :, 48:] = torch.nan
    results = site.run(query, key, value, mask=Pattern([causal("bottom_right")], [48], home=home).mask())
    for name in ("key", "value"):
        assert not results[name][:, :, 48:].any()
        results[name] = results[name][:, :, :48]
    torch.testing.assert_close(results, expected, atol=4e-3, rtol=2e-3)


@pytest.mark.parametrize("size", [16, LARGE_HEAD])
@pytest.mark.parametrize("spoilt", ["query", "key", "value", "d_output"])
@homes
def test_nan_in_one_sequence_stays_there(site, home, spoilt, size):
    given = dict(zip(("query", "key", "value"), operands(1, 1, 40, 40, size, HALF), strict=True))
    given["d_output"] = tokens(1, 1, 40, size, HALF)
    options = {"mask": Pattern(packings=[([0, 10, 25, 40], None, None)], home=home).mask(), "softcap": 5.0}
    expected = site.run(**given, **options)
    given[spoilt][:, :, 12] = torch.nan
    results = site.run(**given, **options)
    others = torch.tensor([*range(10), *range(25, 40)])
    assert all(torch.equal(results[name][:, :, others], expected[name][:, :, others]) for name in results)
    assert results["value" if spoilt == "d_output" else "output"][:, :, 12].isnan().all()
    assert results["query"][:, :, 12].isnan().all()


@homes
def test_nan_in_no_sequence_stays_out_of_padded_matmuls(site, home):
    inputs, d_output = operands(1, 1, 135, 135, 264, HALF), tokens(1, 1, 135, 264, HALF)
    pattern = Pattern(packings=[([0, 129, 133], None, None)], home=home)
    expected = site.check(*inputs, mask=pattern, d_output=d_output)
    d_output[:, :, 133:] = torch.nan
    results = site.run(*inputs, mask=pattern.mask(), d_output=d_output)
    assert all(torch.equal(results[name], expected[name]) for name in results)


@pytest.mark.parametrize(
    ("queries", "keys", "window"),
    [(256, 256, (140, 0, "top_left")), (150, 270, (None, 70, "bottom_right")), (270, 150, (3, 150, "bottom_right"))],
)
def test_windows_across_tiles(site, queries, keys, window):
    site.check(*operands(1, 1, queries, keys, 16, HALF), mask=Pattern([window]))


@homes
def test_lengths_of_every_kind(site, home):
    pattern = Pattern([(90, 0, "bottom_right")], [0, 1, 64, 130, 140], home=home)
    site.check(*operands(5, 1, 33, 140, 16, HALF), mask=pattern)


@pytest.mark.parametrize("size", [16, LARGE_HEAD])
@homes
def test_packed_cross_attention_with_gaps(site, home, size):
    packing = [3, 3, 80, 81, 90, 150], [2, 20, 170, 170, 171, 200], [18, 140, 0, 1, 7]
    site.check(
        *operands(1, 2, 155, 205, size, HALF, key_heads=1),
        mask=Pattern([causal("bottom_right")], packings=[packing], home=home),
    )


def test_no_sequences_at_all(site):
    assert not any(result.any() for result in counting(site, 3, 3, masks.Packed([0])).values())


@pytest.mark.parametrize(
    ("block", "queries", "keys"),
    [(16, 48, 64), (17, 50, 70), (32, 90, 128), (64, 128, 192), (100, 150, 210), (128, 140, 256)],
)
@homes
def test_layouts_with_empty_rows(site, home, block, queries, keys):
    layout, _ = random_layout(queries, keys, block, 2)
    layout[0, 0], layout[1, :, -1], layout[1, 0, 0] = False, False, True
    site.check(
        *operands(1, 2, queries, keys, 16, HALF, key_heads=1), mask=Pattern(layouts=[(layout, block)], home=home)
    )


@pytest.mark.parametrize(("queries", "keys"), [(128, 140), (140, 128)])
def test_one_block_that_spans_several_tiles(site, queries, keys):
    site.check(
        *operands(1, 1, queries, keys, 16, HALF), mask=Pattern(layouts=[random_layout(queries, keys, 128, density=1)])
    )


@pytest.mark.parametrize("kind", ["Window", "KeyLengths", "Packed", "BlockSparse"])
@pytest.mark.parametrize(("first", "stop", "mean"), [(256, 300, 277.5), (0, 44, 21.5)])
def test_very_negative_scores_behind_masked_tiles(site, kind, first, stop, mean):
    mask = {
        "Window": masks.Window(43, 0, "bottom_right") if first else masks.Window(0, 43),
        "KeyLengths": masks.KeyLengths([stop]) & masks.Window(43, 0, "bottom_right"),
        "Packed": masks.Packed([0, 1], [first, stop]),
        "BlockSparse": masks.BlockSparse(torch.arange(5)[None] == first // 64, 64) & masks.KeyLengths([stop]),
    }[kind]
    query, key = torch.full((1, 1, 1, 64), 4.0, dtype=HALF), torch.full((1, 1, 300, 64), -4.0, dtype=HALF)
    results = site.run(query, key, column(*range(300), dtype=HALF).expand(1, 1, 300, 64), mask=mask)
    assert_values(results["output"], mean)
    assert_values(results["value"][0, 0, :, 0], [(first <= j < stop) / 44 for j in range(300)])


def list_tiles(monkeypatch, listed):
    """Has calls of any size make block lists for a bool mask, or go without."""
    monkeypatch.setattr("snugattn._backends.triton.heuristics.costs.repays", lambda *_, **__: listed)
    forget_plans(monkeypatch)


@pytest.mark.parametrize(
    "site", [site for site in SITES if site.id in ("cpu-tiled", "interpreter", "gpu-triton")], indirect=True
)
@pytest.mark.parametrize("shape", [(1, 1, 1, 400), (1, 1, 200, 400)], ids=["padding", "dense"])
def test_a_bool_masks_empty_tiles_are_not_read(monkeypatch, site, shape):
    list_tiles(monkeypatch, True)
    query, key, value = operands(1, 1, 200, 400, 16, HALF)
    mask = (torch.arange(400) % 384 < 60).expand(shape).contiguous()
    expected = site.check(query, key, value, mask=mask, d_output=torch.ones_like(query))
    key[:, :, 128:384] = value[:, :, 128:384] = torch.nan
    torch.testing.assert_close(site.run(query, key, value, mask=mask), expected, atol=0, rtol=0)


@pytest.mark.parametrize("mask", [masks.Window(70, 0), masks.BlockSparse(torch.eye(2, dtype=torch.bool), 128)], ids=str)
def test_huge_scores_keep_their_gradient(site, mask):
    """At these scores a folded log-sum-exp is rounded, which backward has to notice in each of its loops."""
    number = 30.0 if site == ("cuda", "torch") else 120.0  # its one float32 log-sum-exp is a documented limit
    query, key = (torch.full((1, 1, 256, 16), sign * number, dtype=HALF) for sign in (1, -1))
    visible = mask.to_dense(256, 256).to(site.device).double()
    d_value = site.run(query, key, torch.ones_like(key), mask=mask, needs=["value"])["value"]
    torch.testing.assert_close(
        d_value[..., 0].double(), (visible / visible.sum(3, keepdim=True)).sum(2), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("site", [site for site in SITES if site.id in ("interpreter", "gpu-triton")], indirect=True)
@pytest.mark.parametrize("listed", [True, False], ids=["shared lists", "no lists"])
def test_long_bool_masks_share_lists_between_tiles_or_go_without(monkeypatch, site, listed):
    monkeypatch.setattr("snugattn._backends.triton.passes.block_lists._MOST_LISTS", 2)
    list_tiles(monkeypatch, listed)
    visible = torch.ones(5, 5, dtype=torch.bool).tril().triu(-1).repeat_interleave(64, 0).repeat_interleave(64, 1)
    site.check(*operands(1, 1, 300, 290, 16, HALF), mask=visible[:300, :290])


def test_lengths_and_offsets_may_be_updated_in_place(site):
    lengths, offsets = torch.tensor([2]), torch.tensor([0, 1, 5], dtype=torch.int32)
    found = []
    for mask, numbers in ((masks.KeyLengths(lengths), lengths), (masks.Packed(offsets), offsets[1])):
        for _ in range(2):
            found.append(float(counting(site, 5, 5, mask)["output"][0, 0, 0]))
            numbers += 1
    assert found == pytest.approx([1.5, 2, 1, 1.5])


def test_a_layout_is_copied(site):
    layout = torch.tensor([[True, False]])
    mask = masks.BlockSparse(layout, 16)
    layout.fill_(True)
    assert_values(counting(site, 1, 32, mask)["output"], 8.5)


def test_a_mask_made_in_inference_mode_can_train(site):
    with torch.inference_mode():
        mask = masks.BlockSparse(torch.ones(1, 1, dtype=torch.bool), 16) & masks.Packed([0, 2, 4])
        site.attention(*operands(1, 1, 4, 4, 8), mask=mask)
    inputs = leaves(*operands(1, 1, 4, 4, 8))
    site.attention(*inputs, mask=mask).sum().backward()
    assert_values(inputs[2].grad.sum(2), 4)
