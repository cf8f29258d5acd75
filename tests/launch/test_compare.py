"""`snugattn run --compare`: what a program could notice of it, what it counts and times, and what it concludes."""

import json
import re

import pytest
import torch

import snugattn
from snugattn import masks
from snugattn._compat import torch_internals
from snugattn._launch.compare import calls, observer, records, report, timing

from support.children import TESTS, finish
from support.launching import posix, run, write

STOCK = torch_internals.stock_attention


def counted(text):
    """{label: (calls, backward calls)} from a report's table."""
    found = re.findall(r"  (~?\d+x.*?|\d+ other kinds)  +(\d+) +(\d+) ", text)
    return {label: (int(forward), int(backward)) for label, forward, backward in found}


def test_a_program_notices_nothing_and_is_told_what_was_not_compared():
    path = str(TESTS / "launch" / "compared_program.py")
    (expected, plain), (output, errors) = (finish(child, 1) for child in [run(path), run("--compare", path)])
    assert json.loads(output) == json.loads(expected)
    assert json.loads(output)["freed"] == [True, True]
    *_, error, served = plain.splitlines()
    assert f"{error}\n{served}\n" in errors
    table = counted(errors)
    assert table["1x2x8x8x8 fp32 bias dropout"] == (6, 3)  # reentrant checkpointing runs forward twice
    assert table["1x2x24x24x8 fp32 mask"] == (2, 0)
    assert table["1x2x12x12x8 bf16 causal"] == (1, 1)
    assert table["1x2x48x48x8 fp32"] == (15, 0)  # from three threads
    assert table["1x32x2x2x8 fp32 causal"] == (1, 0)  # from xformers
    assert sorted(re.findall(r"not compared: (\d+) calls? (\w+ \w+)", errors)) == [
        ("1", "on tensor"),
        ("1", "under a"),
        ("1", "under vmap"),
        ("1", "with softcap"),
        ("2", "in compiled"),
    ]
    assert errors.splitlines()[-1].startswith("snugattn: verdict: judged only by the calls that were compared")


@posix
def test_processes_are_added_up_however_they_end(tmp_path):
    source = """
    import os, signal, torch
    torch.set_num_threads(1)
    x = torch.ones(1, 2, 4, 8)
    torch.nn.functional.scaled_dot_product_attention(x, x, x)
    child = os.fork()
    from snugattn import scaled_dot_product_attention
    scaled_dot_product_attention(x, x, x)
    os.waitpid(child, 0) if child else os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)
    """
    _, errors = finish(run("--compare", write(tmp_path / "script.py", source)), -9)
    assert "served in 2 processes: torch 3\n" in errors
    assert counted(errors) == {"1x2x4x4x8 fp32": (3, 0)}
    assert "summed over 2 processes" in errors


def test_after_the_program_the_option_is_the_programs_and_nothing_is_wrapped():
    code = "import sys; print(sys.argv[1:], 'snugattn._launch.compare.hooks' in sys.modules)"
    assert finish(run("-c", code, "--compare", _SNUGATTN_COMPARE="1"))[0] == "['--compare'] False\n"


class Watched:
    """An observer in this process, with a clock that moves only when it is told to."""

    def __init__(self, folder):
        self.now, self.folder, self.observer = 0.0, folder, observer.Observer(folder)

    def taking(self, *seconds):
        """An attention function whose calls take these times. The last one repeats."""
        times = list(seconds)

        def attend(*args, **kwargs):
            self.now += times.pop(0) if len(times) > 1 else times[0]
            return STOCK(*args, **kwargs)

        return attend

    def __call__(self, function, *args, **kwargs):
        return self.observer.observe(function, function is snugattn.attention, args, kwargs)

    def report(self):
        return "\n".join(report.lines(records.read(self.folder)))


@pytest.fixture
def watched(tmp_path, monkeypatch):
    for name in ("capture_begin", "capture_end"):  # the observer wraps them for good
        monkeypatch.setattr(torch.cuda.CUDAGraph, name, getattr(torch.cuda.CUDAGraph, name))
    found = Watched(str(tmp_path))
    for module in (observer, timing):
        monkeypatch.setattr(module, "perf_counter", lambda: found.now)
    return found


def test_loading_compiling_and_timing_are_left_out(watched, monkeypatch):
    monkeypatch.setattr(torch_internals, "stock_attention", watched.taking(5, 0.03))
    ours, x = watched.taking(20, 0.01), torch.ones(1, 2, 4, 8)
    watched.now += 100
    for _ in range(50):
        watched(ours, x, x, x)
        watched.now += 0.04
    text = watched.report()
    assert "10,000 / 30,000" in text
    assert f"attention took {0.5 / 2.46:.1%} of the 2.46 s" in text
    assert "saves 1.00 s, give or take 0 ms: 500 ms against PyTorch's 1.50 s" in text
    assert f"faster: about {1 / 3.46:.1%} less time" in text


def test_ever_new_lengths_are_timed_a_bounded_number_of_times(watched, monkeypatch):
    stock_lengths, query, cache = [], torch.ones(1, 2, 1, 8), torch.ones(1, 2, 256, 8)

    def stock(query, key, value):
        stock_lengths.append(key.shape[2])
        watched.now += 1e-6 * key.shape[2]
        return STOCK(query, key, value)

    monkeypatch.setattr(torch_internals, "stock_attention", stock)
    for length in range(64, 256):
        key = cache[:, :, :length].contiguous()
        watched(STOCK, query, key, key)
    assert len(set(stock_lengths)) <= 4 * len(observer.VISITS)
    text = watched.report()
    assert counted(text) == {f"~1x2x1x{n}x8 fp32": (n // (2 if n % 3 else 3), 0) for n in (64, 96, 128, 192)}
    assert f"against PyTorch's {sum(range(64, 256)) / 1e3:.1f} ms" in text


def test_kinds_beyond_the_limit_are_only_counted(watched, monkeypatch):
    monkeypatch.setattr(observer, "_MOST_KINDS", 9)
    for size in range(1, 13):
        watched(watched.taking(1e-3), *torch.ones(3, 1, 1, 2, size))
    assert counted(watched.report())["3 other kinds"] == (3, 0)
    assert "not compared: 3 calls beyond the first 9 kinds" in watched.report()


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), "with too little memory to time them"),
        (RuntimeError("No available\nkernel"), "whose timing raised RuntimeError: No available kernel"),
    ],
)
def test_a_failure_while_timing_leaves_the_call_and_the_generator_alone(watched, monkeypatch, error, said):
    def stock(*args, **kwargs):
        torch.rand(3)
        raise error

    monkeypatch.setattr(torch_internals, "stock_attention", stock)
    x = torch.randn(1, 2, 4, 8)
    with torch.random.fork_rng(devices=[]):
        expected = [STOCK(x, x, x, dropout_p=0.5) for _ in range(2)]
    assert all(watched(STOCK, x, x, x, dropout_p=0.5).equal(output) for output in expected)
    assert watched.report().splitlines() == [
        f"not compared: 2 calls {said}",
        "verdict: none, since no call could be compared with PyTorch's attention.",
    ]


def test_pytorch_is_not_asked_to_store_scores_that_may_not_fit(watched, monkeypatch):
    monkeypatch.setattr(timing, "room", lambda device: 1 << 20)
    x = torch.ones(1, 2, 256, 8)
    watched(snugattn.attention, x, x, x)
    watched(snugattn.attention, x, x, x, dropout=0.5)  # on a CPU only the math back end has dropout
    assert counted(watched.report()) == {"1x2x256x256x8 fp32": (1, 0)}
    assert "not compared: 1 call with too little memory" in watched.report()


@pytest.mark.parametrize("queries", [1, 3, 6])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize(
    "mask",
    [
        None,
        masks.Causal(),
        masks.Causal("bottom_right"),
        masks.Window(None, None),
        masks.Window(None, 0),
        masks.Window(2, 0),
        masks.KeyLengths([4, 6]) & masks.Causal(),
        torch.arange(6) != 2,
    ],
    ids=str,
)
def test_pytorch_is_given_the_same_problem(mask, with_bias, queries):
    operands = torch.randn(2, 4, queries, 8), *torch.randn(2, 2, 2, 6, 8)
    options = {
        "mask": mask,
        "bias": torch.randn(4, queries, 6, requires_grad=True) if with_bias else None,
        "scale": 0.5,
    }
    function, args, kwargs = calls.read(True, operands, options).for_pytorch(options)
    output = function(*args, **kwargs)
    torch.testing.assert_close(output, snugattn.attention(*operands, **options))
    assert output.requires_grad == with_bias
    if not with_bias and mask in (None, masks.Causal(), masks.Window(None, 0), masks.Window(None, None)):
        assert kwargs["attn_mask"] is None


def gpu_record(lags, span=1.0, noise=0.0):
    """1,000 calls, half with a backward. In all we cost the host 60 ms more and the GPU 100 ms less."""
    record = records.Record(span=span, probes=100, lags=lags)
    times = records.Times(1e-4, 1e-4, 1e-4, 2e-4), records.Times(5e-5, 1.5e-4, 8e-5, 3e-4), records.Times(noise, noise)
    record.rows[0] = records.Row(b"1x1x1x1x1", b"", True, False, 1000, 500, 1000.0, 1.0, *times)
    return record


@pytest.mark.parametrize(
    ("record", "verdict"),
    [
        (gpu_record(0), "slower: about 2.9% more"),  # attention alone keeps the GPU busy for a fifth of the time
        (gpu_record(100), "faster: about 9.1% less"),
        (gpu_record(0, span=0.2), "faster: about 33.3% less"),  # it waits for the GPU after each call
        (gpu_record(50), "slower by up to 6.0% or faster by up to 10.0%"),
        (gpu_record(100, span=100), "no real difference"),
        (gpu_record(100, noise=2e-4), "within the noise"),
    ],
)
def test_the_verdict_follows_whichever_sets_the_pace(record, verdict):
    lines = report.lines([record])
    assert verdict in lines[-1]
    assert any("costs 60 ms on the host and saves 100 ms on the GPU" in line for line in lines)


@pytest.mark.gpu
def test_on_a_gpu_both_clocks_are_read_and_a_capture_and_the_generators_are_left_alone(tmp_path):
    source = """
    import torch
    from torch.nn.functional import scaled_dot_product_attention as attend
    torch.manual_seed(0)
    x = torch.randn(2, 4, 256, 64, device="cuda", dtype=torch.float16, requires_grad=True)
    for _ in range(12):
        y = attend(x, x, x, dropout_p=0.1)
        y.sum().backward()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        attend(x, x, x)
        with torch.cuda.graph(graph):
            z = attend(x, x, x)
    graph.replay()
    print(y[0, 0, 0].tolist(), z[0, 0, 0].tolist(), torch.rand(1).item(), torch.rand(1, device="cuda").item())
    """
    path = write(tmp_path / "script.py", source)
    (expected, _), (output, errors) = map(finish, [run(path), run("--compare", path)])
    print(errors)
    assert output == expected
    assert counted(errors) == {"2x4x256x256x64 fp16 dropout": (12, 12), "2x4x256x256x64 fp16": (1, 0)}
    assert len(re.findall(r" [1-9][\d,]* / [1-9]", errors)) == 4
    assert re.findall(r"not compared: .*", errors) == [
        "not compared: 1 call captured in CUDA graphs, whose replays are not seen"
    ]
