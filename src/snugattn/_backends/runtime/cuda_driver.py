"""Loads and launches compiled kernels through NVIDIA's driver.

Triton's own launcher reads every argument anew at each call, differs between releases, and needs a C compiler. Here
constant arguments are packed once, and a call writes only its stream, addresses and sizes over the last ones.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import addressof, byref, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._compat import torch_internals
from ..._core.symbolic import Symbol
from ..._hardware import devices
from .arguments import QUEUE, Address, Launch, Slot, TmaSlot, Value

# From cuda.h.
_OUT_OF_MEMORY = 2
_OF_ANOTHER_CONTEXT = (201, 400)  # an invalid context, and an invalid handle
_DYNAMIC_SHARED_BYTES = 8
_PROGRAMMATIC_LAUNCH = 6  # the attribute for programmatic dependent launch (PDL)
PROMOTE_128_BYTES = 2
_MAP_TYPES = {"i8": 0, "fp16": 6, "fp32": 7, "bf16": 9}
_MAP_BYTES = 128
_CONFIG = "I28sQ16s"  # a CUlaunchConfig: the CTAs, the other dimensions and shared memory, the stream, the attributes
_ATTRIBUTE = ctypes.create_string_buffer(struct.pack("I4xi", _PROGRAMMATIC_LAUNCH, 1), 72)

_FORMATS = {"i32": "i4x", "i64": "q", "fp32": "f4x"}  # every argument gets 8 bytes
_SCRATCH_POINTERS = 4  # Triton adds one or two to every kernel's parameters, and the driver ignores the rest


class DriverError(RuntimeError):
    pass


def _check(status: int) -> None:
    if status == _OUT_OF_MEMORY:  # of the type that programs catch to try a smaller batch
        raise torch.OutOfMemoryError("CUDA out of memory. The driver had none left for one of snugattn's kernels")
    if status:
        text = ctypes.c_char_p()
        devices.cuda_driver().cuGetErrorString(status, byref(text))
        raise DriverError(f"CUDA error: {(text.value or b'unknown error').decode()}")


def after_failure(status: int, may_retry: bool) -> None:
    """Raises the error of a launch, unless it has freed memory for another try."""
    if status != _OUT_OF_MEMORY or not may_retry or torch.cuda.is_current_stream_capturing():
        _check(status)
    torch.cuda.empty_cache()  # a launch may need room for registers that spill, and PyTorch's cache has it all


@functools.cache
def _context(ordinal: int) -> c_void_p:
    """The device's primary context, which is the one that PyTorch uses."""
    library, device, context = devices.cuda_driver(), ctypes.c_int(), c_void_p()
    _check(library.cuInit(0))
    _check(library.cuDeviceGet(byref(device), ordinal))
    _check(library.cuDevicePrimaryCtxRetain(byref(context), device))
    return context


def current_queue(ordinal: int) -> tuple[int, int]:
    """The current GPU's context and stream. The context may be a green one, with its own default stream."""
    current = c_void_p()
    devices.cuda_driver().cuCtxGetCurrent(byref(current))
    if current.value is None:  # as in autograd's threads. CUDA's runtime would do the same
        current = _context(ordinal)
        _check(devices.cuda_driver().cuCtxSetCurrent(current))
    return current.value, torch_internals.current_stream(ordinal)  # type: ignore[return-value]


def capture_id(device: torch.device) -> object:
    """What identifies the CUDA graph that the current stream is capturing. On AMD's cards it is new at each call."""
    if torch.version.hip:
        return object()
    status, found, stream = ctypes.c_int(), c_uint64(), c_void_p(torch_internals.current_stream(device.index))
    _check(devices.cuda_driver().cuStreamGetCaptureInfo_v2(stream, byref(status), byref(found), None, None, None))
    return found.value


@contextmanager
def _inside(context: c_void_p) -> Iterator[None]:
    library = devices.cuda_driver()
    _check(library.cuCtxPushCurrent_v2(context))
    try:
        yield
    finally:
        library.cuCtxPopCurrent_v2(byref(c_void_p()))


class Function:
    """A kernel that is loaded on a device. It is never unloaded, since a CUDA graph may launch it at any time."""

    def __init__(self, code: bytes, metadata: Any, types: Sequence[str], ordinal: int) -> None:
        """`types` are those of the parameters, flattened, in Triton's words."""
        self.metadata, self.types, self._code = metadata, types, code
        self.threads = 32 * metadata.num_warps
        self.attributes = addressof(_ATTRIBUTE), int(bool(getattr(metadata, "launch_pdl", False)))  # and their count
        self.context = _context(ordinal)
        with _inside(self.context):
            self.handle = self._load()
        self.handles: dict[int, c_void_p] = {}  # in the contexts that do not share the primary one's modules

    def _load(self) -> c_void_p:
        library, module, handle = devices.cuda_driver(), c_void_p(), c_void_p()
        _check(library.cuModuleLoadData(byref(module), self._code))
        _check(library.cuModuleGetFunction(byref(handle), module, self.metadata.name.encode()))
        _check(library.cuFuncSetAttribute(handle, _DYNAMIC_SHARED_BYTES, self.metadata.shared))
        return handle

    def load_into(self, current_context: int) -> c_void_p:
        self.handles[current_context] = handle = self._load()
        return handle


class _TensorMap:
    """A TMA descriptor in host memory. While the shape and strides stay, it is only pointed at each call's tensor."""

    def __init__(self, slot: TmaSlot, kind: str, form: Mapping[str, Any]) -> None:
        self.slot, self.dtype, self.form = slot, _MAP_TYPES[kind[kind.index("<") + 1 : kind.index("[")]], form
        self._rank = rank = len(form["block_size"])
        self._shape, self._strides = (c_uint64 * rank)(), (c_uint64 * (rank - 1))()
        self._box, self._steps = (c_uint32 * rank)(*reversed(form["block_size"])), (c_uint32 * rank)(*[1] * rank)
        self._memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.place = c_void_p(-(-addressof(self._memory) // _MAP_BYTES) * _MAP_BYTES)
        self.address = 0
        self.layout: tuple[tuple[int, ...], ...] | None = None  # the shape and strides that it describes

    def encode(self, address: int, layout: tuple[tuple[int, ...], ...]) -> None:
        """Fills the descriptor. The driver counts axes from the innermost, and leaves out that one's stride."""
        self.layout = None  # so that the next call starts afresh if this one fails
        shape, strides = layout
        self._shape[:] = list(shape[::-1])
        self._strides[:] = list(map(self.form["elem_size"].__mul__, strides[-2::-1]))
        arrays = self._shape, self._strides, self._box, self._steps
        manner = 0, self.form["swizzle"], PROMOTE_128_BYTES, 0
        encode = devices.cuda_driver().cuTensorMapEncodeTiled
        _check(encode(self.place, self.dtype, self._rank, c_void_p(address), *arrays, *manner))
        self.address, self.layout = address, layout


class _Launcher:
    """A kernel with its launch in memory: the configuration, the changing parameters, and then the constants."""

    def __init__(self, function: Function, parameters: Sequence[tuple[str, Any]]) -> None:
        """Each parameter is a `struct` format and its argument, or no format and a tensor map."""
        self._function, self._lock, self._library = function, threading.Lock(), devices.cuda_driver()
        self._dimensions = struct.pack("6I4x", 1, 1, function.threads, 1, 1, function.metadata.shared)
        self._attributes = struct.pack("QI4x", *function.attributes)
        self._maps = [argument for form, argument in parameters if not form]
        changing = [i for i, (_, argument) in enumerate(parameters) if isinstance(argument, (Address, Symbol, Value))]
        constant = [i for i, (form, _) in enumerate(parameters) if form and i not in changing]
        self.changing = [parameters[i][1] for i in changing]
        self._changing = struct.Struct(_CONFIG + "".join(parameters[i][0] for i in changing))
        constants = struct.Struct("".join(parameters[i][0] for i in constant))
        self._memory = (c_uint64 * ((self._changing.size + constants.size) // 8))()
        constants.pack_into(self._memory, self._changing.size, *[parameters[i][1] for i in constant])
        first = addressof(self._memory) + struct.calcsize(_CONFIG)
        places = {index: first + 8 * place for place, index in enumerate(changing + constant)}
        self._parameters = (c_void_p * len(parameters))(
            *[places[i] if form else argument.place for i, (form, argument) in enumerate(parameters)]
        )

    def _after_failure(self, status: int, handle: c_void_p, context: int) -> None:
        if status in _OF_ANOTHER_CONTEXT and context != self._function.context.value:
            handle = self._function.load_into(context)
        else:
            after_failure(status, may_retry=True)
        _check(self._library.cuLaunchKernelEx(self._memory, handle, self._parameters, None))

    def launch(self, queue: tuple[int, int], ctas: int, mapped: Sequence[tuple[int, Any]], *changing: int) -> None:
        """Launches the kernel. `mapped` has the address and the layout for each tensor map."""
        (context, stream), library, function = queue, self._library, self._function
        with self._lock:
            for tensor_map, (address, layout) in zip(self._maps, mapped, strict=True):
                if layout != tensor_map.layout:
                    tensor_map.encode(address, layout)
                elif address != tensor_map.address:
                    if status := library.cuTensorMapReplaceAddress(tensor_map.place, c_void_p(address)):
                        _check(status)
                    tensor_map.address = address
            self._changing.pack_into(self._memory, 0, ctas, self._dimensions, stream, self._attributes, *changing)
            handle = function.handles.get(context, function.handle)
            if status := library.cuLaunchKernelEx(self._memory, handle, self._parameters, None):
                self._after_failure(status, handle, context)


@dataclass(frozen=True, eq=False)
class DirectLaunch(Launch):
    """A launch through the driver, with what a script needs to make the same one."""

    kernel: Function
    ctas: Any
    parameters: Sequence[tuple[str, Any]]  # as `_Launcher` takes them


def bind(function: Function, ctas: Any, arguments: Sequence[Any]) -> DirectLaunch:
    """The launch of a kernel with these arguments, one for each of its `types`."""
    forms = iter(getattr(function.metadata, "tensordesc_meta", None) or ())
    parameters: list[tuple[str, Any]] = []
    mapped = []
    for kind, argument in zip(function.types, arguments, strict=True):
        if isinstance(argument, TmaSlot):  # Triton passes its shape and its strides after it
            mapped.append((Address(Slot(argument.name)), (tuple(argument.shape), tuple(argument.strides))))
            parameters.append(("", _TensorMap(argument, kind, next(forms))))
            parameters += [(_FORMATS["i32"], size) for size in argument.shape]
            parameters += [(_FORMATS["i64"], stride) for stride in argument.strides]
        elif isinstance(argument, (Slot, Tensor)):
            parameters.append(("Q", Address(argument) if isinstance(argument, Slot) else argument.data_ptr()))
        else:
            parameters.append((_FORMATS[kind], argument))
    parameters += [("Q", 0)] * _SCRATCH_POINTERS
    launcher = _Launcher(function, parameters)
    return DirectLaunch(launcher.launch, (QUEUE, ctas, tuple(mapped), *launcher.changing), function, ctas, parameters)
