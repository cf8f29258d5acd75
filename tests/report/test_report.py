"""`snugattn report`, from its worker to its file."""

import json
import sys
import textwrap
from pathlib import Path

import pytest
from typer.testing import CliRunner

from snugattn._bench import checks
from snugattn._cli import app
from snugattn._doctor.snapshot import Card, Driver, Failure, Package, Python, Snapshot, Torch
from snugattn._report import contents, steps, supervisor
from snugattn._report.supervisor import Measurements, Trouble

ROW = {"name": "one", "shape": "1, 1, 8, 8, 16", "dtype": "float16"}
RIGHT = ROW | {"backend": "torch", "error": 3e-4, "error_limit": 2e-3, "ok": True}


def invoke(*arguments, code=0):
    result = CliRunner().invoke(app, ["report", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def machine(monkeypatch):
    """The doctor's snapshot, which a test may change."""
    python = Python("3.12.1", "linux", "x86_64", "/home/ada/thesis/venv/bin/python")
    snapshot = Snapshot("machine", python, torch=Torch("2.11.0+cu128", "12.8"), packages=[Package("torch", "2.11.0")])
    monkeypatch.setattr(contents.collect, "machine", lambda *arguments: snapshot)
    return snapshot


@pytest.fixture
def measured(monkeypatch, machine):
    """The measurements, likewise."""
    found = Measurements(machine={"device": "CPU"}, rows=[dict(RIGHT)])
    monkeypatch.setattr(supervisor, "measure", lambda seconds: found)
    return found


def before_the_worker(monkeypatch, source):
    monkeypatch.setattr(supervisor, "_START", f"{textwrap.dedent(source)}\n{supervisor._START}")


MISHAPS = """
    import os, warnings, torch
    from snugattn._bench import checks, contestants
    from snugattn._bench.workloads import Workload

    names = "right full raises wrong no-stock dies after".split()
    checks.ROWS = [Workload(name, 1, 1, 8, 8, 8 * (1 + index), "") for index, name in enumerate(names)]
    attention, stock = contestants.attention, contestants.stock

    def ours(query, *tensors, **options):
        assert "CUDA_LAUNCH_BLOCKING" not in os.environ
        name = names[query.shape[3] // 8 - 1]
        if name == "full":
            torch.empty(1 << 60, dtype=torch.uint8)
        if name == "raises":
            warnings.warn(f"snugattn: the cache, {os.getcwd()}, is damaged. Delete it", RuntimeWarning)
            raise OSError(f"no kernel for {os.environ['TOKEN']} in {os.getcwd()}")
        if name == "dies":
            os.abort()
        return attention(query, *tensors, **options) * (1.01 if name == "wrong" else 1)

    def theirs(case):
        if case.workload.name == "no-stock":
            raise RuntimeError("No available kernel")
        return stock(case)

    contestants.attention, contestants.stock = ours, theirs
"""


def test_every_row_is_reported_whatever_happens_to_the_others(monkeypatch, tmp_path):
    before_the_worker(monkeypatch, MISHAPS)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("TOKEN", "open window")
    printed = invoke("--json", "--output", "saved.md", code=1).stdout
    report, text = json.loads(printed), Path("saved.md").read_text("ascii")
    rows = {row["name"]: row for row in report["rows"]}
    assert [row["outcome"] for row in rows.values()] == ["ok", "out of memory", "error", "wrong", "ok", "crash", "ok"]
    for row in (rows["right"], rows["after"]):
        assert row["backend"] == "torch"
        assert 0 < min(row["error"], row["pytorch_error"]) <= max(row["error"], row["pytorch_error"]) < 1e-5
        assert all(row[mode][side] > 0 for mode in ("forward", "training") for side in ("snugattn", "pytorch"))
    assert [*rows["no-stock"]["training"]] == ["snugattn"]
    troubles = {trouble["rows"][0]: trouble for trouble in report["troubles"]}
    assert (troubles["no-stock"]["step"], troubles["dies"]["detail"]) == (steps.STOCK, "killed by SIGABRT")
    assert troubles["dies"]["places"][0].endswith("contestants.py, attend")
    assert "OSError: no kernel for ... in ..." in text
    assert "snugattn: the cache, ..., is damaged. Delete it" in text
    assert all(words in text for words in ("3 of 7", "**WRONG** (above 1e-05)", "**CRASH**", "Fatal Python error"))
    assert not any(private in printed + text for private in (tmp_path.name, "open window", sys.prefix))


@pytest.mark.gpu
def test_on_a_gpu_every_row_is_right():
    rows = json.loads(invoke("--json", "--timeout", "900").stdout)["rows"]
    assert [row["name"] for row in rows] == [row.name for row in checks.for_report(True, True)]


# Stands in for the worker's measuring, and so for torch.
STALLS = """
    import time
    from snugattn._report import worker

    def start():
        worker.say(rows=[{"name": name, "shape": "", "dtype": ""} for name in "abcde"])
        return None, "abcde"

    def stall(name, device, begin):
        begin(worker.steps.OURS)
        time.sleep(1000 * (name != "b"))
        worker.say(found={"ok": True})

    worker._start, worker._measure, worker._recovers = start, stall, lambda device: True
"""


def test_a_row_that_hangs_gives_way_to_the_next(monkeypatch, machine):
    before_the_worker(monkeypatch, STALLS.replace("abcde", "ab"))
    monkeypatch.setattr(supervisor, "_LEAST_PATIENCE", 2)
    monkeypatch.setattr(supervisor, "_SHARE_OF_PATIENCE", 0)
    report = json.loads(invoke("--json", code=1).stdout)
    assert [row["outcome"] for row in report["rows"]] == ["hang", "ok"]
    assert report["troubles"][0]["places"][0].endswith("worker.py, main")


def test_rows_are_left_when_the_time_is_up(monkeypatch, machine):
    before_the_worker(monkeypatch, STALLS)
    text = invoke("--timeout", "2", code=1).stdout
    assert all(
        words in text for words in ("**The time ran out.**", "Out of time while", "allow more time with --timeout")
    )


def test_a_torch_that_does_not_load_is_explained(monkeypatch, machine, tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('/home/ada/libcudnn.so.9: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    text = invoke(code=1).stdout
    assert all(words in text for words in ("No row could be run", "Error while starting", "Fault: ", "Fix: "))
    assert "ada" not in text


def test_a_pretended_card_is_said_to_be_so(measured):
    assert "pretended" not in invoke().stdout
    measured.machine["pretended"] = {"card": "GTX 1080 Ti", "on": "NVIDIA H100"}
    assert "**The GTX 1080 Ti is only pretended.** All of this ran on the NVIDIA H100" in invoke().stdout


def test_a_fault_of_the_install_fails_a_report_whose_rows_are_right(measured, machine, monkeypatch):
    machine.cards, machine.driver = [Card("NVIDIA GeForce RTX 2060", "sm_75")], Driver("560.94", "12.6")
    machine.torch = Torch("2.11.0+cpu.ada", cpu_only=True)
    machine.packages.append(Package("adas-kernels", "1", shadowed_by="/home/ada/adas_kernels.py"))
    monkeypatch.setenv("TRITON_PTXAS_PATH", "/home/ada/ptxas")
    text = invoke(code=1).stdout
    assert all(words in text for words in ("RTX 2060", "560.94", "CPU-only build", "install", "TRITON_PTXAS_PATH"))
    assert "ada" not in text


def test_the_rows_outlive_a_failure_of_the_doctor(measured, monkeypatch):
    monkeypatch.setattr(contents.collect, "machine", lambda *arguments: 1 / 0)
    text = invoke(code=1).stdout
    assert all(words in text for words in ("1 of 1", "Error while reading the environment", "ZeroDivisionError"))


def test_rows_that_fail_alike_share_an_entry(measured):
    measured.rows = [ROW | {"name": name} for name in ("one", "two")]
    for row in range(2):
        failure = Failure(f"RuntimeError: CUDA error: no kernel image is available, at {row}")
        measured.troubles.append(Trouble(row, steps.OURS, "error", "", failure))
    report = json.loads(invoke("--json", code=1).stdout)
    assert [trouble["rows"] for trouble in report["troubles"]] == [["one", "two"]]
    assert [finding["code"] for finding in report["findings"]] == ["no-code"]


@pytest.mark.parametrize(("outcome", "code"), [("crash", 0), ("out of time", 1)])
def test_a_row_is_not_blamed_for_pytorchs_crash_but_is_unfinished_when_the_time_is_up(measured, outcome, code):
    measured.troubles.append(Trouble(0, steps.STOCK, outcome, "", Failure("")))
    text = invoke(code=code).stdout
    assert (steps.STOCK in text, "| ok " in text) == (True, not code)


def test_only_a_file_that_was_named_is_overwritten(measured, tmp_path):
    Path("snugattn-report.md").write_text("mine")
    Path("snugattn-report-2.md").symlink_to("nowhere")
    result = invoke()
    assert "snugattn-report-3.md" in result.stderr
    assert Path("snugattn-report-3.md").read_text().strip() == result.stdout.strip()
    invoke("--json")
    assert (len([*tmp_path.iterdir()]), Path("snugattn-report.md").read_text()) == (3, "mine")
    invoke("--output", "snugattn-report.md")
    assert "rows are right" in Path("snugattn-report.md").read_text()


def test_a_report_that_cannot_be_saved_is_still_printed(measured, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "open", refuse)
    for result in (invoke(), invoke("--output", "named.md", code=1)):
        assert ("rows are right" in result.stdout, "No space left" in result.stderr) == (True, True)


def test_a_report_is_ascii(measured):
    measured.machine["device"] = "AMD Radeon™ 780M"
    assert invoke().stdout.isascii()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--output", "nowhere/report.md"], "a folder that exists"),
        (["--output", "."], "must be a file"),
        *((["--timeout", seconds], "--timeout must be") for seconds in ("0", "nan", "inf")),
    ],
)
def test_bad_usage(arguments, message):
    assert message in invoke(*arguments, code=2).stderr
