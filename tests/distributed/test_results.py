"""Ranks together give what one process gives, in less memory each, and with equal work."""

import itertools
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel

import snugattn
from snugattn import _serve, masks
from snugattn._core.visibility import FAR, Band
from snugattn._distributed import stripes

from support.accuracy import Definition, assert_accurate
from support.children import finish, start
from support.memory import peak_resident_bytes
from support.patterns import Pattern, causal
from support.ranks import on_ranks
from support.sites import ON_HOPPER, has_kernels_for, leaves, needs_interpreter, operands, served

HALF, BRAIN, DOUBLE = torch.float16, torch.bfloat16, torch.float64
STRATEGIES = ("ring", "all_to_all")
ROWS = ("query", "key", "value")


def cut(total, shares):
    """Splits a length in these proportions."""
    edges = [total * edge // sum(shares) for edge in itertools.accumulate(shares, initial=0)]
    return [stop - first for first, stop in itertools.pairwise(edges)]


def joined(shard, group=None):
    shards = [None] * dist.get_world_size(group)
    dist.all_gather_object(shards, shard.detach().cpu(), group)
    return torch.cat(shards, 2).to(shard.device)


def check(inputs, shares, windows=(), needs=ROWS, group=None, **options):
    """Every rank draws the same whole tensors. The first holds all the shards' results to the accuracy rule."""
    query, key, _ = inputs
    rank, pattern = dist.get_rank(group), Pattern(list(windows))

    def shard(tensor, order=1):
        return tensor.split(cut(tensor.shape[2], shares[::order]), 2)[rank]

    with torch.device(query.device):
        d_output = torch.randn(*query.shape[:3], inputs[2].shape[3]).to(query.dtype)
        d_lse = torch.randn(query.shape[:3]).double() if options.get("return_lse") else None
        visible = pattern.dense(1, query.shape[2], key.shape[2])[0]
    own = {name: shard(x, order).detach() for name, x, order in zip(ROWS, inputs, (1, -1, -1), strict=True)}
    wanted = {name: own[name].requires_grad_() for name in needs}
    found = snugattn.distributed.attention(**own, mask=pattern.mask(), group=group, **options)
    results = {"output": found} if d_lse is None else dict(zip(("output", "lse"), found, strict=True))
    assert results["output"].transpose(1, 2).is_contiguous()
    if wanted:
        incoming = [shard(x).to(y.dtype) for x, y in zip((d_output, d_lse), results.values(), strict=False)]
        results |= zip(wanted, torch.autograd.grad([*results.values()], [*wanted.values()], incoming), strict=True)
    spelt_out = {name: options.get(name) for name in ("scale", "softcap")}
    d_lse = None if d_lse is None else d_lse.to(results["lse"].dtype)
    definition = Definition(*inputs, d_output, visible, d_lse=d_lse, **spelt_out)
    whole = {name: joined(result, group) for name, result in results.items()}
    if rank == 0:
        assert_accurate(definition, whole)


def many_calls(rank, count, strategy):
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills fresh buffers with NaN
    even, uneven, gappy = [1] * count, [5, 1, 3, 2][:count], [0, 2, 0, 1][:count]
    for shares, windows in itertools.product((even, uneven, gappy), ([], [causal()])):
        check(operands(2, 12, 47, 47, 16, HALF), shares, windows, strategy=strategy)
    for heads, key_heads in ((12, 2), (6, 3), (8, 1), (5, 5), (1, 1)):
        inputs = operands(1, heads, 33, 33, 8, key_heads=key_heads, value_size=24)
        check(inputs, uneven, [causal()], strategy=strategy, scale=0.2)
    windows = (causal(), causal("bottom_right"), (5, 2, "top_left"), (0, 0, "bottom_right"), (9, None, "top_left"))
    for lengths, window in itertools.product(((19, 42), (42, 19), (1, 2)), windows):
        check(operands(1, 4, *lengths, 8, key_heads=2), uneven, [window], strategy=strategy, return_lse=True)
    for needs in ([], ["query"], ["key"], ["query", "value"]):
        check(operands(1, 4, 30, 30, 8, BRAIN), uneven, [causal()], needs, strategy=strategy, softcap=2.0)
    return True


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_results_and_gradients(count, strategy):
    assert all(on_ranks(count, many_calls, count, strategy))


def two_groups(rank):
    own = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
    torch.manual_seed(rank % 2)
    for strategy in STRATEGIES:
        check(operands(1, 2, 21, 21, 8), [2, 1], [causal()], group=own, strategy=strategy)
    return True


def test_groups_keep_to_themselves():
    assert all(on_ranks(4, two_groups))


def second_derivatives(rank):
    def penalty_gradients(attend, inputs):
        inputs = leaves(*inputs)
        first = torch.autograd.grad(attend(*inputs, mask=masks.Causal()).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    inputs = operands(1, 2, 10, 10, 4, DOUBLE)
    own = [x.chunk(2, 2)[rank] for x in inputs]
    expected = [x.chunk(2, 2)[rank] for x in penalty_gradients(snugattn.attention, inputs)]
    torch.testing.assert_close(list(penalty_gradients(snugattn.distributed.attention, own)), expected)
    with pytest.raises(ValueError, match="the ring has no second derivative"):  # which serves 1 head on 2 ranks
        penalty_gradients(snugattn.distributed.attention, [x[:, :1] for x in own])
    return True


def test_the_default_strategy_and_second_derivatives():
    assert all(on_ranks(2, second_derivatives))


def dtensors(rank):
    whole = torch.randn(1, 2, 6, 8)
    shared = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(1)])
    with snugattn.patch_torch(), sdpa_kernel(SDPBackend.MATH):
        output = torch.nn.functional.scaled_dot_product_attention(shared, shared, shared)
    torch.testing.assert_close(output.full_tensor(), snugattn.attention(whole, whole, whole))
    with pytest.raises(TypeError, match=r"pass query\.to_local"):
        snugattn.distributed.attention(shared, shared, shared)
    return True


def test_dtensors_work_under_the_patch_and_are_no_shards():
    assert all(on_ranks(2, dtensors))


def on_our_kernels(rank, count, device, size, dtype, length, backend):
    with served() as calls, torch.device(device):
        for strategy, windows in itertools.product(STRATEGIES, ([], [causal()])):
            inputs = operands(1, 4 if device == "cuda" else 2, length, length, size, dtype, key_heads=2)
            check(inputs, [3, 2][:count], windows, strategy=strategy, backend=backend, return_lse=bool(windows))
    return set(calls)


@needs_interpreter
def test_the_interpreter():
    assert on_ranks(2, on_our_kernels, 2, "cpu", 16, HALF, 41, "triton") == [{"triton"}] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("count", "library", "size", "dtype"),
    [
        *((2, "gloo", *head) for head in ((64, BRAIN), (128, HALF), (40, torch.float32), (512, BRAIN))),
        *((1, library, 64, BRAIN) for library in ("nccl", "cpu:gloo,cuda:nccl")),
    ],
)
def test_on_one_gpu(count, library, size, dtype):
    forced = "hopper" if ON_HOPPER and size != 40 else None  # or it would leave the smaller chunks to triton
    found = on_ranks(count, on_our_kernels, count, "cuda", size, dtype, 2501, forced, backend=library)
    assert len(found) == count
    assert all(x == {forced or "triton"} if has_kernels_for(dtype) else x <= {"torch", "tiled"} for x in found)


def peaks(rank, count):
    def peak(strategy, mask):
        return peak_resident_bytes(
            lambda: snugattn.distributed.attention(*leaves(*given), strategy=strategy, mask=mask).sum().backward()
        )

    torch.use_deterministic_algorithms(True)  # fills each fresh buffer, so it counts before anything arrives in it
    given = operands(32, 12, 48 // count, 48 // count, 64)
    return [peak(*case) for case in itertools.product(STRATEGIES, (None, masks.Causal()))]


@pytest.mark.skipif(
    not os.access("/proc/self/clear_refs", os.W_OK), reason="it reads Linux's count of a process's memory"
)
def test_memory_falls_with_the_number_of_ranks():
    two, four = (torch.tensor(on_ranks(count, peaks, count)).amax(0) for count in (2, 4))
    assert (four < 0.65 * two).all()


def visible_scores(rank, shares):
    """The number of visible scores in each call that reaches a back end, by strategy."""
    found, forward = {strategy: [] for strategy in STRATEGIES}, _serve.forward

    def record(route, inputs, keep_statistics):
        (batches, heads, queries, _), keys = inputs.query.shape, inputs.key.shape[2]
        low, high = route.plan.problem.limits
        distances = torch.arange(keys) - torch.arange(queries)[:, None]
        found[strategy].append(batches * heads * int(((distances >= low) & (distances <= high)).sum()))
        return forward(route, inputs, keep_statistics)

    _serve.forward = record
    length = cut(600, shares)[rank]
    for strategy in STRATEGIES:
        snugattn.distributed.attention(*operands(1, 12, length, length, 8), mask=masks.Causal(), strategy=strategy)
    return found


@pytest.mark.parametrize("shares", [[1, 1], [1, 5, 2], [1, 1, 1, 1]], ids=str)
def test_causal_work_is_even_at_every_step(shares):
    found = on_ranks(len(shares), visible_scores, shares)
    for strategy in STRATEGIES:
        work = torch.tensor([one[strategy] for one in found])
        assert work.sum() == 12 * 600 * 601 // 2, strategy
        assert (work.amax(0) < 1.02 * work.amin(0)).all(), strategy


SIDES = st.one_of(st.just(FAR), st.integers(0, 12))


@given(st.integers(1, 5), st.integers(0, 14), st.integers(0, 14), st.builds(Band, SIDES, SIDES, SIDES, SIDES))
def test_the_stripes_blocks_make_up_the_band(ranks, queries, keys, band):
    def dense(band, queries, keys):
        low, high = band.limits(slice(0, queries), slice(0, keys))
        distances = torch.arange(keys) - torch.arange(queries)[:, None]
        return (distances >= low) & (distances <= high)

    found, limits = torch.zeros(queries, keys, dtype=torch.bool), band.limits(slice(0, queries), slice(0, keys))
    for own, other in itertools.product(range(ranks), repeat=2):
        share = found[own::ranks, other::ranks]
        if block := stripes.block_of(limits, own - other, ranks, *share.shape):
            place = share[block.queries, block.keys]
            place.copy_(dense(block.band, *place.shape))
            assert min(block.band) >= 0
            assert place.any(1).all()
    assert torch.equal(found, dense(band, queries, keys))


def test_the_manuals_example_under_torchrun(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text()
    script = tmp_path / "long.py"
    script.write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output, _ = finish(start("-m", "torch.distributed.run", *options, script, CUDA_VISIBLE_DEVICES=""))
    assert sorted(re.findall(r"rank (\d) has \(1, 8, 1024, 64\)", output)) == ["0", "1"]


def with_lazy_tensors(rank, device):
    """The ring's results from plain tensors, from ones negated on reading, and from a gradient with no memory."""
    with torch.device(device):
        query, key, value = operands(1, 1, 20, 20, 16, HALF)

    def results(query, loss):
        inputs = leaves(query, key, value)
        output = snugattn.distributed.attention(*inputs, strategy="ring", backend="triton")
        return [x.tolist() for x in (output, *torch.autograd.grad(loss(output), inputs))]

    return (
        results(query, torch.sum),
        results(torch._neg_view(-query), torch.sum),
        results(query, lambda x: x.sgn().sum()),
    )


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=needs_interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_ring_reads_the_value_of_a_lazy_tensor(device):
    for plain, negated, flat in on_ranks(2, with_lazy_tensors, device):
        assert negated == plain
        assert not any(torch.tensor(gradient).any() for gradient in flat[1:])
