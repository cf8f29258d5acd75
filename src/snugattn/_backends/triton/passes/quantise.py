"""The launches that prepare the keys and values for an int8 forward, and their buffers."""

from __future__ import annotations

import torch

from ...runtime import operands
from ...runtime.arguments import Slot
from ...runtime.instructions import Buffer, Step, float32_buffer
from ..heuristics import int8
from ..heuristics.sizes import cdiv
from ..kernels.common.int8 import RECORD_SIZE, Quantised
from ..variant import INT8_FEATURES, INT8_KEY_PADDING, Role, pieces
from .context import Kernels, LaunchContext, view


def _dense(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Buffer:
    return Buffer(name, shape, operands.dense_strides(shape), dtype)


class QuantisePass:
    def __init__(self, context: LaunchContext, kernels: Kernels) -> None:
        p, quantise = context.problem, kernels[Role.QUANTISE]
        width, splits = sum(pieces(p.head_size, INT8_FEATURES)), context.splits.quantising
        rows = p.batches, p.key_heads, cdiv(p.keys, INT8_KEY_PADDING) * INT8_KEY_PADDING
        self.keys = _dense("int8_keys", (*rows, width), torch.int8)
        values = (
            _dense("half_values", (*rows, p.value_size), torch.float16) if quantise.build.variant.half_values else None
        )
        heads = int8.summaries(p)
        summaries = float32_buffer("summaries", heads * (splits + 1) * RECORD_SIZE.value)
        scales = float32_buffer("key_scales", *rows, 2)
        self.buffers = Quantised(
            Slot(self.keys.name),
            Slot(scales.name),
            0 if values is None else Slot(values.name),
            Slot(summaries.name),
            splits,
        )
        arguments = view("key"), view("value"), self.buffers, context.sizes
        makes = summaries, scales, self.keys, *filter(None, [values])
        self.steps = (
            Step(kernels[Role.SUMMARISE], heads * splits, arguments, makes),
            Step(quantise, heads * splits, arguments),
        )
