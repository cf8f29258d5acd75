"""What a report keeps of a message."""

import getpass
import platform

import pytest

from snugattn._backends.base import PLEASE_REPORT
from snugattn._report.wording import public


@pytest.mark.parametrize(
    "message",
    [
        "torch.AcceleratorError: CUDA error: an illegal memory access was encountered",
        "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED",
        "OutOfResources: out of resource: shared memory, Required: 98304, Hardware limit: 65536",
        "snugattn: using the slower torch back end, because triton declined: it does not know gfx90c. Upgrade snugattn",
        'Triton is not installed. Run: pip install "triton-windows==3.7.*"',
        PLEASE_REPORT.replace("`", "'"),
    ],
)
def test_our_warnings_and_the_drivers_errors_are_kept_whole(message, monkeypatch):
    monkeypatch.setenv("CONDA_DEFAULT_ENV", "torch")
    assert public(message) == message


@pytest.mark.parametrize(
    "private",
    [
        "/home/max/old models/new cache",
        r"C:\Users\Max Head\my files (old)\first try",
        r"\\server\share",
        "~/models",
        "https://user:key@host:8080/path",
        "max@host.local",
        "10.0.12.7",
        "fe80::1:2:3",
        "GPU-12345678-1234-1234-1234-123456789012",
        "hf_AbCdEfGh1234",
        "zebracorn",
        "Иван",
        "4111111111111111",
    ],
)
def test_nothing_is_left_of(private):
    kept = public(f"OSError: cannot open '{private}', so it failed")
    assert kept.removeprefix("OSError: cannot open '").removesuffix("', so it failed").strip(".:() ") == ""


def test_names_and_values_go_even_if_they_are_ordinary_words(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "max")
    monkeypatch.setattr(platform, "node", lambda: "tile.local")
    monkeypatch.setenv("JOB", "123456")
    monkeypatch.setenv("PASSWORD", "first\nwindow")
    assert public("Max on tile, in max_cache, job 123456: first\nwindow") == "... on ..., in ..._cache, job ...: ..."


def test_a_message_cannot_leave_its_code_block_or_steer_the_terminal():
    kept = public("```\n\x1b[2J" + "error " * 10_000 + "\nerror" * 100)
    assert ("`" in kept, "\x1b" in kept, len(kept) < 1000) == (False, False, True)
