"""The commands `check`, `bench`, `explain` and `gpus`, and the measurements behind them."""

import json
import re
import sys

import pytest
import torch
from typer.testing import CliRunner

import snugattn
from snugattn._backends import tiled
from snugattn._bench import checks, measure, patterns, report, workloads
from snugattn._bench.jobs import catalog, steps
from snugattn._bench.workloads import Workload
from snugattn._cli import app
from snugattn._cli.bench import _select
from snugattn._core.visibility import dense_rows
from snugattn._masks.base import resolve

from support.children import finish, start
from support.sites import ON_TURING
from support.versions import needs_triton

SMALL = (
    Workload("small", 2, 4, 70, 77, 64, "float16"),
    Workload("vae-small", 1, 1, 64, 64, 264, "float32"),
    Workload("grouped", 2, 4, 64, 64, 64, "float16", key_heads=2, causal=True, forward_only=True),
    Workload("padded", 2, 2, 64, 64, 64, "float16", padding=True),
    Workload("biased", 2, 2, 64, 64, 64, "float16", trained_bias=True),
)


def invoke(*arguments, code=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture
def small_workloads(monkeypatch, device):
    monkeypatch.setattr(measure, "best_device", lambda: torch.device(device))
    for name in ("ON_GPU", "ON_CPU"):
        monkeypatch.setattr(workloads, name, SMALL)
    monkeypatch.setattr(catalog, "MAIN", ())
    monkeypatch.setattr(checks, "ROWS", SMALL[:1])


@pytest.fixture
def small_jobs(monkeypatch, small_workloads):
    """One job that needs only torch, one that needs diffusers and peft, and one single call."""
    plain, lora = (catalog.BY_NAME[name].shrunk() for name in ("more-job-transformer", "job-sd15-lora"))
    for name in ("ON_GPU", "ON_CPU"):
        monkeypatch.setattr(workloads, name, (plain._replace(name="job-plain"), lora, SMALL[0]))


WITH_SHORT_SEQUENCES = """
from snugattn._bench import checks
from snugattn._cli import main

checks.ROWS = [row._replace(queries=min(row.queries, 256), keys=min(row.keys, 400)) for row in checks.ROWS]
main()
"""


def test_check_in_a_fresh_process(device):
    """On the CPU the sequences are cut short: at 4,096 tokens, torch's kernel and float64 take a minute."""
    if device == "cuda":
        child = start("-m", "snugattn", "check", "--json")
    else:
        child = start("-c", WITH_SHORT_SEQUENCES, "check", "--json", CUDA_VISIBLE_DEVICES="")
    results = json.loads(finish(child)[0])
    assert results["ok"]
    assert {row["shape"].split()[-1] for row in results["rows"]} == {"40", "80", "160", "64", "128", "512"}
    for row in results["rows"]:
        on_a_cpu = ("torch", "tiled") if row["name"] == "bert-padding" else ("torch",)
        assert row["backend"] in (("hopper", "triton") if device == "cuda" else on_a_cpu)
        assert 0 < row["error"] < row["error_limit"] / 3
        assert min(row["microseconds"], row["pytorch_microseconds"]) > 0


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_check_fails_on_one_wrong_gradient(small_workloads, monkeypatch, factor):
    monkeypatch.setenv("SNUGATTN_BACKEND", "tiled")
    assert "Every result is within" in invoke("check").stdout
    backward = tiled.Tiled.backward

    def wrong(self, saved):
        gradients = backward(self, saved)
        gradients.key[:, 0] *= factor
        return gradients

    monkeypatch.setattr(tiled.Tiled, "backward", wrong)
    assert "WRONG" in invoke("check", code=1).stdout
    assert json.loads(invoke("check", "--json", code=1).stdout)["ok"] is False


def test_bench_prints_json_and_tables_and_draws_a_chart(small_workloads, tmp_path):
    chart = tmp_path / "chart.png"
    results = json.loads(invoke("bench", "--json", "--turns", "1", "--chart", str(chart)).stdout)
    assert chart.read_bytes().startswith(b"\x89PNG")
    rows = {row["name"]: row for row in results["rows"]}
    assert [*rows] == [workload.name for workload in SMALL]
    assert "training" not in rows["grouped"]
    assert "plain" in rows["vae-small"]["training"]["contestants"]
    for row in rows.values():
        race = row.get("training", row["forward"])
        assert all(0 < found["error"] < 2e-3 for found in race["contestants"].values())
        times = {name: found["microseconds"] for name, found in race["contestants"].items()}
        peers = [time for name, time in times.items() if name in ("cudnn", "flash", "efficient")]
        assert race["ratio"]["own"] == (min(peers) / times[race["backend"]["own"]] if peers else None)
    text = invoke("bench", "sm*", "grouped", "--turns", "1").stdout
    assert ["small" in text, "grouped" in text, "padded" in text, "median" in text] == [True, True, False, True]


def test_bench_runs_its_rows_in_another_dtype(small_workloads):
    (row,) = json.loads(invoke("bench", "small", "--dtype", "float32", "--json", "--turns", "1").stdout)["rows"]
    assert row["dtype"] == "float32"
    assert all(found["error"] < 1e-5 for found in row["training"]["contestants"].values())


def test_bench_leads_with_the_jobs(small_jobs, device, tmp_path):
    chart = tmp_path / "chart.svg"
    results = json.loads(invoke("bench", "job-plain", "--json", "--turns", "3", "--chart", str(chart)).stdout)
    assert "job-plain (patch)" in chart.read_text()
    assert (results["rows"], results["summary"]) == ([], {})
    race = results["jobs"][0]["ways"]["patch"]
    assert (sum(race["calls"].values()), len(race["ratios"])) == (3, 3)
    assert results["job_summary"] == {"patch": {"mean": pytest.approx(race["ratio"]), "jobs": 1}}
    for side in (race["stock"], race["ours"]):
        assert [bool(side["gpu_microseconds"]), bool(side["peak_bytes"])] == [device == "cuda"] * 2
    text = invoke("bench", "small", "job-plain", "--turns", "1").stdout
    assert text.index("job-plain") < text.index("mean of 1") < text.index("small")
    assert "job" not in invoke("bench", "--no-jobs", "--turns", "1").stdout
    assert "leaves nothing" in invoke("bench", "job-*", "--no-jobs", code=2).stderr


def test_patterns_select_among_jobs_and_calls():
    assert _select(True, []) == [*catalog.MAIN, *workloads.ON_GPU]
    assert _select(True, ["*job-*"]) == [*catalog.MAIN, *catalog.MORE]
    assert [row.name for row in _select(True, ["flux", "job-flux*"])] == ["job-flux-sample", "flux"]
    assert _select(False, []) == [*workloads.ON_CPU]


def test_a_job_that_cannot_run_is_left_out_with_the_reason(small_jobs, monkeypatch):
    for library in ("diffusers", "peft"):
        monkeypatch.setitem(sys.modules, library, None)
    result = invoke("bench", "job-*", "--turns", "1")
    assert "job-sd15-lora is left out: it needs diffusers and peft. Run: pip install diffusers peft" in result.stderr
    assert ["job-plain" in result.stdout, "job-sd15-lora" in result.stdout] == [True, False]
    errors = invoke("bench", "job-plain", "--way", "enable", "--way", "name", code=1).stderr
    assert ["only --way patch reaches" in errors, "nothing could be measured" in errors] == [True, True]

    def exhaust(job, device):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(steps, "build", exhaust)
    result = invoke("bench", "job-plain", "small", "--turns", "1")
    assert "job-plain is left out: the card ran out of memory" in result.stderr
    assert "small" in result.stdout


def test_bench_fails_if_the_stock_side_is_served_too(small_jobs):
    with snugattn.patch_torch():
        assert "with stock PyTorch" in invoke("bench", "job-plain", code=1).stderr


@pytest.mark.parametrize(
    ("workload", "share"),
    [*zip(workloads.SPARSE, (0.117, 0.117, 0.114, 0.104, 0.052, 0.057), strict=True)],
    ids=lambda x: getattr(x, "name", ""),
)
def test_the_peers_get_the_same_sparse_pattern_as_our_mask(workload, share):
    pattern, rows = patterns.pattern_of(workload, torch.device("cpu")), torch.arange(0, workload.queries, 31)
    visible = pattern.rule(rows[:, None], torch.arange(workload.keys))
    ours = dense_rows(
        resolve(pattern.mask, (1, 1, workload.queries, workload.keys), None), rows, workload.queries, workload.keys
    )
    assert torch.equal(ours[0, 0], visible)
    assert visible.float().mean() == pytest.approx(share, abs=0.005)


@pytest.mark.gpu
def test_a_sparse_row_is_timed_against_flex_attention(monkeypatch):
    if ON_TURING:  # where FlexAttention is no peer
        monkeypatch.setenv("SNUGATTN_PRETEND_GPU", "RTX 3060")
    race = measure.race(
        Workload("few", 1, 2, 512, 512, 64, "float16", documents=(16, 300), forward_only=True),
        torch.device("cuda", 0),
        1,
    )["forward"]
    assert {"triton", "flex", "flex-default"} <= race["contestants"].keys()
    assert all(0 < found["error"] < 2e-3 for found in race["contestants"].values())


def test_means_leave_out_the_vae_rows():
    def row(ratio, in_means=True):
        race = {"ratio": {"own": ratio, "default": 1.0}, "pytorch_ratio": {"own": 3 * ratio, "default": 1.0}}
        return {"in_means": in_means, "forward": race}

    found = measure.summary([row(1.0), row(1.0), row(8.0), row(100.0, in_means=False)])
    assert found["forward"]["own"] == pytest.approx(
        {"mean": 2.0, "median": 1.0, "pytorch_mean": 6, "pytorch_median": 3}
    )
    assert "training" not in found


@pytest.mark.fit
@needs_triton
def test_explain_for_a_card_that_is_not_here():
    arguments = ["-m", "snugattn", "explain", "--head-size", "160", "--training", "--gpu", "RTX 3060", "--json"]
    decision = json.loads(finish(start(*arguments))[0])
    assert (decision["backend"], decision["declined"]) == ("triton", {})
    assert 0 < {kernel["name"]: kernel["shared_bytes"] for kernel in decision["kernels"]}["backward dQ dK dV"] <= 101376


def test_explain_with_every_option():
    options = [
        "--causal",
        "--mask",
        "--bias",
        "--dropout",
        "0.1",
        "--key-heads",
        "2",
        "--keys",
        "77",
        "--dtype",
        "bf16",
    ]
    text = invoke("explain", "--gpu", "1080ti", *options).stdout
    assert all(word in text for word in ("served by torch", "memory-efficient"))
    refusal = invoke("explain", "--gpu", "sm_90", "--backend", "hopper", *options, code=1)
    assert all(word in refusal.output for word in ("mask", "bias", "dropout"))


def test_gpus_lists_every_card_or_describes_one():
    listing = invoke("gpus").stdout
    assert all(card in listing for card in ("GTX 970", "RTX 5090", "H200", "MI300X"))
    (found,) = json.loads(invoke("gpus", "3060", "--json").stdout)
    assert (found["target"], found["shared_bytes"], found["backend"]) == ("sm_86", 101376, "triton")


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("TITAN X (Pascal)", "sm_61"),
        ("NVIDIA TITAN X", "sm_61"),
        ("GTX Titan X Pascal", "sm_61"),
        ("GeForce GTX TITAN X", "sm_52"),
        ("NVIDIA GeForce RTX 2050", "sm_86"),
        ("NVIDIA RTX A1000 6GB Laptop GPU", "sm_86"),
        ("Quadro T1000 with Max-Q Design", "sm_75"),
        ("NVIDIA GeForce MX450", "sm_75"),
        ("Quadro P4000", "sm_61"),
        ("NVIDIA RTX 4000 SFF Ada Generation", "sm_89"),
        ("NVIDIA RTX PRO 4500 Blackwell", "sm_120"),
        ("AMD Radeon RX 6600", "gfx1032"),
        ("AMD Radeon RX 6800M", "gfx1031"),
        ("AMD Radeon 780M Graphics", "gfx1103"),
        ("Radeon 8060S", "gfx1151"),
        ("AMD Radeon(TM) 890M Graphics", "gfx1150"),
        ("AMD Instinct MI350X VF", "gfx950"),
        ("NVIDIA Thor", "sm_110"),
        ("Jetson AGX Thor", "sm_110"),
    ],
)
def test_cards_by_the_names_that_their_drivers_give(name, target):
    assert json.loads(invoke("gpus", name, "--json").stdout)[0]["target"] == target


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpus", "RTX 3065"], "Did you mean"),
        (["gpus", "Intel Arc Pro A40"], "not a known card"),
        (["gpus", "AMD A10-7850K"], "not a known card"),
        (["gpus", "GeForce GTX 780M"], "not a known card"),
        (["explain", "--gpu", "Voodoo 2"], "not a known card"),
        (["explain", "--dtype", "int8"], "--dtype must be one of"),
        (["explain", "--key-heads", "3"], "--key-heads must divide --heads, 8, got 3"),
        (["check", "--dtype", "float64"], "--dtype must be one of"),
        (["bench", "decode", "--dtype", "int8"], "--dtype must be one of"),
        (["bench", "nothing"], "no row matches 'nothing'"),
        (["bench", "--way", "magic"], "'magic' is not one of"),
        (["bench", "--chart", "chart.txt"], "--chart must end in"),
        (["bench", "--chart", "nowhere/chart.png"], "a folder that exists"),
    ],
)
def test_bad_usage(arguments, message):
    assert message in invoke(*arguments, code=2).stderr


@pytest.mark.parametrize(
    ("card", "builds"),
    [
        ("1080ti", ["cu118 2.6 2.7 450.80.02", "cu124 2.6 2.6 525.60.13", "cu126 2.6 2.14 525.60.13"]),
        ("RTX 5090", ["cu128 2.7 2.11 570", "cu129 2.8 2.13 570", "cu130 2.9 2.14 580", "cu132 2.12 2.16 580"]),
        ("MI300X", []),
    ],
)
def test_which_pytorch_builds_support_a_card(card, builds):
    (found,) = json.loads(invoke("gpus", card, "--json").stdout)
    assert [" ".join(build.values()) for build in found["torch_builds"]] == builds
    assert (builds[-1][:5] if builds else "ROCm") in invoke("gpus", card).stdout


def test_volta_lost_the_cuda_12_8_build_with_torch_2_11():
    assert re.search(r"cu128 +2.8 to 2.10", invoke("gpus", "V100").stdout)


@pytest.mark.parametrize(("derivative", "modes"), [("jvp", ["forward", "training"]), ("second", ["training"])])
def test_jvp_and_double_backward_rows_are_timed_against_the_math_kernel(device, derivative, modes):
    workload = Workload("few", 1, 2, 70, 70, 16, "float32", derivative=derivative)
    row = measure.race(workload, torch.device(device), 1)
    assert [mode for mode in workloads.MODES if mode in row] == modes
    for mode in modes:
        assert row[mode]["fastest_peer"] == "math"
        assert all(0 < found["error"] < 1e-5 for found in row[mode]["contestants"].values())
    tables = report.bench_tables({"machine": {}, "rows": [row], "summary": measure.summary([row])})
    assert [table.row_count for table in tables.renderables[:3]] == [len(modes) - 1, 1, 1]
