"""How many calls each back end has served. A pickle of `stats` names this module."""

import threading
from collections.abc import Callable

STOCK = "stock"  # counts the calls that were left to PyTorch's own attention

_lock = threading.Lock()
_served: dict[str, int] = {}
listeners: list[Callable[[str], None]] = []


def count(backend: str) -> None:
    with _lock:
        _served[backend] = _served.get(backend, 0) + 1
        for listener in listeners:
            listener(backend)


def destination(name: str) -> str:
    """Where the calls that are counted under a name went, in words."""
    return (
        "PyTorch's own attention, since we have no kernel for this device" if name == STOCK else f"the {name} back end"
    )


def stats() -> dict[str, int]:
    """A copy of {back end name: forward calls served in this process}.

    Calls inside `torch.compile` and those that checkpointing repeats count. Replays of a CUDA graph run no Python,
    so only the capture does. Calls that were left to PyTorch's own attention are under "stock". A compiled one of those
    runs no Python either, and counts as it is traced.
    """
    with _lock:
        return dict(_served)
