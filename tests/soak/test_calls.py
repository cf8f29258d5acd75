"""Random valid calls over every option, dtype, stride and back end, each held to the accuracy rule.

`pytest tests/soak -n auto --soak 5000` makes that many, on the GPU if there is one. They come in kinds that share their
compiled kernels. A failure names its kind and call, and repeats.
"""

import gc
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.draws import Draws, random_derivatives, random_operands, random_options, random_pattern, sometimes
from support.functions import with_random_functions
from support.patterns import Pattern, random_layout
from support.sites import ON_HOPPER, Site, served
from support.soak import Concurrent, Replayed, on_a_busy_stream
from support.warpgroups import prefer_warpgroups

HALF, BRAIN, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BACKENDS = [None, "triton", "hopper" if ON_HOPPER else "triton", "tiled", None, "triton", "torch"]

# The ranges of (batches, key heads, queries, keys), by what they reach.
SHAPES = {
    "usual": ((1, 3), (1, 4), (1, 600), (1, 600)),
    "decoding": ((1, 4), (1, 4), (1, 16), (1, 2000)),
    "few keys": ((1, 2), (1, 3), (100, 2500), (1, 130)),
    "tiny": ((6, 20), (10, 20), (1, 33), (1, 50)),
    "short": ((4, 9), (12, 20), (33, 200), (33, 230)),
    "long": ((1, 1), (1, 10), (700, 1400), (700, 1400)),
}
MOST_SCORES = 12_000_000 if DEVICE == "cuda" else 100_000


def pytest_generate_tests(metafunc):
    calls = metafunc.config.getoption("--soak")
    each = 40 if calls else 4
    metafunc.parametrize(("number", "calls"), [(number, each) for number in range(-(-calls // each) or len(BACKENDS))])


def heads_for(kind, backend):
    wide = backend == "hopper" and sometimes(kind, 6)

    def size():
        if wide:
            return kind.randrange(264, 513, 8)
        if backend == "hopper":
            return kind.randrange(40, kind.choice([65, 257]), 8)  # only narrow ones can have three groups
        return kind.choice(
            [kind.choice([32, 40, 64, 72, 80, 128, 160, 256]), kind.randint(1, 130), kind.randint(1, 400)]
        )

    first = size()
    return first, size() if sometimes(kind, 3) else first


def options_of_one_row(draws, scores, dtype, packs):
    """Any options but ALiBi, dropout and layouts, with masks and a bias that are the same for every query."""
    options, pattern = random_options(draws, scores, dtype, 3), random_pattern(draws, scores, DEVICE, packs)

    def row(table):
        return table[:, :, :1].expand(-1, -1, -1, scores[3]).clone(memory_format=torch.contiguous_format)

    pattern.layouts, pattern.tensors = [], [*map(row, pattern.tensors)]
    if "bias" in options:
        options |= {"bias": row(options["bias"]), "needs": ["query", "key", "value", "sinks"]}
    return {name: value for name, value in options.items() if name not in ("alibi", "dropout")} | {"mask": pattern}


def options_for(draws, scores, dtype, backend, packs):
    """Mostly those that the back end takes. Any that it declines go to default dispatch."""
    (kind, call), (batches, _, queries, keys) = draws, scores
    if backend != "hopper" and not sometimes(kind, 4):
        options = random_options(draws, scores, dtype, kind.choice([3, 6]))
        options["mask"] = random_pattern(draws, scores, DEVICE, packs) if not sometimes(kind, 4) else None
        return options | (random_derivatives(kind, options) if sometimes(kind, 6) else {})
    if backend == "hopper" and not sometimes(kind, 3):
        return options_of_one_row(draws, scores, dtype, packs)
    pattern, own = Pattern(home=call.choice([None, DEVICE])), backend != "torch"
    if own and sometimes(kind, 5):
        pattern.layouts = [random_layout(queries, keys, kind.choice([128, 256]), *scores[call.randint(0, 2) : 2])]
    elif sometimes(kind):
        pattern.windows = [(None, 0, call.choice(["top_left", "bottom_right"][: 1 + own]))]
    if own and not pattern.layouts and sometimes(kind, 4):
        pattern.lengths = [call.randint(0, keys) for _ in range(batches)]
    return {"mask": pattern} | ({"d_lse": torch.randn(scores[:3])} if own and sometimes(kind, 4) else {})


def random_call(number, index):
    """(the back end, the query, key and value, the other arguments of `Site.check`)."""
    kind, call = draws = Draws(random.Random(number), random.Random(f"{number} {index}"))
    torch.manual_seed(call.getrandbits(32))
    backend = BACKENDS[number % len(BACKENDS)]
    backend = backend if DEVICE == "cuda" or backend != "triton" else "tiled"
    dtype = kind.choice([HALF, BRAIN] * 2 + [SINGLE] * (backend != "hopper") + [DOUBLE] * (backend in ("tiled", None)))
    heads, group, packs = heads_for(kind, backend), kind.choice([1, 1, 2, 3, 4]), sometimes(kind, 3)
    ranges = SHAPES[call.choice(kind.sample(sorted(SHAPES), 2))]
    batches, key_heads, queries, keys = (call.randint(*limits) for limits in ranges)
    batches = 1 if packs else batches
    if sometimes(call, 8):
        queries, keys = (-(-length // 64) * 64 for length in (queries, keys))
    while batches * key_heads * group * queries * keys > MOST_SCORES:
        key_heads, queries, keys = (-(-size * 3 // 4) for size in (key_heads, queries, keys))
    scores = (batches, key_heads * group, queries, keys)
    options = options_for(draws, scores, dtype, backend, packs)
    if number % 5 == 4 and backend not in ("hopper", "torch") and "moving" not in options:
        options = with_random_functions(draws, options, dtype)
    *inputs, d_output = random_operands(call, scores, key_heads, heads, dtype)
    if sometimes(call, 8) and "moving" not in options:  # PyTorch gives an expanded tensor no tangent
        inputs[1:] = [tensor[:1].expand_as(tensor) for tensor in inputs[1:]]
    if "needs" not in options and sometimes(call, 4):
        options["needs"] = [name for name in ("query", "key", "value", "bias", "sinks") if sometimes(call)]
    return backend, inputs, options | {"d_output": d_output, "estimate_float64": True}


def check(backend, inputs, options, index):
    """Returns the way in which it made the call."""
    site, way = (
        Site(DEVICE, backend),
        ["threads", "once", "twice", "stream", "once", "graph", "once", "once"][index % 8],
    )
    # Dropout's generator and forward mode's level are shared by all threads.
    if way == "threads" and not options.keys() & {"dropout", "moving"}:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda number: on_a_busy_stream(Concurrent(*site), inputs, options, number), range(3)))
    elif way == "stream":
        on_a_busy_stream(site, inputs, options)
    elif way == "graph" and DEVICE == "cuda":
        Replayed(*site).check(*inputs, **options)
    else:
        way = "twice" if way == "twice" else "once"
        for _ in range(2 if way == "twice" else 1):
            site.check(*inputs, **options)
    return way


def test_a_kind_of_call(request, monkeypatch, number, calls):
    if BACKENDS[number % len(BACKENDS)] == "hopper" and number % 3:
        prefer_warpgroups(monkeypatch, 3)
    tally, failures, before = Counter(), [], torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
    for index in range(calls):
        with torch.device(DEVICE), served() as backends:
            backend, inputs, options = random_call(number, index)
            try:
                tally[f"made {check(backend, inputs, options, index)}"] += 1
            except AssertionError as error:
                forms = [(tuple(tensor.shape), tensor.stride()) for tensor in inputs]
                failures.append(f"call {index}, {backend}, {inputs[0].dtype}, {forms}, {sorted(options)}: {error}")
        if DEVICE == "cuda" and torch.cuda.memory_reserved() > 1 << 30:
            torch.cuda.empty_cache()  # for the other workers
        server = next((name for name in backends if name != "tiled"), "tiled")  # which also shows dropout's pattern
        tally.update(["calls", f"in {inputs[0].dtype}", f"served by {server}"])
    request.node.user_properties.append(("soak", dict(tally)))
    if failures:
        pytest.fail("\n".join(failures))
    if DEVICE == "cuda":
        del inputs, options
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        assert torch.cuda.memory_allocated() - before < 64 << 20, "the calls left memory behind"
