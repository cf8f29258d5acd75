"""Empty sizes, grouped heads, causal alignment, and sizes past 16 and 32 bits."""

import pytest
import torch

from snugattn import masks

from support.accuracy import Definition, assert_accurate
from support.memory import peak_bytes
from support.sites import GPU_BACKENDS, Site, operands
from support.values import assert_values, base_case, column

HALF = torch.float16


@pytest.fixture(params=GPU_BACKENDS)
def giant_site(request):
    with torch.device("cuda"):
        yield Site("cuda", request.param)
    torch.cuda.empty_cache()


def smallest_head(site):
    return 40 if site.backend == "hopper" else 16


@pytest.mark.parametrize("axis", range(3), ids=["batch", "head", "row"])
def test_a_stride_of_two_to_the_thirty(giant_site, axis):
    shape, strides = [1, 1, 1, 64], [64, 64, 64, 1]
    shape[axis], strides[axis] = 3, 2**30
    storage = torch.zeros(2**31 + 256, dtype=HALF)
    views = [storage.as_strided(shape, strides, 64 * n).copy_(torch.randn(shape)) for n in range(4)]
    giant_site.check(*views[:3], d_output=views[3])


def test_rows_that_start_past_two_to_the_thirty_one(giant_site):
    storage = torch.zeros(520 * 2**22, dtype=HALF)
    shape, strides = (1, 1, 520, 64), (64, 64, 2**22, 1)
    views = [storage.as_strided(shape, strides, 64 * n).copy_(torch.randn(shape)) for n in range(4)]
    giant_site.check(*views[:3], d_output=views[3])


def test_a_mask_of_two_gibibytes(giant_site):
    length = 46400
    query, key, value = operands(1, 1, length, length, 16, HALF)
    mask, d_output = torch.ones(length, length, dtype=torch.bool), torch.zeros_like(query)
    mask[-64:], d_output[:, :, -64:] = torch.rand(64, length) < 0.01, torch.randn(64, 16)
    results = giant_site.run(query, key, value, mask=mask, d_output=d_output)
    results |= {name: results[name][:, :, -64:] for name in ("output", "query")}
    assert_accurate(Definition(query[:, :, -64:], key, value, d_output[:, :, -64:], mask[-64:]), results)


@pytest.mark.parametrize("shape", [(65536, 1, 2, 2), (1, 65536, 2, 2), (256, 256, 2, 2), (1, 1, 8388609, 2)], ids=str)
def test_grid_limits(giant_site, shape):
    query, key, value = operands(*shape, smallest_head(giant_site), HALF)
    giant_site.check(query, key, value, d_output=torch.randn_like(query) / 16)


def test_eight_million_keys(giant_site):
    giant_site.check(*operands(1, 1, 2, 8388609, smallest_head(giant_site), torch.bfloat16))


@pytest.mark.parametrize("shape", [(0, 2, 3, 5), (2, 0, 3, 5), (2, 2, 0, 5), (2, 2, 3, 0)], ids=str)
def test_empty_sizes(site, shape):
    inputs = operands(*shape, 8, value_size=4)
    results = site.run(*inputs, bias=torch.zeros(shape[2:]), d_lse=torch.ones(shape[:3]), mask=masks.Causal())
    assert torch.equal(results.pop("lse"), torch.full(shape[:3], -torch.inf))
    assert [x.shape for x in results.values()] == [(*shape[:3], 4), *(x.shape for x in inputs), shape[2:]]
    assert not any(result.any() for result in results.values())


def test_a_head_of_size_zero(site):
    query, key, value = base_case()
    results = site.run(query[..., :0], key[..., :0], value)
    assert_values(results["output"], 2.5)
    assert_values(results["value"], 0.25)
    assert results["key"].shape == (1, 1, 4, 0)


def test_a_value_of_size_zero(site):
    query, key, value = base_case()
    output, lse = site.attention(query, key, value[..., :0], return_lse=True)
    assert output.shape == (1, 1, 1, 0)
    assert_values(lse, 3.4402)


def test_neighbouring_query_heads_share_a_key_head(site):
    value, d_output = column(10, 20).transpose(1, 2), column(1, 2, 3, 4).transpose(1, 2)
    results = site.run(torch.ones(1, 4, 1, 1), torch.ones(1, 2, 1, 1), value, d_output=d_output)
    assert_values(results["output"], [10, 10, 20, 20])
    assert_values(results["value"], [3, 7])


def test_a_mask_follows_the_query_head(site):
    heads, key_heads, length = (6, 2, 40) if site.interpreted else (28, 4, 200)
    mask = torch.rand(heads, length, length) < 0.5
    site.check(*operands(1, heads, length, length, 64, HALF, key_heads=key_heads), mask=mask)


def test_grouped_heads_store_no_scores(giant_site):
    inputs, mask = operands(1, 28, 4096, 4096, 64, HALF, key_heads=4), torch.ones(28, 4096, 4096, dtype=torch.bool)
    assert peak_bytes(lambda: giant_site.run(*inputs, mask=mask), "cuda") < mask.numel()


@pytest.mark.parametrize(
    ("queries", "keys", "align", "expected"),
    [
        (2, 5, "top_left", [1, 1.5]),
        (2, 5, "bottom_right", [2.5, 3]),
        (5, 2, "top_left", [1, 1.5, 1.5, 1.5, 1.5]),
        (5, 2, "bottom_right", [0, 0, 0, 1, 1.5]),
        (1, 5, "top_left", [1]),
        (1, 5, "bottom_right", [3]),
    ],
)
def test_causal_alignment(site, queries, keys, align, expected):
    inputs = column(*[0] * queries), column(*[0] * keys), column(*range(1, keys + 1))
    assert_values(site.attention(*inputs, mask=masks.Causal(align)), expected)


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("queries", "keys"), [(200, 70), (70, 200), (193, 193)])
def test_causal_across_tiles(site, queries, keys, align):
    site.check(*operands(1, 1, queries, keys, 64, HALF), causal=align)


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("queries", "keys"), [(50, 21), (21, 50), (65, 71)])  # the last pads its products
def test_causal_with_a_large_head(site, queries, keys, align):
    site.check(*operands(2, 2, queries, keys, 264, HALF, key_heads=1), causal=align)


@pytest.mark.parametrize("causal", [None, "top_left", "bottom_right"])
def test_few_keys_split_the_queries(site, causal):
    site.check(*operands(1, 2, 1100, 20, 64, HALF, key_heads=1), causal=causal)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(("scale", "expected"), [(0, [1, 1.5, 2, 2.5]), (-1, [1, 1.2689, 1.4248, 1.5073])])
def test_a_scale_that_is_not_positive(site, scale, expected, dtype):
    query, key, value = base_case(dtype)
    results = site.check(query.expand(1, 1, 4, 1), key, value, causal="top_left", scale=scale)
    assert_values(results["output"], expected, 1e-4 if dtype == torch.float32 else 1e-3)


@pytest.mark.parametrize("splits", [2, 3, 4, 7])
def test_a_groups_heads_are_split_unevenly(monkeypatch, own_site, splits):
    monkeypatch.setattr("snugattn._backends.triton.heuristics.splits._query_splits", lambda problem, room: splits)
    own_site.check(*operands(1, 3, 130 + splits, 40, 16, torch.float16, key_heads=1), causal="top_left")


@pytest.mark.parametrize("shape", [(1, 2, 5, 9), (5, 9)], ids=str)
def test_many_batches_share_a_small_trained_bias(monkeypatch, own_site, shape):
    monkeypatch.setattr("snugattn._backends.triton.variant._BIAS_CTAS", 6)
    own_site.check(*operands(7, 2, 5, 9, 16, torch.float16), bias=torch.randn(shape).half())
