"""Other libraries as the benchmark's peers, with stand-ins for them."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import snugattn
from snugattn._bench import measure, timing, workloads
from snugattn._bench.case import Case
from snugattn._bench.libraries import discovery, ffpa, trial
from snugattn._bench.workloads import Workload
from snugattn._cli import app
from snugattn._hardware import devices

from support import peer_libraries
from support.children import finish, start

CPU = torch.device("cpu")
LIMIT = measure.ERROR_LIMITS["float16"]
FEW = Workload("few", 3, 4, 40, 40, 64, "float16", key_heads=2)
DECODE = FEW._replace(queries=1, keys=72, forward_only=True)
TWO, THREE, FOUR, INFER = "flash-attn-2", "flash-attn-3", "flash-attn-4", "flashinfer"
FLASH = {TWO, THREE, FOUR}


@pytest.fixture
def modules(monkeypatch):
    found = peer_libraries.every_module()
    for name, module in found.items():
        monkeypatch.setitem(sys.modules, name, module)
    return found


def admit(row, mode):
    return trial.admit(discovery.installed().libraries, Case(row, CPU), mode, LIMIT)


SERVED = {
    "dense": (FEW, FLASH | {INFER}, FLASH),
    "cross": (FEW._replace(keys=23), FLASH | {INFER}, FLASH),
    "causal": (FEW._replace(causal=True), FLASH | {INFER}, FLASH),
    "window": (FEW._replace(window=7), FLASH | {INFER}, FLASH),
    "documents": (FEW._replace(batches=1, documents=(3, 16)), FLASH | {INFER}, FLASH),
    "softcap": (FEW._replace(causal=True, softcap=2.0), FLASH | {INFER}, FLASH),
    "sinks": (FEW._replace(window=7, sinks=True), {FOUR, INFER}, {FOUR}),
    "dropout": (FEW._replace(dropout=0.1), {TWO}, {TWO}),
    "padding": (FEW._replace(padding=True), FLASH | {INFER}, set()),
    "odd head": (FEW._replace(head_size=40), FLASH, FLASH),
    "decode": (DECODE, FLASH | {INFER}, None),
    "ragged": (DECODE._replace(padding=True, page_size=0), FLASH | {INFER}, None),
    "paged": (DECODE._replace(padding=True, page_size=12), {THREE, FOUR, INFER}, None),
    "large pages": (DECODE._replace(keys=512, padding=True, page_size=256), FLASH | {INFER}, None),
    "large head": (Workload("few", 1, 2, 512, 512, 320, "float16", 1, causal=True), *[{"ffpa", "ffpa-triton"}] * 2),
    "causal padding": (FEW._replace(causal=True, padding=True), set(), set()),
    "causal cross": (FEW._replace(causal=True, keys=50), set(), set()),
    "bias": (FEW._replace(prompt=(3, 9)), set(), set()),
    "blocks": (FEW._replace(block_size=16), set(), set()),
    "float32": (FEW._replace(dtype="float32"), set(), set()),
    "jvp": (FEW._replace(derivative="jvp"), set(), set()),
}


@pytest.mark.parametrize(("row", "forward", "training"), SERVED.values(), ids=SERVED)
def test_each_library_serves_the_rows_that_it_has_a_form_for(modules, row, forward, training):
    case = Case(row, CPU)
    for mode, expected in zip(row.modes, (forward, training), strict=False):
        admitted, left_out = trial.admit(discovery.installed().libraries, case, mode, LIMIT)
        assert (admitted.keys(), left_out) == (expected, {})
        for attend in admitted.values():
            assert row.dropout or case.error(getattr(case, mode)(attend), every_head=True) < LIMIT


def test_flash_attn_2_gets_the_dropout(modules):
    case = Case(FEW._replace(dropout=0.5), CPU)
    attend = admit(case.workload, "forward")[0][TWO]
    assert not torch.equal(attend(case), attend(case))


@pytest.mark.parametrize("name", ["dense", "documents", "sinks", "ragged", "paged"])
def test_a_timed_call_neither_plans_nor_copies(modules, monkeypatch, name):
    case = Case(SERVED[name][0], CPU)
    admitted, _ = trial.admit(discovery.installed().libraries, case, "forward", LIMIT)
    cache = [case.cache["key_cache"], case.cache["value_cache"]] if case.cache else []
    own, seen = {x.data_ptr() for x in (case.query, case.key, case.value, *cache)}, set()

    def noting(function):
        def call(*arguments):
            tensors = [x for one in arguments[:4] for x in (one if isinstance(one, tuple) else [one])]
            seen.update(x.data_ptr() for x in tensors if torch.is_tensor(x) and x.ndim > 2)
            return function(*arguments)

        return call

    paged = peer_libraries.BatchPrefillWithPagedKVCacheWrapper
    for owner, function in ((peer_libraries, "on_batches"), (peer_libraries, "on_packing"), (paged, "run")):
        monkeypatch.setattr(owner, function, noting(getattr(owner, function)))
    plans = peer_libraries.Wrapper.plans
    for attend in admitted.values():
        case.forward(attend)
    assert (len(seen), seen - own, peer_libraries.Wrapper.plans) == (3, set(), plans)


def test_ffpa_has_only_its_cute_back_end_on_hopper(modules, monkeypatch):
    monkeypatch.setattr(ffpa, "devices", SimpleNamespace(describe=lambda device: devices.named("H100")))
    admitted, left_out = admit(FEW._replace(head_size=512), "forward")
    assert (admitted.keys(), left_out) == ({"ffpa"}, {})


def test_a_fallback_to_pytorch_is_no_peer(modules):
    admitted, left_out = admit(FEW._replace(head_size=512), "forward")
    assert (admitted.keys(), left_out) == ({"ffpa"}, {"ffpa-triton": "it hands the call to PyTorch's attention"})


def raises(right, *tensors, **options):
    print("compiling")
    raise AssertionError("no such\nkernel")


def has_a_wrong_gradient(right, q, k, v, **options):
    return right(q, 2 * k - k.detach(), v, **options)


def is_not_finite(right, *tensors, **options):
    return right(*tensors, **options) * torch.nan


def ignores_lengths(right, *tensors, cache_seqlens, **options):
    return right(*tensors, **options)


def calls_snugattn(right, *tensors, **options):
    return snugattn.attention(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)


def spoil(module, fault):
    for name in ("flash_attn_func", "flash_attn_with_kvcache"):
        right = getattr(module, name)
        setattr(module, name, lambda *tensors, right=right, **options: fault(right, *tensors, **options))


@pytest.mark.parametrize(
    ("fault", "row", "mode", "reason"),
    [
        (raises, FEW, "forward", "it raised an exception (AssertionError: no such kernel)"),
        (has_a_wrong_gradient, FEW, "training", "its result is wrong (an error of 1e+00)"),
        (is_not_finite, FEW._replace(dropout=0.1), "forward", "its result is wrong (not finite)"),
        (ignores_lengths, DECODE._replace(padding=True), "forward", "its result is wrong (an error"),
        (calls_snugattn, FEW, "forward", "it hands the call to snugattn"),
    ],
)
def test_a_faulty_peer_is_left_out_with_the_reason(modules, capsys, fault, row, mode, reason):
    others = admit(row, mode)[0].keys() - {TWO}
    spoil(modules["flash_attn.flash_attn_interface"], fault)
    admitted, left_out = admit(row, mode)
    assert (admitted.keys(), [*left_out]) == (others, [TWO])
    assert left_out[TWO].startswith(reason)
    assert capsys.readouterr().out == ""


def cannot_capture(call):
    raise RuntimeError("not permitted")


@pytest.mark.parametrize(
    ("replayed", "reason"),
    [
        (cannot_capture, "it cannot be captured in a CUDA graph (RuntimeError: not permitted)"),
        (lambda call: [x * torch.nan for x in call()], "its result is wrong in a CUDA graph (not finite)"),
    ],
)
def test_a_peer_that_fails_in_a_graph_is_left_out(modules, monkeypatch, replayed, reason):
    monkeypatch.setattr(timing, "replayed", replayed)
    monkeypatch.setattr(trial, "_is_timed_in_graphs", lambda case: True)
    assert admit(FEW, "training") == ({}, dict.fromkeys(FLASH, reason))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*(debug mode|Graph is empty)")
def test_a_replay_finds_what_a_graph_cannot_hold_and_leaves_the_gpu_usable():
    device = torch.device("cuda", 0)
    with timing.side_stream(device):
        ones = torch.ones(8, device=device)
        done = ones * 2
        assert timing.replayed(lambda: [ones * 2])[0].tolist() == [2] * 8
        assert timing.replayed(lambda: [done])[0].isnan().all()
        for call in (lambda: [ones * ones.sum().item()], lambda: [torch.cuda.synchronize() or ones * 2]):
            with pytest.raises(RuntimeError):
                timing.replayed(call)
            assert torch.rand(8, device=device).isfinite().all()
            assert timing.gpu_times({"double": lambda: ones * 2}, device, 1)["double"] > 0


FIND = """
import json, sys
sys.path.insert(0, sys.argv[1])
from snugattn import flash_attn
from snugattn._bench.libraries import discovery

def find():
    libraries, left_out = discovery.installed()
    return {library.name: library.version for library in libraries}, left_out

found = [find()]
flash_attn.install(), flash_attn.install_3()
print(json.dumps([*found, find()]))
"""


def test_libraries_are_found_on_the_path_and_the_drop_in_is_never_one(tmp_path):
    files = {
        "flash_attn/cute/__init__.py": "__version__ = '0.0.0'; print('hello')",
        "flash_attn_4-4.1.dist-info/METADATA": "Name: flash-attn-4\nVersion: 4.1",
        "flash_attn_interface.py": "__version__ = '3.1'",
        "flashinfer/__init__.py": "import a_missing_dependency",
        "ffpa_attn/README": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    before, after = json.loads(finish(start("-W", "ignore", "-c", FIND, str(tmp_path)))[0])
    broken = {INFER: "it failed to import (ModuleNotFoundError: No module named 'a_missing_dependency')"}
    assert before == [{FOUR: "4.1", THREE: "3.1"}, broken]
    assert after == [{}, broken | dict.fromkeys((TWO, THREE), "snugattn's drop-in answers to its name")]


def test_there_are_none_on_a_cpu_or_a_pretended_card(modules, monkeypatch):
    real = devices.named("H100")
    for kind, card, count in (
        ("cuda", real, 5),
        ("cuda", devices.named("T4")._replace(host=real), 0),
        ("cpu", real, 0),
    ):
        monkeypatch.setattr(discovery, "devices", SimpleNamespace(describe=lambda device, card=card: card))
        assert len(discovery.for_device(torch.device(kind)).libraries) == count


@pytest.fixture
def bench(modules, monkeypatch):
    """Runs the command with fixed times: ours 100, PyTorch's 300, and flash-attn 4's 50 in forward, else 200."""

    def times(calls, device, turns):
        four = 50.0 if calls[FOUR].func.__name__ == "forward" else 200.0
        fixed = {FOUR: four, TWO: 400.0, THREE: 400.0, INFER: 400.0, "flash": 300.0, "stock": 300.0}
        return {name: fixed.get(name, 100.0) for name in calls}

    libraries = discovery.installed().libraries
    libraries = [library._replace(version="4.1") for library in libraries if library.name in (FOUR, TWO)]
    spoil(modules["flash_attn.flash_attn_interface"], has_a_wrong_gradient)
    monkeypatch.setattr(discovery, "for_device", lambda *_: (libraries, {"ffpa": "it failed to import"}))
    monkeypatch.setattr(measure, "best_device", lambda: CPU)
    monkeypatch.setattr(timing, "wall_times", times)
    row = FEW._replace(key_heads=None)  # on a CPU, the flash kernel of torch 2.6 takes no GQA
    monkeypatch.setattr(workloads, "ON_CPU", (row, row._replace(name="other")))
    return lambda *options: CliRunner().invoke(app, ["bench", *options], catch_exceptions=False).stdout


def test_the_json_has_both_ratios_and_the_versions(bench):
    results = json.loads(bench("--json"))
    assert results["machine"]["libraries"] == {FOUR: "4.1", TWO: "4.1"}
    assert results["machine"]["libraries_left_out"] == {"ffpa": "it failed to import"}
    forward, training = (results["rows"][0][mode] for mode in workloads.MODES)
    assert (forward["fastest_peer"], forward["ratio"]["own"]) == (FOUR, 0.5)
    assert (forward["fastest_pytorch_peer"], forward["pytorch_ratio"]["own"]) == ("flash", 3)
    assert [TWO in forward["contestants"], TWO in training["contestants"], [*training["left_out"]]] == [1, 0, [TWO]]
    expected = {"mean": 2, "median": 2, "pytorch_mean": 3, "pytorch_median": 3}
    assert results["summary"]["training"]["own"] == pytest.approx(expected)


def test_the_tables_name_the_peers_and_what_is_left_out(bench):
    text = " ".join(bench().split())
    for words in (
        "flash-attn-4 4.1, flash-attn-2 4.1",
        "few flash-attn-4 50.0 us 100 us 0.50",
        "flash 300 us 3.00",
        "mean fastest 0.50",
        "mean PyTorch 3.00",
        "ffpa is left out: it failed to import",
        "flash-attn-2 is left out of few (training), other (training): its result is wrong",
    ):
        assert words in text


def test_the_chart_names_the_peer_and_marks_a_loss(bench, tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    bench("few", "--chart", str(tmp_path / "chart.png"))
    (axes,) = figures[0].axes
    loss, win = axes.texts
    assert [loss.get_text(), win.get_text()] == ["0.50 flash-attn-4", "2.00 flash-attn-4"]
    assert axes.get_yticklabels()[0].get_color() == loss.get_color() != win.get_color()
    assert "snugattn is slower" in [text.get_text() for text in figures[0].legends[0].get_texts()]
