import sys
import warnings

import pytest

import snugattn


@pytest.fixture
def installed(monkeypatch):
    """`import xformers` gives ours, for one test."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # another test may have imported diffusers
        snugattn.xformers.install()
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "xformers"]:
        del sys.modules[name]
