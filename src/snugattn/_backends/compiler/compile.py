"""Compiles and loads kernels, once for each process, and turns failures into reasons. It is the runtime's `Compiler`.

Callers hold dispatch's lock.
"""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton

from ..._hardware.devices import Device
from ..base import PLEASE_REPORT, Declined, Reason
from ..runtime.kernel_set import AnyBuild, B, BuiltKernel
from . import background, cache, cache_folder, toolchain, worker
from .built_kernels import Compiled, Interpreted, request_for
from .recipe import Recipe, keyed_functions

_compiled: dict[tuple[AnyBuild, Device], Compiled[Any] | Reason] = {}
_workers = background.Workers()
_load_failure: Reason | None = None
_suspects_cache = False  # the driver has refused code from the cache


def _leave_damaged_cache(error: Exception) -> bool:
    return cache_folder.leave(f"is damaged or full ({toolchain.summary(error)})", "Delete it")


def _compile(
    build: B, recipe_of: Callable[[B, Device | None], Recipe], device: Device, retries: int = 2
) -> Compiled[B] | Reason:
    try:
        try:
            return Compiled(build, recipe_of(build, device), device)
        except (OSError, ValueError, KeyError, StopIteration) as error:  # from reading or writing a cache entry
            _leave_damaged_cache(error)
            return Compiled(build, recipe_of(build, device), device)
    except Exception as error:  # the compiler's own failures have no common type
        # Some releases of Python, such as 3.11.7, now and then raise this when two threads parse source at once.
        if retries and isinstance(toolchain.first_cause(error), SystemError):
            return _compile(build, recipe_of, device, retries - 1)
        cause = f"Triton {triton.__version__} could not compile {build.role.value} ({toolchain.summary(error)})"
        return Reason(cause, PLEASE_REPORT)


def is_ready(build: AnyBuild, device: Device) -> bool:
    return (build, device) in _compiled or toolchain.interpreting()


def compile_ahead(build: B, recipe_of: Callable[[B, Device | None], Recipe], device: Device) -> None:
    if is_ready(build, device):
        return
    with contextlib.suppress(Exception):  # `kernel_for` reports any trouble, if the kernel is ever needed
        request = request_for(recipe_of(build, device), device)
        if cache.awaits(request):
            _workers.submit((build, device), worker.message(request, keyed_functions))


def kernel_for(build: B, recipe_of: Callable[[B, Device | None], Recipe], device: Device) -> BuiltKernel[B] | Reason:
    if toolchain.interpreting():
        return Interpreted(build, recipe_of(build, None))
    if (build, device) not in _compiled:
        _workers.claim((build, device))
        _compiled[build, device] = _compile(build, recipe_of, device)
    return _compiled[build, device]


def load(kernels: Sequence[BuiltKernel[Any]], capturing: bool) -> bool:
    """Returns False if the kernels must be compiled again, because the cache held damaged code."""
    global _load_failure, _suspects_cache
    if _load_failure is not None:
        raise Declined(_load_failure)
    try:
        # For AMD each may run the C compiler, so they load side by side. But a capture forbids much to other threads.
        with ThreadPoolExecutor(len(kernels)) as pool:
            list((map if capturing else pool.map)(lambda kernel: kernel.load(), kernels))
    except Exception as error:
        if isinstance(error, (subprocess.CalledProcessError, FileNotFoundError)) or "compiler" in str(error):
            _load_failure = toolchain.launcher_failure(error)
        elif "out of memory" in str(error):
            cause = "the card had no memory left to load a kernel"
            raise Declined(Reason(cause, "Free some, with torch.cuda.empty_cache()", passing=True)) from error
        elif "image is invalid" in str(error) and _leave_damaged_cache(error):
            _compiled.clear()
            _suspects_cache = True
            return False
        else:
            if _suspects_cache:  # fresh code is refused too, as all is by a driver that is older than Triton's CUDA
                cache_folder.go_back()
            cause = f"a compiled kernel did not load ({toolchain.summary(error)})"
            _load_failure = Reason(cause, "Update the GPU's driver, and install the Triton that matches torch")
        raise Declined(_load_failure) from error
    return True


def notices() -> tuple[Reason, ...]:
    return cache_folder.notices()
