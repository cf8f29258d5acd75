"""`flash_attn_with_kvcache` of both versions, and varlen calls with a block table."""

import functools

import pytest
import torch

from snugattn.flash_attn import flash_attn_interface as two
from snugattn.flash_attn._v3 import flash_attn_interface as three

from support.draws import sometimes
from support.flash_calls import Call, chances, int32, random_call, running, turned
from support.sites import leaves


class Pool:
    """Caches in which each sequence has slots of its own. All those that hold no key are NaN."""

    def __init__(self, chance, call, pads, *, paged, shuffled):
        count, self.call, self.pads = len(call.keys), call, pads
        self.size = chance.choice([1, 5, 16]) if paged else max(call.keys) + max(pads) + chance.randint(1, 3)
        width = (max(call.keys) + max(pads)) // self.size + 1
        numbers = range(count * width + 1)
        self.table = int32(chance.sample(numbers, count * width) if shuffled else numbers[:-1]).view(count, width)
        self.capacity = call.unbounded_from = width * self.size
        shape = 2, len(numbers), self.size, call.key_heads, call.size  # k and v first
        order = chance.choice([(0, 1, 2, 3, 4), (0, 1, 3, 2, 4), (1, 2, 0, 3, 4)])
        self.caches = torch.empty_permuted(shape, order, dtype=call.dtype).fill_(torch.nan)

    def holding(self, k, v, counts):
        """A copy of the caches with each sequence's first keys and values. Those are packed by the call's lengths."""
        caches = self.caches.clone()
        for index, (first, count) in enumerate(zip(running(self.call.keys), counts, strict=False)):
            slots = self.pads[index] + torch.arange(count)
            place = slice(None), self.table[index, slots // self.size], slots % self.size
            caches[place] = torch.stack([k, v])[:, first : first + count]
        return caches


def check_a_random_call(chance, place, version):
    packed = version == 3 and sometimes(chance)
    call = random_call(chance, place, dense=not packed, without=("alibi_slopes",) * (version == 3))
    count, appends, paged = len(call.keys), not sometimes(chance, 4), sometimes(chance)
    added = [0] * count
    if appends:
        added = call.queries if not sometimes(chance, 3) else [chance.randint(1, 4)] * count
    held = [chance.choice([0, chance.randint(0, length), length]) for length in call.keys]
    if uniform := sometimes(chance, 4):
        held = [max(held)] * count
    padded, indexed = not uniform and sometimes(chance, 3), not paged and sometimes(chance)
    pads = [chance.randint(0, 7) * padded for _ in held]
    call.keys = [sum(pair) for pair in zip(held, added, strict=True)]
    pool = Pool(chance, call, pads, paged=paged, shuffled=paged or indexed)
    q, k, v, _ = call.packed_operands()
    firsts = [sum(pair) for pair in zip(pads, held, strict=True)]
    is_new = torch.cat([torch.arange(total) >= old for total, old in zip(call.keys, held, strict=True)])
    given = {"cache_seqlens": held[0] if uniform else int32(firsts), "cache_leftpad": int32(pads) if padded else None}
    given["block_table" if version == 2 else "page_table"] = pool.table if paged else None
    given["cache_batch_idx"] = pool.table[:, 0] if indexed else None
    if packed:
        given["cu_seqlens_q"] = int32(running(call.queries))
    if appends and packed and added is call.queries:
        given |= {"k": k[is_new], "v": v[is_new], "cu_seqlens_k_new": given["cu_seqlens_q"]}
    elif appends:
        given |= {name: x[is_new].unflatten(0, (count, -1)) for name, x in (("k", k), ("v", v))}
    given["q"] = q if packed else q.unflatten(0, (count, -1))
    if version == 3:
        call.unbounded_from = None
    if rotates := appends and sometimes(chance):
        angles = torch.rand(pool.capacity + max(call.queries) + 9, call.size // chance.choice([2, 4])) * 6
        interleaved = sometimes(chance)
        cos, sin = angles.cos().to(call.dtype), angles.sin().to(call.dtype)
        given |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
        if version == 3 and sometimes(chance):
            firsts = [chance.randint(0, 9) for _ in held]
            given["rotary_seqlens"] = int32(firsts)
        sides = call.options.get("window_size", ())
        moves = call.options.get("causal") or any(0 <= side < (call.unbounded_from or 999) for side in sides)

        def rotated(x, counts, step):
            rows = torch.cat([first + torch.arange(n) * step for first, n in zip(firsts, counts, strict=True)])
            return turned(x, cos[rows], sin[rows], interleaved).to(call.dtype)

        q, k = rotated(q, call.queries, int(moves)), k.index_put((is_new,), rotated(k[is_new], added, 1))
    caches, function = pool.holding(k, v, held), (two if version == 2 else three).flash_attn_with_kvcache
    out, lse, *rest = function(k_cache=caches[0], v_cache=caches[1], **given, **call.options, return_softmax_lse=True)
    assert len(rest) == 2 * (version == 3)
    step = 2 * torch.finfo(call.dtype).eps * rotates  # a rotation may round the other way
    torch.testing.assert_close(caches, pool.holding(k, v, call.keys), atol=step, rtol=step, equal_nan=True)
    call.check((q, k, v, q), out, lse, empty_row=torch.inf if version == 2 else -torch.inf)


@pytest.mark.parametrize("version", [2, 3])
def test_random_calls(place, version):
    for chance in chances(place, 50):
        check_a_random_call(chance, place, version)


def test_random_varlen_calls_with_a_block_table(place):
    for chance in chances(place, 15, few=True):
        call = random_call(chance, place, dense=False)
        pool, operands = Pool(chance, call, [0] * len(call.keys), paged=True, shuffled=True), call.packed_operands()
        call.unbounded_from = max(call.keys)
        sequences = int32(running(call.queries)), int32(running(call.keys)), max(call.queries), max(call.keys)
        given = *leaves(operands[0]), *pool.holding(*operands[1:3], call.keys), *sequences
        out, lse, _ = two.flash_attn_varlen_func(*given, **call.options, return_attn_probs=True, block_table=pool.table)
        call.check(operands, out, lse)
        with pytest.raises(NotImplementedError, match="block_table has no gradient"):
            out.sum().backward()


@pytest.mark.usefixtures("by_default")
def test_without_lengths_the_whole_cache_counts_and_no_gradient_is_made():
    call = Call([2, 2], [9, 9], options={"causal": True})
    operands = call.packed_operands()
    out = two.flash_attn_with_kvcache(*leaves(*(x.unflatten(0, (2, -1)) for x in operands[:3])), causal=True)
    assert not out.requires_grad
    call.check(operands, out)


@pytest.mark.parametrize("form", ["rows", "pages", "left pad", "packed", "fewer keys"])
@pytest.mark.usefixtures("by_default")
def test_a_padding_row_is_harmless(form):
    """Its length is -1, and its pages are another sequence's, as a table that starts as zeros has them."""
    queries = 1 + (form == "fewer keys")
    (k, v), caches = torch.randn(2, 3, 1, 2, 16), torch.randn(2, 3, 8, 2, 16)
    q, expected, lengths = torch.randn(3, queries, 2, 16), caches.clone(), int32([3, -1, 0])
    expected[:, 0, 3], expected[:, 2, 0] = torch.stack([k, v])[:, ::2, 0].unbind(1)
    call = Call([queries] * 3, [4, 0, 1], options={} if form == "packed" else {"alibi_slopes": torch.rand(3, 2)})
    if form == "packed":
        offsets, flat = int32([0, 1, 2, 3]), [x[:, 0] for x in (q, k, v)]
        options = {"cache_seqlens": lengths, "cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets}
        out, lse = three.flash_attn_with_kvcache(flat[0], *caches, *flat[1:], **options, return_softmax_lse=True)[:2]
    else:
        options = {"pages": {"block_table": int32([[0], [0], [2]])}, "left pad": {"cache_leftpad": int32([0, 0, 0])}}
        options = call.options | options.get(form, {}) | {"cache_seqlens": lengths, "return_softmax_lse": True}
        out, lse = two.flash_attn_with_kvcache(q, *caches, k, v, **options)
    assert torch.equal(caches, expected)
    keys, values = torch.cat([expected[:, 0, :4], expected[:, 2, :1]], 1)
    q = q.flatten(0, 1)
    call.check((q, keys, values, q), out, lse, empty_row=-torch.inf if form == "packed" else torch.inf)


@pytest.mark.usefixtures("by_default")
def test_a_prompt_may_bring_its_own_left_padding():
    (q, k, v), caches = torch.randn(3, 2, 5, 2, 16), torch.zeros(2, 2, 8, 2, 16)
    out = two.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, cache_leftpad=int32([2, 0]), causal=True)
    assert torch.equal(caches[:, :, :5], torch.stack([k, v]))
    q = q.flatten(0, 1)
    Call([5, 5], [3, 5], options={"causal": True}).check((q, k.flatten(0, 1)[2:], v.flatten(0, 1)[2:], q), out)


def decoding(device):
    """A step with everything that the translation computes, and its arguments."""

    def step(caches, q, k, v, lengths):
        return two.flash_attn_with_kvcache(q, *caches, k, v, cos, sin, lengths, rows, pads, causal=True)

    with torch.device(device):
        (cos, sin), rows, pads = torch.rand(2, 12, 4), int32([2, 0]), int32([1, 3])
        return step, torch.randn(2, 3, 12, 2, 16), *torch.randn(3, 2, 1, 2, 16), int32([4, 9])


def test_compiled_without_a_graph_break(device):
    torch.compiler.reset()
    step, caches, *rest = decoding(device)
    twins = caches.clone()
    found = torch.compile(step, fullgraph=True, backend="aot_eager")(caches, *rest)
    torch.testing.assert_close((found, caches), (step(twins, *rest), twins))


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths():
    step, caches, *rest = decoding("cuda")
    step(caches, *rest)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(caches, *rest)
    rest[-1].copy_(torch.tensor([11, -1]))
    twins = caches.clone()
    graph.replay()
    torch.testing.assert_close((found, caches), (step(twins, *rest), twins), atol=0, rtol=0)


X, TABLE = torch.ones(2, 1, 4, 8), torch.ones(6, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": None}, "k and v must be given together"),
        ({"cache_seqlens": None}, "k and v need cache_seqlens"),
        ({"cache_seqlens": 6}, "capacity, 6, must hold"),
        ({"cache_seqlens": int32([2, 6])}, "must fit in the cache"),
        ({"cache_seqlens": int32([2])}, r"cache_seqlens must have the shape \(2,\)"),
        ({"cache_batch_idx": int32([0, 2])}, "one of the cache's 2 pages"),
        ({"block_table": int32([0, 1])}, "block_table must have 2 axes"),
        ({"block_table": int32([[0], [1], [1]]), "cache_seqlens": int32([2, -1])}, "a row for each of 2 sequences"),
        ({"block_table": int32([[0], [1]]), "cache_batch_idx": int32([0, -1])}, "one of the cache's 2 pages"),
        ({"q": torch.ones(2, 3, 4, 8), "alibi_slopes": torch.ones(3)}, "alibi must have the shape"),
        ({"q": torch.ones(2, 3, 4, 8), "softmax_scale": torch.nan}, "scale must be finite"),
        ({"k": X[:, :, :2]}, r"k must be \(batch, length, heads, head size\), here \(2, 1, 4, 8\)"),
        ({"q": torch.ones(2, 3, 4, 4)}, "keys of its head size, 4"),
        ({"rotary_cos": TABLE, "rotary_sin": TABLE, "k": None, "v": None}, "need k and v"),
        ({"rotary_cos": TABLE[:5], "rotary_sin": TABLE[:5]}, "at least 6 positions"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(changes, message):
    caches = torch.zeros(2, 2, 6, 4, 8)
    call = functools.partial(two.flash_attn_with_kvcache, q=X, k_cache=caches[0], v_cache=caches[1], k=X, v=X)
    with pytest.raises(ValueError, match=message):
        call(**{"cache_seqlens": 2} | changes)
    assert not caches.any()
