"""The plan for windows, bottom-right causal masks, packed sequences and layouts: a call of `Whole` for each piece.

Lengths and offsets that are on a GPU cannot cut a call. The kernel reads those itself where it can, and `tiled`
serves the rest.
"""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from ..._core import mask_cache, memory_order
from ..._core.problem import Gradients, Inputs, Problem, statistics_dtype
from ..._core.symbolic import Call
from ..._hardware.devices import Device
from .. import dropout
from ..base import Plan, Reason, Saved
from ..tiled import blocks
from ..tiled.passes import Tiled
from . import pieces_band, pieces_varlen, whole
from .kernels import kernel_for
from .pieces_access import Gathered, InPlace, Tokens, access
from .pieces_cutting import Tile, TileBatch, cut, first_layout
from .whole import Whole

_FEW_QUERIES = 16
# The kernel sums a float32 head in one chain. For a wider one, that can have twice the error of a decoding matmul.
_WIDEST_FOR_3XTF32 = 128


def is_whole(p: Problem) -> bool:
    """Whether `Whole` can serve the problem's masks as they are."""
    return not (p.packed or p.cache) and first_layout(p) is None and whole.has_its_band(p)


def reasons(p: Problem, device: Device, forced: bool) -> list[Reason]:
    """Those of `Whole`, for the least that a piece holds: one query with its keys, and of a cache one sequence."""
    query = p.query._replace(shape=(1 if p.cache else p.batches, p.heads, 1, p.head_size))
    key = p.key._replace(shape=(*p.key.shape[:2], max(p.queries, p.keys), p.head_size))
    found = whole.reasons(p._replace(query=query, key=key), device, forced)
    is_wide = p.dtype == torch.float32 and p.widest_head > _WIDEST_FOR_3XTF32
    if p.cache and is_wide and device.capability >= 80 and not forced:
        found.append(Reason(f"tiled is more accurate on a float32 cache at head size {p.widest_head}"))
    if device.target == "cpu" and not forced and not p.packed and p.queries < _FEW_QUERIES:
        if p.group > 1 and p.queries > 1:
            found.append(
                Reason(f"tiled is faster for {p.queries} queries, since it reads a key once for a whole group")
            )
        elif p.cache and p.dtype == torch.bfloat16:
            found.append(Reason("tiled is faster for so few queries in bfloat16"))
    return found


def plan(p: Problem, device: Device) -> Plan:
    if is_whole(p):
        return Whole(p, device)
    return pieces_band.Banded(p, device) if device.is_nvidia and pieces_band.takes(p) else Pieces(p, device)


def _zeros(model: Tensor, shape: tuple[int, ...], dtype: torch.dtype, is_gathered: bool) -> Tokens:
    """A result for pieces to write, in the model's memory order if they can."""
    strides = memory_order.strides_like(shape, model.shape, model.stride())
    strides = memory_order.token_major_strides(shape) if is_gathered else strides
    return Tokens(model.new_empty_strided(shape, strides, dtype=dtype).zero_())


class Pieces(Plan):
    # Only a call with dropout has these; see `drawing`.
    drawn: list[tuple[Tile | TileBatch, Whole]] | None = None
    seed: Tensor | None = None

    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem, self.device = problem, device
        self.method = f"{kernel_for(device, problem.dtype).method}, on the pieces that the mask leaves"

    def remade(self) -> Call:
        return Call(Pieces, (self.problem, self.device))

    def drawing(self) -> Pieces:
        """This plan for one call with dropout. It keeps each piece's plan, or else the seed that `tiled` was given."""
        plan = copy.copy(self)
        plan.drawn = []
        return plan

    def _without_reading(self, inputs: Inputs) -> tuple[Plan, Inputs]:
        if pieces_varlen.takes(self.problem):
            return pieces_varlen.Varlen(self.problem, self.device), inputs
        if self.drawn is not None and self.seed is None:
            self.seed = dropout.draw_seed(inputs.query.device)
        return Tiled(self.problem, self.device), inputs._replace(seed=self.seed)

    def _call(
        self, piece: InPlace | Gathered, inputs: Inputs, operands: list[Tokens], dtype: torch.dtype
    ) -> tuple[Whole, Inputs]:
        """The piece as a call of its own."""
        p, (query, key, value), bias = self.problem, operands, inputs.bias
        masks = tuple(piece.masks([mask_cache.placed(mask, piece.device) for mask in inputs.masks]))
        bias = None if bias is None else bias[piece.place_in(bias)]
        own = Inputs(
            piece.rows(query).to(dtype), piece.keys(key).to(dtype), piece.keys(value).to(dtype), bias, masks=masks
        )
        options = p.options._replace(band=piece.band, blocks=(1,) * len(masks))
        return Whole(Problem.of(own, options, p.needs), self.device), own

    def forward(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
        if blocks.bounds_are_on_gpu(inputs):
            plan, inputs = self._without_reading(inputs)
            return plan.forward(inputs, keep_statistics)
        p, query, operands = self.problem, inputs.query, [*map(Tokens, inputs[:3])]
        pieces = cut(p, inputs, self.device)
        is_gathered = any(isinstance(piece, TileBatch) for piece in pieces)
        output, statistics = _zeros(query, p.output_shape, p.dtype, is_gathered), None
        if keep_statistics:  # with the row max and the row sum as two features
            statistics = _zeros(query, (*p.output_shape[:3], 2), statistics_dtype(p.dtype), is_gathered)
            statistics.tensor[..., 0] = -torch.inf
        for piece in pieces:
            plan, own = self._call(place := access(p, piece, query.device), inputs, operands, p.dtype)
            if self.drawn is not None:
                self.drawn.append((piece, plan := plan.drawing()))
            rows, found = plan.forward(own, keep_statistics)
            place.put_rows(output, rows)
            if statistics is not None and found is not None:
                place.put_rows(statistics, found.movedim(0, 3))
        return output.tensor, None if statistics is None else statistics.tensor.movedim(3, 0).contiguous()

    def backward(self, saved: Saved) -> Gradients:
        p, inputs = self.problem, saved.inputs
        if self.seed is not None or (self.drawn is None and blocks.bounds_are_on_gpu(inputs)):
            plan, inputs = self._without_reading(inputs)
            return plan.backward(saved._replace(inputs=inputs))
        pieces = [(piece, None) for piece in cut(p, inputs, self.device)] if self.drawn is None else self.drawn
        is_gathered = any(isinstance(piece, TileBatch) for piece, _ in pieces)
        wide = statistics_dtype(p.dtype)
        d_query = _zeros(inputs.query, p.query.shape, p.dtype, is_gathered) if p.needs.query else None
        d_key, d_value = (
            _zeros(x, x.shape, wide, is_gathered) if needed else None
            for x, needed in zip(inputs[1:3], p.needs[1:3], strict=True)
        )
        d_bias = None
        if inputs.bias is not None and p.needs.bias:
            is_summed = inputs.bias.shape != (*p.output_shape[:3], p.keys)
            summing = torch.promote_types(wide, inputs.bias.dtype) if is_summed else None
            d_bias = inputs.bias.new_zeros(inputs.bias.shape, dtype=summing)
        operands = [*map(Tokens, inputs[:3])]
        dtype = wide if self.device.target == "cpu" else p.dtype  # a CPU's backward is slower in bfloat16
        output, statistics, d_output = map(Tokens, (saved.output, saved.statistics.movedim(0, 3), saved.d_output))
        for piece, drawn in pieces:
            plan, own = self._call(place := access(p, piece, inputs.query.device), inputs, operands, dtype)
            results = place.rows(output), place.rows(statistics).movedim(3, 0), place.d_output(d_output)
            found = (drawn or plan).backward(Saved(own, *results, None, more_keys=saved.more_keys))
            if d_query is not None and found.query is not None:
                place.put_rows(d_query, found.query)
            for total, part in ((d_key, found.key), (d_value, found.value)):
                if total is not None and part is not None:
                    place.add_keys(total, part)
            if d_bias is not None and found.bias is not None:
                place.add_scores(d_bias, found.bias)
        totals = [None if total is None else total.tensor.to(p.dtype) for total in (d_query, d_key, d_value)]
        d_bias = None if d_bias is None or p.bias is None else d_bias.to(p.bias.dtype)
        return Gradients(totals[0], totals[1], totals[2], d_bias)

    def dropped(self, device: torch.device) -> Tensor:
        """What `tiled` needs in place of a seed to drop the weights that this call's forward dropped."""
        if self.seed is not None:
            return self.seed
        p = self.problem
        found = torch.zeros((*p.output_shape[:3], p.keys), dtype=torch.uint8, device=device)
        for piece, plan in self.drawn or ():
            access(p, piece, device).add_scores(found, plan.dropped(device))
        return found.view(torch.bool)
