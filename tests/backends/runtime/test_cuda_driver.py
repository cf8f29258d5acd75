"""What reaches NVIDIA's driver from a generated program, seen through a stand-in for the driver."""

import ctypes
import struct
from types import SimpleNamespace
from unittest.mock import Mock

import torch

from snugattn._backends.runtime import cuda_driver
from snugattn._backends.runtime.arguments import Slot, TmaSlot, strides_of
from snugattn._backends.runtime.instructions import Conform, Step
from snugattn._backends.runtime.program import Program
from snugattn._core import symbolic
from snugattn._hardware import devices

TYPES = ["tensordesc<fp16[1, 1, 64, 8]>", "*fp32", "i32", "fp32", "i64"]
FORMATS = "iiiiqqqqQifq"  # of the parameters after the tensor map


def test_each_launch_has_its_own_addresses_and_sizes(monkeypatch):
    launches, encoded = [], []

    def launch(memory, handle, parameters, extra):
        values = [
            struct.unpack(x, ctypes.string_at(parameters[1 + i], struct.calcsize(x))) for i, x in enumerate(FORMATS)
        ]
        launches.append((struct.unpack_from("7I4xQ", memory), *(value for (value,) in values)))
        return 0

    def encode(place, dtype, rank, address, shape, strides, box, *_):
        encoded.append((address.value, [*shape], [*strides], [*box]))
        return 0

    driver = Mock(
        cuLaunchKernelEx=launch, cuTensorMapEncodeTiled=encode, cuTensorMapReplaceAddress=Mock(return_value=0)
    )
    monkeypatch.setattr(devices, "cuda_driver", lambda: driver)
    monkeypatch.setattr(cuda_driver, "current_queue", lambda _: (0, 1234))
    form = {"block_size": [1, 1, 64, 8], "elem_size": 2, "swizzle": 0}
    metadata = SimpleNamespace(shared=99, tensordesc_meta=[form])
    function = SimpleNamespace(metadata=metadata, types=TYPES, threads=128, attributes=(0, 0), handle=None, handles={})
    kernel = SimpleNamespace(bind=lambda ctas, *arguments: cuda_driver.bind(function, ctas, arguments))
    trace = symbolic.Trace([(5,)])
    ((rows,),) = trace.inputs
    arguments = TmaSlot("query", (1, 2, rows, 8), strides_of("query")), Slot("sums", rows), rows * 3, 0.5, 7
    instructions = [Conform("query", torch.float16, 8), Step(kernel, rows + 1, arguments)]
    program = Program(devices.describe(torch.device("cpu")), ("query", "sums"), instructions, None)
    sizes, sums = trace.function(program.sizes), torch.empty(99)
    queries = [torch.empty(1, rows, 2, 8, dtype=torch.float16).transpose(1, 2) for rows in (5, 9, 9)]
    for query in queries:
        rows = query.shape[2]
        program.run(sizes([(rows,)]), query, sums)
        config = rows + 1, 1, 1, 128, 1, 1, 99, 1234
        assert launches[-1] == (config, *query.shape, *query.stride(), sums[rows:].data_ptr(), rows * 3, 0.5, 7)
    assert encoded == [
        (x.data_ptr(), [8, x.shape[2], 2, 1], [32, 16, 32 * x.shape[2]], [8, 64, 1, 1]) for x in queries[:2]
    ]
    assert driver.cuTensorMapReplaceAddress.call_args.args[1].value == queries[2].data_ptr()
