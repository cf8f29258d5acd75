import pytest
import torch

from snugattn._backends.tiled import blocks
from snugattn._core import kv_cache

from support.sites import needs_interpreter

_PLACES = [
    pytest.param(("cpu", "tiled", False), id="cpu-tiled"),
    pytest.param(("cpu", "tiled", True), id="tiled-as-on-a-gpu"),
    pytest.param(("cpu", "triton", True), id="interpreter", marks=needs_interpreter),
    *(pytest.param(("cuda", name, False), id=f"gpu-{name}", marks=pytest.mark.gpu) for name in ("tiled", "triton")),
]


def _backend_at(place, monkeypatch):
    device, backend, is_unread = place
    if is_unread:
        monkeypatch.setattr(blocks, "on_host", lambda _: False)
        monkeypatch.setattr(kv_cache, "check_values", lambda _: None)
    with torch.device(device):
        yield backend


@pytest.fixture(params=_PLACES)
def backend(request, monkeypatch):
    """Each back end that takes a cache, on each device. Tensors are made on that device."""
    yield from _backend_at(request.param, monkeypatch)


@pytest.fixture(params=_PLACES[1:])
def unread_backend(request, monkeypatch):
    """Those at which the host does not read the lengths and pages, so that bad ones reach the back end."""
    yield from _backend_at(request.param, monkeypatch)
