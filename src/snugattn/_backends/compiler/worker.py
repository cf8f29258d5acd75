"""A worker process, which compiles kernels into the cache, and the messages that it is sent.

It loads Triton and the kernels but not torch, which would take longer to import than most kernels take to compile.
It works out each kernel's cache key for itself. So if its source or settings differ from the program's, the program
merely does not find what it made.
"""

import contextlib
import importlib
import io
import os
import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any

import triton

from .cache import Request, compile_kernel

# The modules that import torch and that the kernels import, as their packages or for a number.
_HOST_MODULES = (
    "snugattn._backends.triton",
    "snugattn._backends.triton.variant",
    "snugattn._backends.hopper",
    "snugattn._backends.hopper.heuristics.tile_shapes",
    "snugattn._backends.base",
    "snugattn._backends.dropout",
    "snugattn._backends.runtime.operands",
    "snugattn._core.mask_bits",
)


def _stand_in(name: str, attributes: dict[str, Any]) -> None:
    vars(sys.modules.setdefault(name, types.ModuleType(name))).update(attributes)


def _function(module: str, name: str) -> Any:
    function = getattr(importlib.import_module(module), name)
    getattr(function, "cache_key", None)  # see `fix_keys`
    return function


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, triton.JITFunction):
            return _function, (value.fn.__module__, value.fn.__name__)
        if isinstance(value, types.ModuleType):
            kept = {name: x for name, x in vars(value).items() if type(x) in (int, float) or name == "__path__"}
            return _stand_in, (value.__name__, kept)
        return NotImplemented


def message(request: Request, functions: Sequence[Any]) -> bytes:
    """Asks for one kernel. `functions` are those whose cache keys have been fixed, in that order."""
    stream = io.BytesIO()
    _Pickler(stream).dump(([sys.modules[name] for name in _HOST_MODULES if name in sys.modules], functions, request))
    return stream.getvalue()


def serve() -> None:
    """Answers each message with one byte, until the program closes the pipe or ends."""
    replies = os.dup(1)
    os.dup2(2, 1)  # Triton prints its failures
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        *_, request = pickle.load(sys.stdin.buffer)
        with contextlib.suppress(Exception):  # the program will meet the same failure, and report it
            compile_kernel(request)
        os.write(replies, b".")
