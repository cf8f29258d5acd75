"""When the C++ module is built, and what happens if it cannot be."""

import threading

import pytest
import torch

from snugattn._front import native
from snugattn._hardware import devices

pytestmark = pytest.mark.skipif(native.build._command() is None, reason="needs Linux, g++ and Python's headers")


@pytest.mark.parametrize("compiler", ["absent", "failing"])
def test_all_goes_on_without_it(monkeypatch, tmp_path, compiler):
    runs = tmp_path / "runs"
    (tmp_path / "failing").write_text(f"#!/bin/sh\necho >>{runs}; echo 'error: no' >&2; exit 1\n")
    (tmp_path / "failing").chmod(0o755)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / compiler))
    monkeypatch.setattr(native, "module", None)
    for _ in range(2):
        native.load()
        assert native.module is None
    assert (runs.read_text() == "\n") if compiler == "failing" else not runs.exists()


@pytest.mark.parametrize(
    ("card", "switch", "builds"), [("T4", "", 1), ("GTX 1080 Ti", "", 1), ("RTX 3060", "0", 0), ("gfx1100", "", 0)]
)
def test_it_is_built_once_where_it_is_wanted_and_no_call_waits(monkeypatch, card, switch, builds):
    done, threads = threading.Event(), set(threading.enumerate())
    monkeypatch.setenv("SNUGATTN_NATIVE", switch)
    monkeypatch.setattr(devices, "describe", lambda _: devices.named(card))
    monkeypatch.setattr(native, "_started", threading.Lock())
    monkeypatch.setattr(native, "load", done.wait)
    for _ in range(2):
        native.start(torch.device("cuda", 0))
    started = set(threading.enumerate()) - threads
    done.set()
    assert len(started) == builds
