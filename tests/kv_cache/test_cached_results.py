"""`attention_with_cache`: its results and its writes."""

import random

import numpy as np
import pytest
import torch

import snugattn
from snugattn import masks
from snugattn._hardware import devices

from support.draws import Draws
from support.kv_caches import WILD, Scene, check_a_random_call, same_bits
from support.sites import or_tiled, served

CAUSAL = (None, 0, "bottom_right")


@pytest.mark.parametrize("run", range(6))  # apart, so that several processes can share the compiles
def test_random_calls(backend, run):
    on_gpu = torch.empty(0).is_cuda
    kinds, calls = (12, 1) if backend == "tiled" else (3, 6) if on_gpu else (3, 1)
    for kind in range(kinds):
        for call in range(calls):
            draws = Draws(random.Random(f"{run} {kind}"), random.Random(f"{run} {kind} {call}"))
            check_a_random_call(backend, draws, 700 if on_gpu else 140)


@pytest.mark.parametrize("page_size", [None, 16, 5, 256])
def test_a_long_sequence_has_its_keys_split(backend, page_size):
    Scene([1100, 30], [1, 1], key_heads=1, page_size=page_size).check(backend, sinks=torch.randn(4))


@pytest.mark.parametrize("size", [96, 128])
def test_float32_scores_are_summed_accurately_over_a_long_head(backend, size):
    """With two keys nothing averages a score's error out, and the plain operations are at their most accurate."""
    for _ in range(100 if torch.empty(0).is_cuda else 1):
        Scene([1], [1], heads=8, key_heads=2, sizes=(size, size), dtype=torch.float32).check(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [5, 64, 128])
def test_each_decoded_float32_token_keeps_to_the_rule_alone(size):
    """A row has few scores that count, so no average hides their errors. In 3xTF32, up to 3% of these would fail."""
    with torch.device("cuda"):
        held = [2, 29] * 100 + [200]
        Scene(held, [1] * len(held), heads=1, key_heads=1, sizes=(size, size), dtype=torch.float32).check("triton")


@pytest.mark.parametrize(("queries", "group", "keys"), [(1, 4, 40), (2, 2, 40), (2, 2, 200)])
def test_a_group_of_few_float32_queries_is_as_accurate_as_each_alone(device, queries, group, keys):
    """At this scale the scores' rounding is most of the error."""
    with torch.device(device):
        for _ in range(20):
            scene = Scene([keys], [queries], heads=4 * group, key_heads=4, sizes=(192, 64), dtype=torch.float32)
            scene.check("tiled", scale=0.5)
            if devices.describe(scene.query.device).capability >= 80:
                scene.check(scale=0.5)
            if device == "cpu" or queries > 1:
                scene.check("torch", scale=0.5)
                continue
            # PyTorch's GPU kernel has a stated limit here. It must give the very bits that it gives each head alone.
            query, key, value = (rows[0][None] for rows in (scene.queries, scene.keys, scene.values))
            key, value = (x.repeat_interleave(group, 1) for x in (key, value))
            alone = torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=0.5)
            assert torch.equal(scene.call(backend="torch", scale=0.5), alone)


@pytest.mark.parametrize("key_heads", [1, 2])
def test_prompts_and_single_tokens_share_a_batch(backend, key_heads):
    scene = Scene([0, 90, 7, 33], [70, 1, 0, 20], heads=2, key_heads=key_heads, page_size=8, packed=True, margin=1)
    scene.check(backend, [CAUSAL])


def test_generating_token_by_token_equals_one_causal_call(backend):
    backend = or_tiled(backend, torch.float32)
    query, key, value = (torch.randn(2, heads, 12, 16) for heads in (2, 1, 1))
    caches, pages, outputs = torch.zeros(2, 8, 1, 4, 16), torch.tensor([[5, 0, 3], [2, 7, 1]]), []
    lengths = torch.zeros(2, dtype=torch.int32)
    for step in (slice(0, 9), *(slice(i, i + 1) for i in range(9, 12))):
        new = {"key": key[:, :, step], "value": value[:, :, step], "mask": masks.Causal("bottom_right")}
        outputs.append(
            snugattn.attention_with_cache(query[:, :, step], *caches, lengths, pages=pages, backend=backend, **new)
        )
        assert lengths.tolist() == [step.start] * 2
        lengths += step.stop - step.start
    torch.testing.assert_close(torch.cat(outputs, 2), snugattn.attention(query, key, value, mask=masks.Causal()))


def test_a_sequence_sees_what_another_writes_to_a_shared_page(backend):
    backend = or_tiled(backend, torch.float32)
    query, key, value = (torch.randn(1, 1, 5, 16) for _ in range(3))
    caches, pages = torch.full((2, 2, 1, 4, 16), torch.nan), torch.tensor([[1, -1], [1, 0]])
    tables = {"pages": pages, "q_offsets": torch.tensor([0, 4, 5]), "mask": masks.Causal("bottom_right")}
    found = snugattn.attention_with_cache(
        query, *caches, torch.tensor([0, 4]), key=key, value=value, backend=backend, **tables
    )
    torch.testing.assert_close(found, snugattn.attention(query, key, value, mask=masks.Causal()))


@pytest.mark.parametrize("cache", [0, 1], ids=["keys", "values"])
@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_an_operand_may_be_a_view_of_slots_that_the_call_writes(backend, name, cache):
    given = dict(zip(("query", "key", "value"), torch.randn(3, 2, 2, 6, 16).half(), strict=True))
    given |= {"lengths": torch.tensor([3, 2]), "backend": or_tiled(backend, torch.float16)}
    caches = [torch.randn(2, 2, 12, 16).half() for _ in range(2)]
    twins, source = [x.clone() for x in caches], caches[cache].clone()
    # This call has the same shapes and strides, so the second is looked up as its repeat.
    expected = snugattn.attention_with_cache(
        key_cache=twins[0], value_cache=twins[1], **given | {name: source[:, :, 1:7]}
    )
    found = snugattn.attention_with_cache(
        key_cache=caches[0], value_cache=caches[1], **given | {name: caches[cache][:, :, 1:7]}
    )
    assert all(map(torch.equal, caches, twins))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "scene",
    [
        {"held": [0, 0], "fresh": [2, 2], "appends": False, "spare": 0},
        {"held": [0, 0], "fresh": [2, 2], "appends": False},
        {"held": [3, 4], "fresh": [0, 0], "page_size": 2},
        {"held": [3, 4], "fresh": [0, 0], "packed": True, "margin": 2},
    ],
    ids=["no room", "no keys", "no queries", "only queries of no sequence"],
)
def test_empty_calls(backend, scene):
    Scene(**scene).check(backend, sinks=torch.randn(4))


def test_a_batch_of_no_sequences_gives_zeros(backend):
    query, cache, none = torch.randn(1, 2, 3, 16), torch.randn(4, 2, 4, 16), torch.zeros(0, dtype=torch.int32)
    tables = {"pages": none.view(0, 2), "q_offsets": torch.zeros(1, dtype=torch.int32), "key": query, "value": query}
    before = cache.clone()
    assert not snugattn.attention_with_cache(query, cache, cache, none, backend=backend, **tables).any()
    assert torch.equal(cache, before)


@pytest.mark.parametrize(
    ("dtype", "sizes"), [(torch.float16, (576, 512)), (torch.float32, (192, 8)), (torch.float64, (8, 8))]
)
def test_what_the_kernels_do_not_take_is_served_all_the_same(device, dtype, sizes):
    with torch.device(device):
        Scene([40, 9], [12, 12], sizes=sizes, dtype=dtype, page_size=16).check(None, [CAUSAL])


def test_the_output_has_the_memory_order_of_the_query(backend):
    scene = Scene([5, 9], [3, 3])
    scene.query = scene.query.transpose(1, 2).contiguous().transpose(1, 2)
    assert scene.call(backend=backend).transpose(1, 2).is_contiguous()


def test_masks_combine(backend):
    Scene([30, 9], [3, 3]).check(backend, [CAUSAL, (4, None, "bottom_right")])


@pytest.mark.parametrize(
    "form", [torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.short], ids=lambda form: form.__name__
)
def test_tables_may_be_lists_on_the_host_or_of_other_integers(device, form):
    with torch.device(device):
        scene = Scene([20, 9], [1, 3], page_size=4, packed=True)
        for name in ("lengths", "pages", "q_offsets"):
            scene.arguments[name] = form(scene.arguments[name])
        scene.check()


def test_autocast_brings_the_new_tensors_to_the_dtype_of_the_cache(device):
    with torch.device(device):
        scene = Scene([20, 9], [2, 2], dtype=torch.bfloat16)
        scene.query, scene.arguments["key"] = scene.query.float(), scene.arguments["key"].float()
        with torch.autocast(device, torch.bfloat16):
            output = scene.call()
        assert output.dtype == torch.bfloat16
        scene.check_results({"output": output})


def test_a_cache_from_inference_mode_can_be_written_outside_it(backend):
    scene = Scene([5, 9], [1, 1])
    with torch.inference_mode():
        scene.caches = [cache.clone() for cache in scene.caches]
    scene.check_results({"output": scene.call(backend=backend)})


def test_autograd_notices_that_a_saved_cache_was_written(backend):
    scene, weight = Scene([5, 9], [1, 1]), torch.ones((), requires_grad=True)
    loss = (scene.caches[0] * weight).sum()
    scene.call(backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def fenced(cache):
    """The same values in the middle of a larger tensor, and that tensor."""
    whole = torch.full((len(cache) + 2, cache.shape[1], cache.shape[2] + 2, cache.shape[3]), 7.0, dtype=cache.dtype)
    return whole[1:-1, :, 1:-1].copy_(cache), whole


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("page_size", "table", "integers"),
    [(None, "lengths", torch.int32), (4, "lengths", torch.int64), (4, "pages", torch.int64), (3, "pages", torch.int32)],
)
def test_wild_lengths_and_pages_touch_no_other_place(unread_backend, packed, page_size, table, integers):
    for wild in (*WILD[:3], *((2**32, 2**63 - 1) if integers == torch.int64 else ())):
        scene = Scene([9, 6, 13], [2, 2, 2], 2, 1, page_size=page_size, packed=packed, integers=integers)
        scene.caches, wholes = zip(*map(fenced, scene.caches), strict=True)
        scene.arguments[table][1] = wild
        expected = [whole.clone() for whole in wholes]
        scene._fill([whole[1:-1, :, 1:-1] for whole in expected], [11, 6, 15])
        scene.check_results({"output": scene.call(backend=unread_backend)}, indices=[0, 2])
        assert all(map(same_bits, wholes, expected))


def test_keys_beyond_the_capacity_are_dropped(unread_backend):
    scene = Scene([8, 2], [3, 3], spare=0)
    before = scene.caches[0].clone()
    scene.call(lengths=torch.tensor([10, 2]), backend=unread_backend)
    before[0, :, 10], before[1, :, 2:5] = scene.arguments["key"][0, :, 0], scene.arguments["key"][1]
    assert same_bits(scene.caches[0], before)


def test_a_negative_length_is_an_idle_sequence(unread_backend):
    scene = Scene([8, 2], [3, 3])
    before = scene.caches[0].clone()
    assert not scene.call(lengths=torch.tensor([-1, -2]), backend=unread_backend).any()
    assert same_bits(scene.caches[0], before)


def test_wild_offsets_write_only_after_the_lengths(unread_backend):
    for offsets in ([5, 2, 9, 1], [-4, 2**31 - 1, 3, 6], [0, 0, 0, 10**6]):
        scene = Scene([9, 6, 13], [2, 2, 2], 2, 1, packed=True, spare=0)
        scene.caches, wholes = zip(*map(fenced, scene.caches), strict=True)
        expected = wholes[0].clone()
        scene.call(q_offsets=torch.tensor(offsets), backend=unread_backend)
        for index, held in enumerate(scene.held):
            expected[1 + index, :, 1 + held : -1] = scene.caches[0][index, :, held:]
        assert same_bits(wholes[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tiled", "triton"])
def test_a_captured_graph_reads_the_tables_anew_and_nothing_waits(backend):
    with torch.device("cuda"):
        first, second = (
            Scene(held, fresh, page_size=16, packed=True, spare=300 - max(map(sum, zip(held, fresh, strict=True))))
            for held, fresh in (([200, 0, 31], [1, 20, 1]), ([5, 270, 64], [19, 2, 1]))
        )
        first.call(backend=backend)
        torch.cuda.set_sync_debug_mode("error")
        try:
            first.call(backend=backend)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = first.call(backend=backend)
        tensors = ([one.query, *one.caches, *one.arguments.values()] for one in (first, second))
        for target, source in zip(*tensors, strict=True):
            target.copy_(source)
        graph.replay()
        second.check_results({"output": output})


@pytest.mark.gpu
def test_slots_beyond_32_bits_are_reached():
    with torch.device("cuda"), served() as calls:
        scene = Scene([40, 9], [1, 1], sizes=(64, 64), page_size=16)
        pool = torch.empty(2**31 // (2 * 16 * 64) + len(scene.caches[0]), 2, 16, 64, dtype=scene.dtype)
        first = len(pool) - len(scene.caches[0])
        pool[first:], scene.values = scene.caches[0], scene.keys
        pages = scene.arguments["pages"].clamp(-1, len(scene.caches[0])) + first
        scene.caches = [pool, pool]
        scene.check_results({"output": scene.call(pages=pages, value=scene.arguments["key"])})
    assert calls == {"triton": 1}


def test_tables_may_be_any_sequence_of_integers():
    query, caches = torch.randn(2, 2, 1, 16), torch.randn(2, 2, 2, 4, 16)
    expected = snugattn.attention_with_cache(query, *caches, torch.tensor([2, 3]))
    assert torch.equal(snugattn.attention_with_cache(query, *caches, range(2, 4), pages=np.array([[0], [1]])), expected)
    assert not snugattn.attention_with_cache(query, *caches, [0, 0], pages=[[], []]).any()
    assert snugattn.attention_with_cache(query[:0], *caches, [], pages=[]).shape == (0, 2, 1, 16)
