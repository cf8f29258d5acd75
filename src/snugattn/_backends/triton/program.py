"""One build, compiled for one device or handed to the interpreter."""

from __future__ import annotations

import hashlib
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from triton.backends.compiler import GPUTarget

from ..._devices import Device
from . import signature
from .compile_cache import compile_kernel
from .specs import Dialect, specs_of
from .variant import Build

_TENSOR_MEMORY_COLUMNS = 512  # of sm_100 and sm_103


def _target(device: Device) -> GPUTarget:
    if device.is_nvidia:
        return GPUTarget("cuda", device.capability, 32)
    return GPUTarget("hip", device.target, 64 if device.target.startswith("gfx9") else 32)


def _lowering(device: Device) -> dict[str, str]:
    """Makes a host compile a pretended card's code: exactly for Ampere and Ada, whose instructions later cards run."""
    if device.host is None or not device.host.is_nvidia or device.target == device.host.target:
        return {}
    runs = 80 <= device.capability <= min(device.host.capability, 89)
    return {"arch": f"sm{device.capability if runs else 80}"}


def _dialect(device: Device) -> Dialect:
    host = device.host or device
    if device.is_amd or host.is_amd:
        # Its matrix units take float32 as it is, or not at all. Splitting a wide load crashes Triton 3.7 for RDNA.
        return Dialect(split_floats=False, wide_terms=False, lane_sums=False)
    hopper = device.target == host.target == "sm_90"
    return Dialect(early_launch=hopper, rough_tanh=True, lane_sums=hopper)


def on_device_of(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Kernels are launched on the current device."""
    elsewhere = tensor.is_cuda and tensor.get_device() != torch.cuda.current_device()
    return torch.cuda.device(tensor.device) if elsewhere else nullcontext()


class Interpreted:
    shared_bytes = 0

    def __init__(self, build: Build) -> None:
        self.build = build
        self._specs = specs_of(build, Dialect())

    def launch(self, programs: int, *arguments: Any) -> None:
        signature.FUNCTIONS[self.build.role][(programs,)](*arguments, *self._specs)


class Compiled:
    def __init__(self, build: Build, device: Device) -> None:
        self.build = build
        self._device = device
        dialect = _dialect(device)
        self._specs = specs_of(build, dialect)
        options = {"num_warps": build.tile.warps, "num_stages": build.tile.stages, "enable_fp_fusion": True}
        options["sanitize_overflow"] = False  # its checks are dropped again unless debugging, and slow each compile
        if dialect.early_launch:
            options["launch_pdl"] = True
        if build.tile.registers and (device.host or device).is_nvidia:
            options["maxnreg"] = build.tile.registers
        source = signature.source(build, self._specs)
        self._kernel = compile_kernel(source, _target(device.host or device), options | _lowering(device))
        self.shared_bytes: int = self._kernel.metadata.shared
        self.digest = hashlib.sha256(self._kernel.kernel).hexdigest()

    def excess(self) -> str | None:
        """What it needs and the card lacks, if anything."""
        if self.shared_bytes > self._device.shared_bytes:
            return f"{self.shared_bytes:,} bytes of shared memory, and the card has {self._device.shared_bytes:,}"
        columns = getattr(self._kernel.metadata, "tmem_size", None) or 0
        if columns > _TENSOR_MEMORY_COLUMNS:
            return f"{columns} columns of tensor memory, and the card has {_TENSOR_MEMORY_COLUMNS}"
        return None

    def load(self) -> None:
        """Builds the launcher and puts the code on the device."""
        with torch.cuda.device(self._device.ordinal):
            self._kernel[(1, 1, 1)]

    def launch(self, programs: int, *arguments: Any) -> None:
        self._kernel[(programs, 1, 1)](*arguments, *self._specs)


Program = Compiled | Interpreted
