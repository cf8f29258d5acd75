import pytest

import snugattn

from support.drop_ins import installed_for_a_test


@pytest.fixture
def installed(monkeypatch):
    """`import xformers` gives ours, for one test."""
    yield from installed_for_a_test(monkeypatch, ["xformers"], snugattn.xformers.install)
