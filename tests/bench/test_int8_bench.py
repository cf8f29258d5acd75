"""`snugattn bench --precision int8`, with stand-ins for the int8 kernel and for the 8-bit libraries."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from snugattn import _serve, sageattention
from snugattn._backends import tiled
from snugattn._backends.base import Reason
from snugattn._bench import measure, timing, workloads
from snugattn._bench.case import Case
from snugattn._bench.jobs.catalog import BY_NAME
from snugattn._bench.libraries import discovery, trial
from snugattn._bench.workloads import Workload
from snugattn._cli import app

from support import int8, peer_libraries

CPU = torch.device("cpu")
LIMIT = measure.ERROR_LIMITS["float16"]
FEW = Workload("few", 2, 2, 24, 24, 16, "float16", key_heads=1)
SAGE, KITCHEN = "sageattention", "comfy-kitchen"
ROWS = (
    FEW,
    FEW._replace(name="short", keys=int8.FEWEST_KEYS - 1),
    FEW._replace(name="jvp", derivative="jvp"),
    FEW._replace(name="cached", queries=1, padding=True, page_size=0),
    BY_NAME["more-job-minilm"].shrunk()._replace(name="job-infer"),
    BY_NAME["more-job-transformer"].shrunk()._replace(name="job-train"),
)


@pytest.fixture
def libraries(monkeypatch):
    for name, module in peer_libraries.every_module().items():
        monkeypatch.setitem(sys.modules, name, module)
    return discovery.installed("int8").libraries


@pytest.fixture
def bench(monkeypatch):
    """Runs the command with fixed times: int8 100, exact 150, SageAttention 300 and comfy-kitchen 200."""
    times = {"int8": 100.0, "exact": 150.0, SAGE: 300.0, KITCHEN: 200.0}
    int8.play(monkeypatch)
    monkeypatch.setattr(discovery, "for_device", lambda device, precision: discovery.installed(precision))
    monkeypatch.setattr(measure, "best_device", lambda: CPU)
    monkeypatch.setattr(timing, "sustained_laps", lambda calls, *_: {name: [1, times[name], 900] for name in calls})
    monkeypatch.setattr(workloads, "ON_CPU", ROWS)

    def invoke(*options, code=0):
        result = CliRunner().invoke(app, ["bench", "--precision", "int8", *options], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return invoke


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ({}, {SAGE, KITCHEN}),
        ({"causal": True}, {SAGE}),
        ({"padding": True}, {KITCHEN}),
        ({"prompt": (3, 9)}, {KITCHEN}),
        ({"head_size": 160}, {KITCHEN}),
        ({"window": 7}, set()),
        ({"softcap": 2.0}, set()),
    ],
)
def test_each_peer_serves_the_rows_that_it_has_a_form_for(libraries, option, expected):
    admitted, left_out = trial.admit(libraries, Case(FEW._replace(**option), CPU), "forward", LIMIT)
    assert (admitted.keys(), left_out) == (expected, {})


def test_sageattention_gets_one_copy_of_the_keys_and_no_graph(libraries, monkeypatch):
    case, module, keys = Case(FEW, CPU), sys.modules["sageattention"], []
    before, sageattn = case.key.clone(), module.sageattn
    module.sageattn = lambda q, k, v, **options: keys.append(k) or sageattn(q, k, v, **options)
    monkeypatch.setattr(trial, "_is_timed_in_graphs", lambda case: True)
    case.forward(trial.admit(libraries, case, "forward", LIMIT, in_graphs=False)[0][SAGE])
    assert torch.equal(case.key, before)
    assert {(key.data_ptr(), key.stride()) for key in keys} == {(keys[0].data_ptr(), case.key.stride())}


def test_the_drop_in_is_no_peer(libraries, monkeypatch):
    monkeypatch.setitem(sys.modules, "sageattention", sageattention)
    assert discovery.installed("int8").left_out == {SAGE: "snugattn's drop-in answers to its name"}


def test_sustained_turns_alternate_and_last_alike(monkeypatch):
    clock, order = SimpleNamespace(now=0.0), []

    def lasting(seconds):
        def call():
            clock.now += seconds
            order.append(seconds)

        return call

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    laps = timing.sustained_laps({"quick": lasting(1 / 64), "slow": lasting(2)}, CPU, 2)
    assert laps == {"quick": [15625] * 2, "slow": [2e6] * 2}
    assert order[-99:] == ([1 / 64] * 32 + [2]) * 3


def test_a_row_has_each_contestants_time_and_error(bench, libraries):
    results = json.loads(bench("few", "--json").stdout)
    race = results["rows"][0]["forward"]
    assert (results["precision"], [*results["machine"]["libraries"]]) == ("int8", [SAGE, KITCHEN])
    assert (race["exact_ratio"], race["fastest_peer"], race["peer_ratio"]) == (1.5, KITCHEN, 2)
    assert race["by_default"] == {"backend": "tiled", "precision": "int8", "why_exact": []}
    errors = {name: found["error"] for name, found in race["contestants"].items()}
    assert errors == pytest.approx({"int8": 0.02, "exact": 0, SAGE: 0, KITCHEN: 0}, abs=LIMIT)


def test_int8_is_timed_where_default_dispatch_stays_exact(bench, libraries, monkeypatch):
    reasons = tiled.reasons

    def only_if_forced(problem, device, forced):
        declines = problem.options.precision == "int8" and not forced
        return [Reason("it would be no faster")] if declines else reasons(problem, device, forced)

    monkeypatch.delenv("SNUGATTN_BACKEND")
    monkeypatch.setattr(tiled, "reasons", only_if_forced)
    text = " ".join(bench("few").stdout.split())
    for words in ("few tiled int8 100 us 2.0e-02 torch exact", "tiled exact 150 us", "1.50 sageattention", "2.00*"):
        assert words in text


def test_what_int8_cannot_serve_is_left_out_with_the_reason(bench):
    assert bench("short", "jvp", "cached", "job-train", code=1).stderr.splitlines() == [
        "job-train is left out: it trains, and a call that needs a derivative is exact",
        "short is left out: int8 cannot serve it (tiled: it is short)",
        "jvp is left out: a call that needs a derivative is exact",
        "cached is left out: a call on a KV cache is exact",
        "error: nothing could be measured",
    ]


def test_an_exact_result_is_never_timed_as_int8(bench, monkeypatch):
    forward = _serve.forward
    monkeypatch.setattr(_serve, "forward", lambda route, *rest: forward(route._replace(precision="exact"), *rest))
    assert "computed it exactly" in bench("few", code=1).stderr


def test_every_way_into_a_job_permits_int8_and_counts_its_calls(bench):
    pytest.importorskip("transformers")
    text = " ".join(bench("job-infer", "--turns", "1", "--way=patch", "--way=enable", "--way=name").stdout.split())
    assert text.count(", with int8 permitted") == 3
    assert text.count("2 of 2 calls took int8, with an error of at most 2.0e-02") == 3


def test_bad_usage_is_refused(bench, tmp_path):
    assert "--precision must be" in bench("--precision", "fp8", code=2).stderr
    assert "cannot be joined" in bench("--chart", str(tmp_path / "chart.png"), code=2).stderr
