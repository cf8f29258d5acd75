"""The dense, varlen and packed functions of flash-attn 2 and 3, and the separate passes."""

import functools

import pytest
import torch

from snugattn import _dispatch
from snugattn.flash_attn import bert_padding
from snugattn.flash_attn import flash_attn_interface as two
from snugattn.flash_attn._v3 import flash_attn_interface as three

from support.accuracy import assert_accurate
from support.draws import sometimes
from support.flash_calls import Call, chances, int32, random_call, running
from support.sites import leaves, served, usual_backend

FUNCTIONS = {
    f"{version}-{name}": getattr(module, f"flash_attn_{name}")
    for version, module in ((2, two), (3, three))
    for form in ("", "kvpacked_", "qkvpacked_")
    for name in (f"{form}func", f"varlen_{form}func")
    if hasattr(module, f"flash_attn_{name}")
}


def in_layout(call, dense, tensors):
    return [x.unflatten(0, (len(call.keys), -1)) for x in tensors] if dense else list(tensors)


def sequences(call):
    """cu_seqlens and max_seqlen, of the queries and of the keys."""
    of_queries = int32(running(call.queries))
    of_keys = of_queries if call.keys is call.queries else int32(running(call.keys))
    return of_queries, of_keys, max(call.queries), max(call.keys)


def call_by_name(name, call, q, k, v, **options):
    operands = [q, torch.stack([k, v], -3)] if "kvpacked" in name else [q, k, v]
    lengths = sequences(call) if "varlen" in name else ()
    if "qkvpacked" in name:
        operands, lengths = [torch.stack([q, k, v], -3)], lengths[::2]
    return FUNCTIONS[name](*operands, *lengths, **options)


def dropout_factors(call, dense, attend, probability):
    """The next call's dropout, which shows where uniform weights over an identity are zero."""
    q, k = (torch.zeros(sum(lengths), call.heads, 16) for lengths in (call.queries, call.keys))
    identity = torch.eye(len(k))[:, None].expand(-1, call.heads, -1)
    with torch.random.fork_rng([q.device] if q.is_cuda else []):
        found = attend(*in_layout(call, dense, (q, k, identity)))
    return (found.flatten(0, -3).transpose(0, 1)[None] != 0).double() / (1 - probability)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_random_calls(by_default, name):
    is_two, dense, together = name[0] == "2", "varlen" not in name, "qkvpacked" in name
    for chance in chances(by_default, 20, few="packed" in name or not is_two):
        without = () if is_two else ("alibi_slopes",)
        call = random_call(chance, by_default, dense=dense, same_lengths=together, same_heads=together, without=without)
        call.unbounded_from = call.unbounded_from if is_two else None
        operands, with_lse = call.packed_operands(), sometimes(chance)
        *inputs, d_out = leaves(*in_layout(call, dense, operands))
        if dense and sometimes(chance):  # views of (batch, heads, length, head size), as transformers passes
            inputs = leaves(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs))
        flags = {"return_attn_probs": with_lse, "deterministic": sometimes(chance, 3)}
        with served() as calls:
            found = call_by_name(name, call, *inputs, **call.options, **flags)
        assert calls.total() == 1
        out, lse, *rest = found if with_lse else (found, None)
        assert [x.numel() for x in rest] == [0] * (with_lse and is_two)
        gradients = torch.autograd.grad(out, inputs, d_out)
        call.check(operands, out, lse, gradients, empty_row=torch.inf if is_two else -torch.inf)


def passes(call, dense, probability=0.0):
    """The private forward and backward, with all but their tensors given by position."""
    given = call.options.get
    settings = probability, given("softmax_scale"), given("causal", False), *given("window_size", (-1, -1))
    settings = *(() if dense else sequences(call)), *settings, given("softcap", 0.0), given("alibi_slopes")
    forward, backward = (
        getattr(two, f"_wrapped_flash_attn_{'' if dense else 'varlen_'}{way}") for way in ("forward", "backward")
    )

    def gradients(d_out, q, k, v, out, lse, rng_state=None):
        found = [torch.full_like(x, torch.nan) for x in (q, k, v)]
        return found, backward(d_out, q, k, v, out, lse, *found, *settings, False, rng_state)

    return lambda q, k, v: forward(q, k, v, *settings, False), gradients


@pytest.mark.parametrize("dense", [True, False])
def test_random_separate_passes(place, dense):
    for chance in chances(place, 20):
        call = random_call(chance, place, dense=dense)
        forward, backward = passes(call, dense)
        operands = call.packed_operands()
        *inputs, d_out = leaves(*in_layout(call, dense, operands))
        out, lse, weights, rng_state = forward(*inputs)
        assert (out.requires_grad, weights.numel(), rng_state.shape, rng_state.dtype) == (False, 0, (2,), torch.int64)
        gradients, delta = backward(d_out, *inputs, out, lse, rng_state)
        call.check(operands, out, lse, gradients)
        torch.testing.assert_close(delta, (out.float() * d_out).sum(-1).mT)


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("way", ["autograd", "deterministic", "passes"])
@pytest.mark.usefixtures("by_default")
def test_dropout(monkeypatch, dense, way):
    if way != "autograd" and torch.empty(0).is_cuda and usual_backend("cuda") == "torch":
        monkeypatch.setenv("SNUGATTN_BACKEND", "tiled")  # it serves these ways, so the pattern is read from it
    lengths = ([9, 9], [14, 14]) if dense else ([9, 0, 5], [14, 3, 2])
    call = Call(*lengths, options={"causal": True})
    forward, backward = passes(call, dense, 0.25)
    name = "2-func" if dense else "2-varlen_func"
    attend = functools.partial(call_by_name, name, call, dropout_p=0.25, causal=True)
    operands = call.packed_operands()
    *inputs, d_out = leaves(*in_layout(call, dense, operands))
    factors = dropout_factors(call, dense, attend, 0.25)
    assert 0.8 < factors[:, :, call.definition(*operands).visible].mean() < 1.2
    if way == "passes":
        out, lse, _, rng_state = forward(*inputs)
        assert not torch.equal(forward(*inputs)[0], out)  # which also moves the generator on before backward
        gradients = backward(d_out, *inputs, out, lse, rng_state)[0]
        with pytest.raises(ValueError, match="rng_state must be"):
            backward(d_out, *inputs, out, lse)
    else:
        out = attend(*inputs, deterministic=way == "deterministic")
        gradients = torch.autograd.grad(out, inputs, d_out)
    call.check(operands, out, None, gradients, dropout_factors=factors)


@pytest.mark.parametrize(("dense", "dtype"), [(True, torch.float16), (False, torch.float32)])
def test_a_rings_backward_follows_the_merged_output(place, dense, dtype):
    """Two ranks have half of each sequence's keys each. The diagonal block is causal, and the one before it is not."""
    whole = Call([20, 20], [40, 40], 4, 2, 32, dtype, {"causal": True})
    operands = whole.packed_operands()
    q, k, v, d_out = in_layout(whole, True, operands)
    laid_out = (lambda x: x) if dense else (lambda x: x.flatten(0, 1))
    blocks = [
        ([laid_out(x) for x in (q, k[:, half], v[:, half])], *passes(Call([20] * 2, [20] * 2, options=options), dense))
        for half, options in ((slice(20), {}), (slice(20, 40), whole.options))
    ]
    outs, lses = zip(*(forward(*inputs)[:2] for inputs, forward, _ in blocks), strict=True)
    lse = torch.logaddexp(*lses)
    out = sum((part_lse - lse).exp().mT.unsqueeze(-1) * part for part, part_lse in zip(outs, lses, strict=True))
    shares = [backward(laid_out(d_out), *inputs, out.to(dtype), lse)[0] for inputs, _, backward in blocks]
    d_k, d_v = (torch.cat([share[index].view_as(k[:, :20]) for share in shares], 1) for index in (1, 2))
    whole.check(operands, out.to(dtype).contiguous(), lse, (shares[0][0] + shares[1][0], d_k, d_v))


@pytest.mark.parametrize("shape", [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_the_passes_take_empty_slices(device, shape):
    batches, queries, keys = shape
    q, k = (torch.ones(batches, length, 2, 8, device=device) for length in (queries, keys))
    forward, backward = passes(Call([queries], [keys]), True)
    out, lse, _, _ = forward(q, k, k)
    assert (out.shape, lse.shape) == (q.shape, (batches, 2, queries))
    assert (lse == torch.inf).all()
    assert not any(x.any() for x in (out, *backward(q, q, k, k, out, lse)[0]))


@pytest.mark.parametrize("version", [2, 3])
def test_only_the_tokens_in_use_count(by_default, version):
    """The others hold NaN, and the queries among them give zeros."""
    for chance in chances(by_default, 10, few=True):
        call = random_call(chance, by_default, dense=False, without=("alibi_slopes",) * (version == 3))
        operands, count = call.packed_operands(), len(call.keys)
        before, after, spare = (int32([chance.randint(0, 3) for _ in range(count)]) for _ in range(3))
        before, spare = before * (version == 2), spare * (version == 3)
        used = int32(call.queries), before + int32(call.keys)
        offsets = [int32(running(rooms.tolist())) for rooms in (used[0] + spare, used[1] + after)]
        rows, columns = (
            torch.cat([torch.arange(first, first + length) for first, length in zip(firsts, lengths, strict=True)])
            for firsts, lengths in ((offsets[0][:-1], call.queries), (offsets[1][:-1] + before, call.keys))
        )
        q, k, v = (
            x.new_full((int(ends[-1]), *x.shape[1:]), torch.nan).index_copy(0, index, x)
            for x, index, ends in zip(operands, (rows, columns, columns), (*offsets, offsets[1]), strict=False)
        )
        options, call.unbounded_from = dict(call.options), 99
        if version == 3:
            out = three.flash_attn_varlen_func(q, k, v, *offsets, 99, 99, *used, **options)
        else:
            options["window_size_left"], options["window_size_right"] = options.pop("window_size", (-1, -1))
            options = {"dropout_p": 0.0, "softmax_scale": None, "causal": False} | options
            out = two._flash_attn_varlen_forward(
                q, k, v, *offsets, 99, 99, **options, leftpad_k=before, seqused_k=used[1]
            )[0]
        call.check(operands, out[rows])
        assert not out.index_fill(0, rows, 0).any()


def test_offsets_are_read_at_every_call_without_waiting(monkeypatch, device):
    if device == "cpu":  # as if they were on a GPU
        monkeypatch.setattr("snugattn._masks.sequences._values", lambda held: None)
    with torch.device(device):
        operands, offsets, longest = Call([30], [30]).packed_operands(), int32([0, 0, 30]), torch.tensor(30)
        attend = functools.partial(
            two.flash_attn_varlen_func, *operands[:3], offsets, offsets, longest, longest, window_size=(5, 3)
        )
        attend()
        for first in (11, 30, 4):
            offsets.data[1] = first  # which leaves no trace
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            try:
                out = attend()
            finally:
                if device == "cuda":
                    torch.cuda.set_sync_debug_mode("default")
            Call([first, 30 - first], [first, 30 - first], options={"window_size": (5, 3)}).check(operands, out)


@pytest.mark.gpu
def test_a_graph_replays_with_new_offsets():
    with torch.device("cuda"):
        operands, offsets = Call([90], [90]).packed_operands(), int32([0, 40, 90])
        attend = functools.partial(two.flash_attn_varlen_func, *operands[:3], offsets, offsets, 90, 90, causal=True)
        attend()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = attend()
        offsets[1] = 7
        graph.replay()
        Call([7, 83], [7, 83], options={"causal": True}).check(operands, out)


def test_a_window_of_all_the_keys_is_no_bound_even_with_more_queries():
    call = Call([12], [3], options={"window_size": (-1, 3)})
    operands = call.packed_operands()
    call.check(operands, call_by_name("3-varlen_func", call, *operands[:3], **call.options))
    call.unbounded_from = 3
    call.check(operands, call_by_name("2-func", call, *in_layout(call, True, operands[:3]), **call.options))
    for longest in (3, torch.tensor(3)):
        call.check(operands, two.flash_attn_varlen_func(*operands[:3], *sequences(call)[:3], longest, **call.options))


@pytest.mark.parametrize("deterministic", [False, True])
def test_backward_is_planned_as_deterministic_only_on_request(monkeypatch, device, deterministic):
    problems, route = [], _dispatch.route
    monkeypatch.setattr(_dispatch, "route", lambda problem, *rest: problems.append(problem) or route(problem, *rest))
    inputs = leaves(*torch.randn(3, 2, 1024 if device == "cuda" else 9, 4, 64, device=device).half())
    runs = [
        torch.autograd.grad(two.flash_attn_func(*inputs, deterministic=deterministic), inputs, inputs[0])
        for _ in range(3)
    ]
    assert any(problem.deterministic for problem in problems) == deterministic
    torch.testing.assert_close(runs[1:], runs[:-1], atol=0 if deterministic else 1e-2, rtol=0)


def test_autocast_leaves_16_bits_alone(device):
    x = torch.randn(1, 5, 2, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        found = [two.flash_attn_func(q, k, k).dtype for q, k in ((x.half(), x.half()), (x, x), (x, x.bfloat16()))]
    assert found == [torch.float16, torch.bfloat16, torch.bfloat16]


def test_a_dropout_that_drops_nothing_is_none():
    x, state = torch.randn(1, 5, 2, 8), torch.get_rng_state()
    assert torch.equal(two.flash_attn_func(x, x, x, 1e-30), two.flash_attn_func(x, x, x))
    assert torch.equal(torch.get_rng_state(), state)


def test_grouped_heads_side_by_side():
    call = Call([9], [9], 4, 2)
    operands = call.packed_operands()
    call.check(operands, three.flash_attn_qkvpacked_func(torch.cat(operands[:3], 1)[None], num_heads_q=4))


def test_combine(device):
    with torch.device(device):
        call = Call([9], [30])
        operands = call.packed_operands()
        q, k, v, _ = in_layout(call, True, operands)
        parts = [
            three.flash_attn_func(q, k[:, some], v[:, some], return_attn_probs=True)
            for some in (slice(7), slice(0), slice(7, 30))
        ]
        outs, lses = (torch.stack(stack) for stack in zip(*parts, strict=True))
        outs[1] = torch.nan  # a split without keys need not be written
        out, lse = three.flash_attn_combine(outs, lses.mT)
        assert_accurate(call.definition(*operands), {"output": out.transpose(1, 2), "lse": lse.mT})
        place = torch.empty_like(out, dtype=torch.float16)
        assert three.flash_attn_combine(outs, lses.mT, place, torch.float16)[0] is place
        assert torch.equal(place, three.flash_attn_combine(outs, lses.mT, out_dtype=torch.float16)[0])


def test_unpadding_and_padding(device):
    with torch.device(device):
        x, mask = torch.randn(3, 4, 2, 5, requires_grad=True), torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0], [1, 1, 0, 0]])
        tokens, indices, offsets, longest, used = bert_padding.unpad_input(x, mask)
        assert (indices.tolist(), offsets.tolist(), used.tolist()) == ([1, 2, 3, 8, 9], [0, 3, 3, 5], [3, 0, 2])
        assert (longest, type(longest), offsets.dtype, used.dtype) == (3, int, torch.int32, torch.int32)
        padded = bert_padding.pad_input(tokens, indices, 3, 4)
        assert torch.equal(padded, x * mask[..., None, None])
        assert torch.equal(torch.autograd.grad(padded, x, x)[0], padded)
        _, indices, offsets, longest, used = bert_padding.unpad_input(x, mask, torch.eye(3, 4))
        assert (len(indices), offsets.tolist(), longest, used.tolist()) == (8, [0, 4, 5, 8], 4, [3, 0, 2])
        lengths = torch.tensor([[1, 2, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
        tokens, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
        assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 8, 9, 10, 11], [0, 1, 3, 7], 4)
        assert torch.equal(tokens, bert_padding.IndexFirstAxis.apply(x.flatten(0, 1), indices))
        picked, whole = bert_padding.index_first_axis_residual(x, torch.tensor([2]))
        assert torch.autograd.grad(picked.sum() + whole.sum(), x)[0][:, 0, 0, 0].tolist() == [1, 1, 2]


X, OFFSETS = torch.ones(2, 6, 4, 8), int32([0, 6])


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: two.flash_attn_func(X[0], X, X), ValueError, r"q must have 4 axes \(batch, length, heads, head"),
        (lambda: two.flash_attn_func(X, None, X), TypeError, "k must be a tensor"),
        (lambda: two.flash_attn_func(X, X[:, :, :3], X[:, :, :3]), ValueError, "heads that divides q's, got q, k"),
        (lambda: two.flash_attn_func(X, X, X[:, :5]), ValueError, "k and v must agree"),
        (lambda: two.flash_attn_func(X, X[:1], X[:1]), ValueError, "one batch size"),
        (lambda: two.flash_attn_func(X, X.half(), X), TypeError, "dtype"),
        (lambda: two.flash_attn_func(X, X, X, window_size=4), TypeError, r"must be \(left, right\)"),
        (lambda: two.flash_attn_func(X, X, X, window_size=(1.5, 0)), TypeError, "two integers"),
        (lambda: two.flash_attn_func(X, X, X, 1.5), ValueError, "between 0 and 1"),
        (lambda: two.flash_attn_qkvpacked_func(X), ValueError, r"\(batch, length, 3, heads, head size\)"),
        (lambda: two.flash_attn_varlen_func(X, X, X, OFFSETS, OFFSETS, 6, 6), ValueError, r"3 axes \(tokens,"),
        (lambda: two.flash_attn_varlen_func(*X[[0, 0, 0]], OFFSETS, OFFSETS[:1], 6, 6), ValueError, "cu_seqlens_k"),
        (lambda: two.flash_attn_varlen_func(*X[[0, 0, 0]], OFFSETS * 1.0, OFFSETS, 6, 6), TypeError, "cu_seqlens_q"),
        (lambda: two.flash_attn_varlen_func(*X[[0, 0, 0]], OFFSETS * 2, OFFSETS, 6, 6), ValueError, "within the 6"),
        (lambda: passes(Call([6], [6]), True)[1](X, X, X, X, X, X[..., 0]), ValueError, r"lse must .* \(2, 4, 6\)"),
        (lambda: three.flash_attn_func(X, X, X, qv=X), NotImplementedError, "qv must be None"),
        (lambda: three.flash_attn_func(X, X, X, k_descale=X), NotImplementedError, "k_descale must be None"),
        (lambda: three.flash_attn_with_kvcache(X, X, X, attention_chunk=4), NotImplementedError, "attention_chunk"),
        (lambda: three.flash_attn_func(*[X.to(torch.float8_e4m3fn)] * 3), TypeError, "float8"),
        (lambda: bert_padding.unpad_input(X, torch.ones(2, 5)), ValueError, r"attention_mask must have .* \(2, 6\)"),
    ],
)
def test_bad_input_is_named_in_flash_attns_terms(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def common_calls(q, k, v, offsets, _slopes):
    flat, longest = [x.flatten(0, 1) for x in (q, k, v)], q.shape[1]
    return (
        two.flash_attn_func(q, k, v, causal=True, window_size=(4, 4)),
        two.flash_attn_varlen_func(*flat, offsets, offsets, longest, longest, 0.0, 0.3, True),
    )


def rarer_calls(q, k, v, offsets, slopes):
    """A call of each other kind that has a path of its own."""
    flat, longest = [x.flatten(0, 1) for x in (q, k, v)], q.shape[1]
    settings = 0.0, None, True, 4, -1, 0.0, None
    out, lse, _, rng_state = two._flash_attn_forward(q, k, v, *settings, False)
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    two._flash_attn_backward(out, q, k, v, out, lse, *gradients, *settings, False, rng_state)
    return (
        *two.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), deterministic=True, return_attn_probs=True)[:2],
        two.flash_attn_varlen_func(*flat, offsets, offsets, longest, longest, alibi_slopes=slopes),
        three.flash_attn_varlen_func(*flat, offsets, offsets, longest, longest, seqused_k=offsets.diff() - 1),
        *gradients,
    )


@pytest.mark.parametrize(("calls", "lengths"), [(common_calls, (9, 12, 15)), (rarer_calls, (9,))])
def test_compiled_without_a_graph_break(device, calls, lengths):
    torch.compiler.reset()
    compiled = torch.compile(calls, fullgraph=True, backend="aot_eager")

    def step(function, length):
        torch.manual_seed(0)
        inputs = leaves(*(torch.randn(2, length, 4, 16, device=device) for _ in range(3)))
        found = function(*inputs, int32([0, length, 2 * length]).to(device), torch.rand(2, 4, device=device))
        return found, torch.autograd.grad(sum(x.square().sum() for x in found), inputs)

    for length in lengths:  # the second makes it symbolic, and the third must not compile again
        with torch.compiler.set_stance("fail_on_recompile" if length == 15 else "default"):
            torch.testing.assert_close(step(compiled, length), step(calls, length), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("offsets", "longest", "message"),
    [([0, 2, 9], 9, "beyond the 6 tokens"), ([0, 2, 6], 3, "more than its max_seqlen, 3"), ([0, 4, 2], 4, "decrease")],
)
def test_offsets_are_checked_beside_slopes_for_each_sequence(offsets, longest, message):
    x, offsets = torch.ones(6, 2, 8), int32(offsets)
    with pytest.raises(ValueError, match=f"cu_seqlens_q.*{message}"):
        two.flash_attn_varlen_func(x, x, x, offsets, offsets, longest, longest, alibi_slopes=torch.ones(2, 2))
