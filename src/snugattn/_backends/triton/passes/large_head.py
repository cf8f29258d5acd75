"""Serves heads too large for a fused tile, with `tiled`'s blocks and matmuls and our kernels for the softmax between.

PyTorch's operations alone would need half-precision scores to be as fast, and those lose the accuracy of fused
kernels. A block's rows are padded, and the kernels write zeros there. Matmuls take the padding too, and zeros for
its keys, because cuBLAS is a quarter as fast over an odd number of keys, whatever the strides (H200).
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...._core.problem import Gradients, Problem
from ...._core.symbolic import Call
from ...._hardware.devices import Device
from ...base import Plan, Saved
from ...runtime.arguments import Slot, Value
from ...runtime.instructions import Step
from ...runtime.kernel_set import KernelRole
from ...runtime.program import Program, Sized
from ...tiled.blocks import Block
from ...tiled.passes import Matmul, Scratch, Tiled
from ...tiled.products import multiply
from ..kernels.large_head_softmax import RowLengths
from ..variant import ROW_ALIGNMENT, Role
from .context import Kernels

_TENSORS: dict[KernelRole, tuple[str, ...]] = {
    Role.SOFTMAX: ("scores", "weights", "statistics"),
    Role.D_SOFTMAX: ("scores", "d_weights", "weights", "d_scores", "max_sum_delta"),
}
_WORTH_PADDING = 128  # queries in a matmul. With fewer, copying the keys costs more than it saves


def _padded(keys: int) -> int:
    return -(-keys // ROW_ALIGNMENT) * ROW_ALIGNMENT


def _pads(queries: int, keys: int) -> bool:
    return keys % ROW_ALIGNMENT != 0 and queries >= _WORTH_PADDING


def _with_padding(block: Tensor) -> Tensor:
    return block.as_strided((*block.shape[:-1], _padded(block.shape[-1])), block.stride())


def _with_zero_keys(rows: Tensor) -> Tensor:
    return pad(rows, (0, 0, 0, -rows.shape[1] % ROW_ALIGNMENT))


class LargeHead(Tiled):
    def __init__(
        self, problem: Problem, device: Device, programs: Mapping[KernelRole, Program], backward: Sized | None
    ) -> None:
        """If it is given a backward program, that runs in place of `tiled`'s blocks."""
        super().__init__(problem, device)
        self._programs, self._backward = programs, backward
        self.method += ", and our Triton softmax" + (" and backward" if backward else "")

    def remade(self) -> Call:
        return Call(LargeHead, (self.problem, self.device, self._programs, self._backward))

    def _new_block(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return like.new_empty((*shape[:-1], _padded(shape[-1])), dtype=dtype)[..., : shape[-1]]

    def _products(self, scratch: Scratch, left: Tensor, right: Tensor, scale: float) -> Tensor:
        if not _pads(left.shape[1], right.shape[1]):
            return super()._products(scratch, left, right, scale)
        block = scratch((*left.shape[:2], right.shape[1]))
        multiply(_with_padding(block), left, _with_zero_keys(right).mT, scale)
        return block

    def _sum_over_keys(self, matmul: Matmul, weights: Tensor, rows: Tensor, factor: float) -> Tensor:
        if _pads(self.problem.group * weights.shape[2], weights.shape[3]):
            weights, rows = _with_padding(weights), _with_zero_keys(rows)
        return super()._sum_over_keys(matmul, weights, rows, factor)

    def _add_over_queries(self, matmul: Matmul, total: Tensor, weights: Tensor, rows: Tensor, factor: float) -> None:
        count, keys, width = total.shape
        if _pads(rows.shape[1], keys):
            left = self._per_key_head(_with_padding(weights), count).mT
            total += matmul(total.new_empty((count, _padded(keys), width)), left, rows, factor)[:, :keys]
        else:
            super()._add_over_queries(matmul, total, weights, rows, factor)

    def _launch(self, role: Role, scores: Tensor, *others: Tensor) -> None:
        keys = scores.shape[3]
        self._programs[role].run((), scores.shape[:3].numel(), keys, _padded(keys), scores, *others)

    def _softmax(self, scores: Tensor, keep_statistics: bool) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        weights = self._new_block(scores, scores.shape, self.operand_dtype)
        found = scores.new_empty((2, *scores.shape[:3]))
        self._launch(Role.SOFTMAX, scores, weights, found)
        return weights, (found[0], found[1])

    def _softmax_gradient(
        self, saved: Saved, block: Block, scores: Tensor, d_weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        max_sum_delta = saved.statistics[(slice(None), *block.rows)].contiguous()
        weights, d_scores = (self._new_block(scores, scores.shape, self.operand_dtype) for _ in range(2))
        self._launch(Role.D_SOFTMAX, scores, d_weights, weights, d_scores, max_sum_delta)
        return weights, d_scores, max_sum_delta[2]

    def backward(self, saved: Saved) -> Gradients:
        if self._backward is not None:
            program, sizes = self._backward
            return program.run(sizes, *saved.inputs, *saved[1:5])  # type: ignore[no-any-return]
        # Each row's delta is a third statistic, which saves every block five launches.
        delta = (saved.output.float() * saved.d_output).sum(3)
        if saved.d_lse is not None:
            delta -= saved.d_lse
        return super().backward(saved._replace(statistics=torch.cat([saved.statistics, delta[None]])))


def plan(problem: Problem, device: Device, kernels: Kernels, backward: Sized | None) -> Plan:
    programs = {}
    for role in kernels.keys() & _TENSORS:
        arguments = *map(Slot, _TENSORS[role]), RowLengths(Value("keys"), Value("padded"))
        step = Step(kernels[role], Value("rows"), arguments)
        programs[role] = Program(device, ("rows", "keys", "padded", *_TENSORS[role]), [step], None)
    return LargeHead(problem, device, programs, backward)
