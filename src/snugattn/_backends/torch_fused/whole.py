"""The plan for a call whose band, if it has one, is top-left causal. Most such calls are one call of a fused kernel.

Masks, key lengths and a bias become one table. Where that would be large, the call is served a block at a time.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat import torch_internals
from ..._core import mask_bits, mask_cache, memory_order
from ..._core.problem import Gradients, Inputs, Problem, statistics_dtype
from ..._core.symbolic import Call
from ..._core.visibility import OPEN, Band
from ..._hardware import cards
from ..._hardware.devices import Device
from .. import tiled
from ..base import LARGEST_FUSED_HEAD, Plan, Reason, Saved
from ..tiled.passes import operand_dtype
from ..tiled.products import FEW_ROWS
from . import choice, tables
from .kernels import ALIGNMENT, INDEX_LIMIT, Dropout, FusedKernel, Settings, kernel_for, suits_a_gpu
from .tables import Block, Shifts

_GRID_LIMIT = 65535
# Above this, rounding the log-sum-exp costs more than rounding a score or the result does.
_LARGEST_LSE = {torch.float64: 32, torch.float32: 32, torch.float16: 1 << 11, torch.bfloat16: 1 << 14}
_MOST_DROPOUT = 0.999  # the kernels hold 1 / (1 - p) in half precision
# Elements of one block's table on a CPU and on a GPU, and of its scores where the bias gets a gradient from them.
_CPU_TABLE, _GPU_TABLE, _GPU_SCORES = 1 << 22, 1 << 25, 1 << 26
_KEPT_TABLE = 1 << 22  # elements of a copy that may be kept until backward
_FEWEST_FOR_TILED = 1 << 22  # scores, under which a large head's matmuls wait for the host
_TOP_LEFT = Band(right=0)


def has_its_band(p: Problem) -> bool:
    """Whether the band hides nothing, or just what a top-left causal mask does."""
    if p.ragged:
        return p.options.band in (OPEN, _TOP_LEFT)
    low, high = p.limits
    return low <= 1 - p.queries and (high == 0 or high >= p.keys - 1)


def reasons(p: Problem, device: Device, forced: bool) -> list[Reason]:
    """Why no fused kernel can serve the problem, whatever its band."""
    options = p.options
    refusals: dict[str, object] = {
        "its kernels take no gradient for the log-sum-exp": options.return_lse and p.training,
        f"its kernels need a positive scale, not {options.scale}": options.scale <= 0,
    }
    if device.is_nvidia and device.target in cards.ARCHITECTURES:
        refusals |= _gpu_refusals(p, device, forced) | (_dropout_refusals(p) if options.dropout else {})
    elif device.target == "cpu":
        refusals["its kernel for CPUs has no dropout"] = options.dropout
    else:
        refusals[f"its kernels have not been held to our tests on {device.target}"] = True
    return [Reason(cause) for cause, applies in refusals.items() if applies]


def _tiled_is_faster(p: Problem, device: Device) -> bool:
    """It is for a large head over many scores, unless its matmuls would be in a wider dtype than the kernel's."""
    if p.widest_head <= LARGEST_FUSED_HEAD or p.batches * p.heads * p.queries * p.keys < _FEWEST_FOR_TILED:
        return False
    return operand_dtype(p, device) == kernel_for(device, p.dtype).dtype


def _sums_too_long(p: Problem, device: Device) -> bool:
    """The kernel sums a float32 head in one 3xTF32 chain, whereas a plain matmul of few rows keeps partial sums."""
    is_3xtf32 = p.dtype == torch.float32 and device.capability >= 80
    return is_3xtf32 and p.widest_head > LARGEST_FUSED_HEAD and p.queries < FEW_ROWS


def _gpu_refusals(p: Problem, device: Device, forced: bool) -> dict[str, object]:
    count, width = max(p.batches, p.heads), p.widest_head
    elements = p.batches * p.heads * max(p.queries, p.keys) * (width + ALIGNMENT - 1)
    return {
        "its kernel has no float64": torch.float64 in (p.dtype, p.bias and p.bias.dtype),
        f"its kernel takes at most {_GRID_LIMIT:,} batches or heads, not {count:,}": count > _GRID_LIMIT,
        f"its kernel indexes in 32 bits, and a tensor may have {elements:,} elements": elements >= INDEX_LIMIT,
        f"tiled is faster at head size {width}, above {LARGEST_FUSED_HEAD}": (
            not forced and _tiled_is_faster(p, device)
        ),
        f"tiled is more accurate in float32 at head size {width}": _sums_too_long(p, device),
        "its kernel is deterministic only under torch.use_deterministic_algorithms(True)": (
            p.deterministic and not torch_internals.is_deterministic()
        ),
    }


def _dropout_refusals(p: Problem) -> dict[str, object]:
    """None may depend on which gradients are needed, since checkpointing repeats a call with other needs."""
    scores = p.heads * p.queries * p.keys
    return {
        "its kernels draw their own dropout, and a traced or transformed call has a seed for ours": p.seed_axes,
        "it returns no log-sum-exp beside its own dropout": p.options.return_lse,
        f"its own dropout is at most {_MOST_DROPOUT}, not {p.options.dropout}": p.options.dropout > _MOST_DROPOUT,
        f"its own dropout counts in 32 bits, and a sequence has {scores:,} scores": scores >= INDEX_LIMIT,
    }


class KernelCall(NamedTuple):
    """The arguments of one call of a kernel."""

    query: Tensor
    key: Tensor
    value: Tensor
    table: Tensor | None  # a bool mask, or what is added to the scores
    causal: bool
    scale: float


class Direct(NamedTuple):
    """A call that needs nothing but the kernel's operator, whose own autograd node can then serve backward."""

    kernel: FusedKernel
    settings: Settings
    # From the call's one mask or bias, with no expanded axis: the kernel's table, and what dO must be divided by.
    table: Callable[[Tensor], tuple[Tensor, Tensor | None]]


class Whole(Plan):
    draws: list[Dropout] | None = None  # one for each block; see `drawing`
    is_indirect = False  # `direct` has been tried in vain

    def __init__(self, problem: Problem, device: Device) -> None:
        p = self.problem = problem
        self.device, self.on_cpu = device, device.target == "cpu"
        dtype = p.dtype if p.bias is None else torch.promote_types(p.dtype, p.bias.dtype)  # a bias is never rounded
        if self.on_cpu and (p.dtype, dtype) == (torch.bfloat16, torch.float32):
            dtype = p.dtype
        self.kernel = kernel_for(device, dtype)
        self.has_a_choice = choice.has_a_choice(self.kernel, device)
        self.method = "the fused kernel that PyTorch would choose" if self.has_a_choice else self.kernel.method
        self.causal = p.options.band.right == 0 if p.ragged else p.limits[1] == 0
        self.has_table = p.bias is not None or bool(p.masks) or p.lengths
        self.biased_on_gpu = p.bias is not None and not self.on_cpu
        # The largest float16 is small enough for a float16 kernel's log-sum-exp.
        self.may_be_huge = self.biased_on_gpu and self.kernel.dtype != torch.float16

    def remade(self) -> Call:
        return Call(type(self), (self.problem, self.device))

    def drawing(self) -> Whole:
        """This plan for one call with dropout. Forward notes what the kernels drew, and backward repeats that."""
        plan = copy.copy(self)
        plan.draws = [Dropout(self.problem.options.dropout) for _ in self.blocks]
        return plan

    @functools.cached_property
    def blocks(self) -> list[Block] | list[None]:
        """[None] stands for the whole call. With dropout they do not depend on which gradients are needed."""
        p, most = self.problem, _CPU_TABLE if self.on_cpu else _GPU_TABLE
        if not self.has_table and not p.options.dropout:
            return [None]
        varies = [any(table.strides[axis] for table in (p.bias, *p.masks) if table) for axis in range(3)]
        varies = [varies[0] or p.lengths, varies[1], varies[2] or (self.causal and self.biased_on_gpu)]
        if self.biased_on_gpu and (p.needs.bias or p.options.dropout):
            varies, most = [True] * 3, _GPU_SCORES
        elif self._reads_bias_in_place():
            return [None]
        most_batches = (INDEX_LIMIT - 1) // (p.heads * p.queries * p.keys) if p.options.dropout else p.batches
        found = tables.blocks(p, tuple(varies), most, most_batches, self.causal)
        return found if len(found) > 1 else [None]

    def _reads_bias_in_place(self) -> bool:
        p, bias = self.problem, self.problem.bias
        if bias is None or p.masks or p.lengths or bias.strides[3] != 1:
            return False
        if self.on_cpu:
            return bias.dtype == statistics_dtype(self.kernel.dtype)
        usable = bias.aligned and suits_a_gpu(bias.shape, bias.strides, True)
        return usable and bias.dtype == self.kernel.dtype == torch.float16 and not self.causal

    def _unpadded(self, inputs: Inputs) -> Inputs:
        """Turns key lengths into a mask, and clears what they exclude, since a kernel would let a NaN there through."""
        if inputs.lengths is None:
            return inputs
        query, key, value = inputs[:3]
        lengths = mask_cache.placed(inputs.lengths, query.device)
        real = torch.arange(self.problem.keys, device=query.device).view(-1, 1) < lengths.view(-1, 1, 1, 1)
        if not inputs.lengths.is_cpu or inputs.lengths.min() <= 0:
            query = torch.where(real[:, :, :1], query, 0.0)
        key, value = torch.where(real, key, 0.0), torch.where(real, value, 0.0)
        return inputs._replace(query=query, key=key, value=value, lengths=None, masks=(*inputs.masks, real.mT))

    def _call(self, inputs: Inputs, block: Block | None) -> KernelCall:
        p, (query, key, value, bias), causal = self.problem, inputs[:4], self.causal
        if block is not None:
            query, key, value = query[block.rows], key[block.columns(p.group)], value[block.columns(p.group)]
        if not self.has_table:
            return KernelCall(query, key, value, None, causal, p.options.scale)
        first, keys = 0 if block is None else block.queries.start, key.shape[2]
        masks = [tables.share(mask_cache.placed(mask, query.device), block, keys) for mask in inputs.masks]
        # Beside a bias, the kernel's own causal mask would hide a row's largest one, and leave its gradient unwritten.
        if causal and (first or self.biased_on_gpu):
            masks, causal = [*masks, tables.causal_mask(first, query.shape[2], keys, query.device)], False
        if bias is not None:
            bias = tables.share(bias, block, keys)
        table = tables.joined(bias.to(self.kernel.dtype) if bias is not None and self.may_be_huge else bias, masks)
        return KernelCall(query, key, value, table, causal, p.options.scale)

    def _kernel(self, call: KernelCall) -> FusedKernel:
        p = self.problem
        if not self.has_a_choice:
            return self.kernel
        if p.options.dropout:
            return choice.with_dropout(self.kernel, p, self.has_table, self.causal)
        return choice.as_pytorch_would(self.kernel, self.device, [*call[:3]], call.table, call.causal, p.training)

    def _draws(self) -> list[Dropout] | list[None]:
        assert (self.draws is None) == (not self.problem.options.dropout)
        return self.draws or [None] * len(self.blocks)

    def direct(self, inputs: Inputs) -> Direct | None:
        """How calls with these layouts can go straight to the kernel, or None if they need more."""
        p = self.problem
        plain = len(inputs.masks) + (p.bias is not None) <= 1 and not (p.lengths or p.options.return_lse)
        if not plain or self.blocks[0] or (self.causal and self.biased_on_gpu) or self.kernel.needs_mending(p.keys):
            return None
        if p.training and not all(map(self._suits_the_node, (inputs.bias, *inputs.masks))):
            return None
        if p.training and self.kernel.operands_factor(p.dtype, p.options.scale) != 1:
            return None
        kernel = self.kernel if p.needs.bias else self._kernel(self._call(inputs, None))
        if not kernel.takes_as_they_are(*inputs[:3]):
            return None
        keys, may_be_huge, training = p.keys, self.may_be_huge, p.training

        def table(given: Tensor) -> tuple[Tensor, Tensor | None]:
            if not may_be_huge:
                return kernel.conformed_mask(given, keys), None
            if not training:
                return kernel.conformed_mask(tables.tamed(given.to(kernel.dtype)), keys), None
            shifted, shifts = Shifts.of(given.to(kernel.dtype))
            return kernel.conformed_mask(shifted, keys), shifts.ties(keys, kernel.dtype).pow_(shifts.huge).unsqueeze(3)

        return Direct(kernel, Settings(self.causal, p.options.scale, Dropout(p.options.dropout), training), table)

    def _suits_the_node(self, table: Tensor | None) -> bool:
        """Whether the kernel's autograd node may have this table. It keeps any copy of it, so that must be small."""
        if table is None:
            return True
        compact = memory_order.compact(table)
        if table.dtype is mask_bits.DTYPE or (self.problem.needs.bias and (self.on_cpu or compact is not table)):
            return False
        return compact.numel() <= _KEPT_TABLE or self._reads_bias_in_place()

    def forward(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
        p, inputs, draws = self.problem, self._unpadded(inputs), self._draws()
        if self.blocks[0] is None:
            output, statistics = self._attend(self._call(inputs, None), draws[0], keep_statistics)
            return output if output.dtype is p.dtype else output.to(p.dtype), statistics
        output = inputs.query.new_empty_strided(p.output_shape, p.output_strides)
        statistics = output.new_empty((2, *output.shape[:3]), dtype=statistics_dtype(p.dtype))
        for block, draw in zip(self.blocks, draws, strict=True):
            assert block is not None
            output[block.rows], found = self._attend(self._call(inputs, block), draw, keep_statistics)
            if found is not None:
                statistics[(slice(None), *block.rows)] = found
        return output, statistics if keep_statistics else None

    def _attend(self, call: KernelCall, draw: Dropout | None, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
        kernel, table, shifts = self._kernel(call), call.table, None
        if table is not None and self.may_be_huge:
            table, shifts = Shifts.of(table) if keep_statistics else (tables.tamed(table), None)
        output, lse = kernel.forward(*call[:3], table, call.causal, call.scale, draw, keep_statistics)
        if not keep_statistics:
            return output, None
        if shifts is not None:
            return output, shifts.statistics(lse, call.key.shape[2])
        statistics = lse.new_ones((2, *lse.shape), dtype=statistics_dtype(self.problem.dtype))
        row_max = statistics[0].copy_(lse)
        # The kernels give 0 for a row with no key. Only this plan's backward follows its own dropout, and wants that.
        if table is not None and draw is None and not (self.on_cpu and lse.all()):
            row_max.masked_fill_(tables.blind_rows(table, call.causal, lse.shape[2]), -torch.inf)
        return output, statistics

    def is_too_coarse(self, lse: Tensor) -> bool:
        """Whether weights that are rebuilt from this log-sum-exp would be too far off. A GPU's is not read."""
        return self.on_cpu and not lse.abs().max().item() <= _LARGEST_LSE[self.problem.dtype]

    def _needs_tiled(self, saved: Saved) -> bool:
        if not self.on_cpu:
            return saved.more_keys and self.may_be_huge  # a row's largest bias may be among the other keys
        is_narrower = saved.statistics.itemsize < self.kernel.dtype.itemsize  # under a float64 bias
        return self.problem.needs.bias or is_narrower or self.is_too_coarse(tables.finite_lse(*saved.statistics))

    def backward(self, saved: Saved) -> Gradients:
        p, statistics = self.problem, saved.statistics
        if self._needs_tiled(saved):
            return tiled.plan(p, self.device, True, True).backward(saved)
        inputs, draws = self._unpadded(saved.inputs), self._draws()
        if self.blocks[0] is None:
            found = self._differentiate(self._call(inputs, None), draws[0], saved.d_output, saved.output, statistics)
            if p.needs.bias:
                found = *found[:3], _summed(found[3], inputs.bias.shape)  # type: ignore[union-attr]
        else:
            found = self._over_blocks(saved._replace(inputs=inputs))
        pairs = zip(found, saved.inputs, strict=False)
        return Gradients(*[x if x.dtype is given.dtype else x.to(given.dtype) for x, given in pairs])  # type: ignore[union-attr]

    def _differentiate(
        self, call: KernelCall, draw: Dropout | None, d_output: Tensor, output: Tensor, statistics: Tensor
    ) -> tuple[Tensor, ...]:
        for_bias, table = self.problem.needs.bias, call.table
        kernel = self.kernel if for_bias else self._kernel(call)
        if table is not None and self.may_be_huge:
            table, shifts = Shifts.of(table)
            d_output, lse = shifts.for_backward(d_output.to(kernel.dtype), statistics)
        else:
            lse = statistics[1].log().add_(statistics[0]) if table is None else tables.finite_lse(*statistics)
        return kernel.backward(d_output, *call[:3], table, call.causal, call.scale, output, lse, draw, for_bias)

    def _over_blocks(self, saved: Saved) -> tuple[Tensor, ...]:
        p, inputs, wide = self.problem, saved.inputs, saved.statistics.dtype
        blocks = [block for block in self.blocks if block]
        shares_keys = any(block.queries.start for block in blocks)
        d_query = memory_order.empty_like(inputs.query)
        d_key, d_value = (
            x.new_zeros(x.shape, dtype=wide) if shares_keys else memory_order.empty_like(x) for x in inputs[1:3]
        )
        d_bias = None
        if inputs.bias is not None and p.needs.bias:
            is_summed = inputs.bias.shape != (*p.output_shape[:3], p.keys)
            d_bias = inputs.bias.new_zeros(inputs.bias.shape, dtype=wide if is_summed else None)
        for block, draw in zip(blocks, self._draws(), strict=True):
            rows, columns = block.rows, block.columns(p.group)
            results = saved.d_output[rows], saved.output[rows], saved.statistics[(slice(None), *rows)]
            d_query[rows], *found = self._differentiate(self._call(inputs, block), draw, *results)
            for total, part in zip((d_key[columns], d_value[columns]), found, strict=False):
                (total.add_ if shares_keys else total.copy_)(part)
            if d_bias is not None:
                total = d_bias[block.place_in(d_bias)]
                total.add_(_summed(found[2], total.shape))
        return (d_query, d_key, d_value) if d_bias is None else (d_query, d_key, d_value, d_bias)

    def dropped(self, device: torch.device) -> Tensor:
        """True for each weight that this call's forward dropped, (B, H, Lq, Lk), read back from the kernel's backward.

        With every weight at 1 and rows of an identity for dO, dV is those rows of the pattern.
        """
        p, width = self.problem, LARGEST_FUSED_HEAD // 2
        found = torch.ones((*p.output_shape[:3], p.keys), dtype=torch.bool, device=device)
        for block, draw in zip(self.blocks, self._draws(), strict=True):
            part = found if block is None else found[block]
            rows, columns = (part.new_zeros((*part.shape[:2], n, width), dtype=p.dtype) for n in part.shape[2:])
            lse = rows.new_zeros(part.shape[:3], dtype=torch.float32)
            call = KernelCall(rows, columns, columns, None, False, 1.0)
            for first in range(0, part.shape[2], width):
                d_output = torch.zeros_like(rows)
                d_output.diagonal(-first, 2, 3).fill_(1.0)
                d_value = self._kernel(call).backward(d_output, *call, rows, lse, draw)[2]
                part[:, :, first : first + width] = d_value.mT[:, :, : part.shape[2] - first] == 0
        return found


def _summed(d_scores: Tensor, shape: torch.Size) -> Tensor:
    """The gradient of a bias of this shape."""
    axes = [axis for axis in range(4) if shape[axis] != d_scores.shape[axis]]
    return d_scores.sum(axes, keepdim=True, dtype=torch.float32) if axes else d_scores
