"""A stand-in for NVIDIA's driver, which records the launches that Python or the C++ module makes."""

import ctypes
import json
import re
import struct
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace

import torch

from snugattn._backends.runtime import cuda_driver
from snugattn._backends.runtime.arguments import Slot
from snugattn._core.symbolic import leaves
from snugattn._front import native
from snugattn._hardware import devices

from .recording import RecordingKernel, record_launches

CONTEXT, ABSENT = 77, torch.zeros(1)
BOUND = []  # each launch's build and the formats of its parameters, by its handle


class DriverKernel(RecordingKernel):
    """It goes through `cuda_driver` as a compiled kernel does, with the types of its real signature."""

    def __init__(self, build, launches, recipe, device):
        super().__init__(build, launches)
        types = recipe(build, device).types()
        boxes = [json.loads(re.search(r"\[.*?\]", kind)[0]) for kind in types if kind.startswith("tensordesc")]
        forms = [{"block_size": box, "elem_size": 2, "swizzle": 3} for box in boxes]
        self.function = SimpleNamespace(
            types=types, threads=128, attributes=(8, 1), context=c_void_p(CONTEXT), handles={}
        )
        self.function.metadata = SimpleNamespace(shared=99, tensordesc_meta=forms)

    def bind(self, ctas, *arguments):
        function = SimpleNamespace(**vars(self.function), handle=c_void_p(len(BOUND) + 1))
        typed = zip(function.types, leaves(arguments), strict=True)
        flat = [ABSENT if kind[0] == "*" and not isinstance(leaf, Slot) else leaf for kind, (_, leaf) in typed]
        launch = cuda_driver.bind(function, ctas, flat)
        BOUND.append((self.build, [form for form, _ in launch.parameters]))
        return launch


def replace_driver(monkeypatch, refusals, stream):
    """Returns the launches of a pretended H100 on CPU tensors. Addresses are kept apart from the other parameters."""
    found, maps = record_launches(monkeypatch, "H100", DriverKernel), {}

    def encode(place, dtype, rank, address, shape, strides, box, steps, *manner):
        if refusals["encode"]:
            return refusals["encode"].pop()
        maps[place] = [address, (dtype, shape[:rank], strides[: rank - 1], box[:rank], steps[:rank], manner)]
        return 0

    def replace_address(place, address):
        maps[place][0] = address
        return 0

    def launch(config, handle, parameters, _):
        if refusals["launch"]:
            return refusals["launch"].pop()
        (build, forms), addresses, numbers = BOUND[handle - 1], [], []
        for index, form in enumerate(forms):
            values = struct.unpack(form, ctypes.string_at(parameters[index], 8)) if form else maps[parameters[index]]
            (addresses if form in ("Q", "") else numbers).append(values[0])
            numbers += values[1:]
        found.append((build, struct.unpack("7I4xQQI", ctypes.string_at(config, 52)), numbers, addresses))
        return 0

    def stores(read):
        return lambda *arguments: arguments[-1].__setitem__(0, read()) or 0

    arrays = POINTER(c_uint64), POINTER(c_uint64), POINTER(c_uint32), POINTER(c_uint32)
    functions = [
        CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(c_void_p), c_void_p)(launch),
        CFUNCTYPE(c_int, c_void_p, c_int, c_uint32, c_void_p, *arrays, *[c_int] * 4)(encode),
        CFUNCTYPE(c_int, POINTER(c_void_p))(stores(lambda: CONTEXT)),
        CFUNCTYPE(c_int, c_void_p)(lambda _: 0),
        CFUNCTYPE(c_int, c_void_p, POINTER(c_int))(stores(lambda: stream.is_capturing)),
        CFUNCTYPE(c_int, c_int, POINTER(c_void_p))(stores(lambda: stream.handle)),
    ]
    driver = SimpleNamespace(cuLaunchKernelEx=functions[0], cuTensorMapEncodeTiled=functions[1])
    driver.cuTensorMapReplaceAddress = CFUNCTYPE(c_int, c_void_p, c_void_p)(replace_address)
    driver.cuGetErrorString = lambda *_: 0
    monkeypatch.setattr(devices, "cuda_driver", lambda: driver)
    monkeypatch.setattr(cuda_driver, "current_queue", lambda _: (CONTEXT, stream.handle))
    monkeypatch.setattr(native, "driver_functions", lambda: functions)
    return found
