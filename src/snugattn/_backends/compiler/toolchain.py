"""Whether Triton works here, and what to do if it does not. Each answer is found once."""

import functools
import os
import sys
from collections.abc import Callable

import torch
from packaging.version import Version

from ..._hardware import releases
from ..._hardware.devices import Device
from ..base import Reason
from . import cache_folder

OLDEST_INTERPRETER = "3.4"
_ASSEMBLER_NOISE = ("`ptxas` stderr:", "ptxas info", "Repro command:")  # lines that follow the cause


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def launches_directly(device: Device) -> bool:
    """Whether kernels are launched through runtime/cuda_driver.py. AMD cards use Triton's own launcher."""
    return (device.host or device).is_nvidia


def _install_advice(oldest: str) -> str:
    matching, package = releases.triton_of(torch.__version__), releases.triton_package(sys.platform)
    if matching is None or Version(matching) < Version(oldest):
        return f"Install torch {releases.oldest_torch_with(oldest)} or later, with the {package} that matches it"
    last_for_windows = releases.WINDOWS_TRITONS[1]
    if sys.platform == "win32" and releases.release(matching) > last_for_windows:
        matching = releases.dotted(last_for_windows)  # we only ask it to compile, so it need not be torch's own
    return f'Run: pip install "{package}=={matching}.*"'


@functools.cache
def _import_reason(oldest: str, import_kernels: Callable[[], object]) -> Reason | None:
    try:
        import triton

        version = Version(triton.__version__)
    except Exception as error:  # a broken install can raise anything
        missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        cause = "Triton is not installed" if missing else f"importing Triton failed ({summary(error)})"
        return Reason(cause, _install_advice(oldest))
    if version.release < Version(oldest).release:
        return Reason(f"it needs Triton {oldest} or later, not {version}", _install_advice(oldest))
    try:
        import_kernels()
    except Exception as error:  # a later release may drop what the kernels are written in
        package = (error.name or "triton").partition(".")[0] if isinstance(error, ImportError) else "triton"
        if package not in ("triton", "snugattn"):
            cause = f"snugattn's dependency {package} cannot be imported ({summary(error)})"
            return Reason(cause, f"Run: pip install {package}")
        return Reason(f"its kernels do not load on Triton {version} ({summary(error)})", _install_advice(oldest))
    return None


@functools.cache
def _launcher_reason() -> Reason | None:
    from triton.runtime import driver

    try:
        driver.active.utils  # noqa: B018 - builds a C module on first use
    except Exception as error:
        return launcher_failure(error)
    return None


def launcher_failure(error: Exception) -> Reason:
    return Reason(
        f"Triton could not build its launcher ({summary(error)})",
        "Install a C compiler and Python's headers (on Debian: apt install gcc python3-dev), or point CC at a compiler",
    )


def first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else first_cause(error.__cause__)


def summary(error: BaseException) -> str:
    """The type of the error's first cause, and the line of its message that says the most."""
    error = first_cause(error)
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith(_ASSEMBLER_NOISE)] or [""]
    return f"{type(error).__name__}: {lines[-1][:200]}"


def reasons(device: Device, oldest: str, import_kernels: Callable[[], object]) -> list[Reason]:
    """Why kernels that need Triton `oldest` or later cannot be used on this device, if they cannot."""
    reason = _import_reason(oldest, import_kernels)
    if reason is None and not interpreting():
        cache_folder.leave_if_unwritable()
        if device.ordinal is not None and not launches_directly(device):
            reason = _launcher_reason()
    return [] if reason is None else [reason]
