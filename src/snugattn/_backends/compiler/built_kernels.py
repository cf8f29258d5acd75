"""The runtime's `BuiltKernel`s: one build, compiled for one device or handed to Triton's interpreter."""

from __future__ import annotations

import functools
from typing import Any, Generic

import torch
import triton
from triton.backends.compiler import GPUTarget

from ..._core.symbolic import leaves, map_leaves
from ..._hardware import cards
from ..._hardware.devices import Device
from ..runtime import cuda_driver
from ..runtime.arguments import Launch, Slot
from ..runtime.kernel_set import B
from . import toolchain
from .cache import Request, compile_kernel, digest_of
from .recipe import Recipe

_TENSOR_MEMORY_COLUMNS = 512  # of sm_100, sm_103 and sm_110
_ABSENT_BYTES = 1 << 16  # the size of `_absent`'s zeros: more than a stray read can reach in the first-use check


@functools.cache
def _absent(ordinal: int) -> torch.Tensor:
    """The zeros that an absent argument points at.

    No kernel should read them. If a miscompiled one does, it fails its first-use check, where a null pointer would
    end CUDA for the process.
    """
    return torch.zeros(_ABSENT_BYTES, dtype=torch.uint8, device=torch.device("cuda", ordinal))


def _target(device: Device) -> GPUTarget:
    if device.is_nvidia:
        return GPUTarget("cuda", device.capability, 32)
    return GPUTarget("hip", device.target, 64 if device.target.startswith("gfx9") else 32)


def _lowering(device: Device) -> dict[str, str]:
    """Compiler options that make the real card run the PTX of the one that SNUGATTN_PRETEND_GPU names.

    That is exact for Ampere and Ada, whose instructions later cards run. Any other gets sm_80's.
    """
    if device.host is None or not device.host.is_nvidia or device.target == device.host.target:
        return {}
    runs = 80 <= device.capability <= min(device.host.capability, 89)
    return {"arch": f"sm{device.capability if runs else 80}"}


def request_for(recipe: Recipe, device: Device) -> Request:
    options = {
        "enable_fp_fusion": True,
        "sanitize_overflow": False,  # its checks are dropped again unless debugging, and slow each compile
        **recipe.options,
    }
    real = device.host or device
    if real.is_nvidia and cards.TURING in (device.target, real.target):
        # Assembling for sm_75 is the proof that nothing newer is left, so that is done for a pretended card too.
        return Request(recipe.source(), GPUTarget("cuda", 80, 32), options, (*dict.fromkeys((75, real.capability)),))
    return Request(recipe.source(), _target(real), options | _lowering(device))


def _through_triton(kernel: Any, constants: tuple[Any, ...], ctas: int, *arguments: Any) -> None:
    kernel[(ctas, 1, 1)](*arguments, *constants)


class Interpreted(Generic[B]):
    def __init__(self, build: B, recipe: Recipe) -> None:
        self.build, self._recipe = build, recipe
        self.shared_bytes, self.digest, self.loaded = 0, "", True

    def excess(self) -> str | None:
        return None

    def load(self) -> None:
        pass

    def bind(self, ctas: Any, *arguments: Any) -> Launch:
        return Launch(_through_triton, (self._recipe.function, self._recipe.constants, ctas, *arguments))


class Compiled(Generic[B]):
    def __init__(self, build: B, recipe: Recipe, device: Device) -> None:
        self.build, self._recipe, self._device = build, recipe, device
        self._kernel = compile_kernel(request_for(recipe, device))
        self._function: cuda_driver.Function | None = None
        self._absent: torch.Tensor | None = None  # once it is loaded
        self.shared_bytes: int = self._kernel.metadata.shared
        self.digest = f"{digest_of(self._kernel)} from Triton {triton.__version__}"
        self.loaded = False

    def excess(self) -> str | None:
        if self.shared_bytes > self._device.shared_bytes:
            return f"{self.shared_bytes:,} bytes of shared memory, and the card has {self._device.shared_bytes:,}"
        columns = getattr(self._kernel.metadata, "tmem_size", None) or 0
        if columns > _TENSOR_MEMORY_COLUMNS:
            return f"{columns} columns of tensor memory, and the card has {_TENSOR_MEMORY_COLUMNS}"
        scratch = [
            name for name, size in self._kernel.metadata._asdict().items() if name.endswith("scratch_size") and size
        ]
        if scratch and toolchain.launches_directly(self._device):
            return "scratch memory, as under a profiler's instrumentation, and our launcher gives none"
        return None

    def load(self) -> None:
        assert self._device.ordinal is not None
        self._absent = _absent(self._device.ordinal)
        if not toolchain.launches_directly(self._device):
            with torch.cuda.device(self._device.ordinal):
                self._kernel[(1, 1, 1)]  # builds Triton's launcher
        elif self._function is None:
            types = self._recipe.types()
            self._function = cuda_driver.Function(
                self._kernel.kernel, self._kernel.metadata, types, self._device.ordinal
            )
        self.loaded = True

    def bind(self, ctas: Any, *arguments: Any) -> Launch:
        types = iter(self._recipe.types())
        arguments = map_leaves(
            arguments, lambda leaf: self._absent if next(types)[0] == "*" and not isinstance(leaf, Slot) else leaf
        )
        if self._function is not None:
            return cuda_driver.bind(self._function, ctas, [leaf for _, leaf in leaves(arguments)])
        return Launch(_through_triton, (self._kernel, self._recipe.constants, ctas, *arguments))
