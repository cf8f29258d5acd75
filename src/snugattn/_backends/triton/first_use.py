"""Runs compiled kernels on a small problem and compares them with `tiled` in float64, because compilers miscompile."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ... import _devices
from ..._devices import Device
from ..._problem import Inputs, Problem
from .. import tiled
from ..base import WIDEST_FUSED_HEAD, Plan, Saved
from .launch import Launcher
from .program import Program
from .variant import ROW_ALIGNMENT, Access, Role, TableKind, variant_of
from .wide import Wide

# Of the largest right value. Rounding stays several times below these, and wrong code lands far above.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 6e-2, torch.float32: 1e-4}
_BATCHES = 2
_WIDE_HEAD = WIDEST_FUSED_HEAD + 8
_CPU = torch.device("cpu")
_WRITES = {
    Role.FORWARD: ("output", "lse"),
    Role.BACKWARD: ("query", "key", "value"),
    Role.SUM: ("key", "value"),
    Role.D_BIAS: ("bias",),
    Role.SOFTMAX: ("output", "lse"),
    Role.D_SOFTMAX: ("query", "key", "value"),
}


def _lengths(programs: Mapping[Role, Program]) -> tuple[int, int]:
    """Long enough to fill every pipeline and reach every kind of tile, with ragged ends."""
    tiles = [program.build.tile for program in programs.values()]
    tiles += [tile.of_key_pass() for tile in tiles if tile.key_pass]
    aligned = any(program.build.variant.aligned_keys for program in programs.values())
    queries = max(tile.queries * (tile.stages + 1) for tile in tiles) + 7
    return queries, max(tile.keys * (tile.stages + 1) for tile in tiles) + (ROW_ALIGNMENT if aligned else 11)


def _sample(problem: Problem, programs: Mapping[Role, Program]) -> tuple[Inputs, Tensor, Tensor]:
    """(inputs, d_output, d_lse) that the same kernels serve, on the CPU."""
    # Never the same values twice, or a kernel that writes nothing could find the last answer in reused memory.
    generator = torch.Generator().manual_seed(secrets.randbits(63))
    variant = variant_of(problem)
    queries, keys = _lengths(programs)
    if Role.SOFTMAX in programs:  # they do not depend on the head, and their rows are long
        variant = variant._replace(
            head_size=min(variant.head_size, _WIDE_HEAD), value_size=min(variant.value_size, _WIDE_HEAD)
        )
    key_heads = 1 if variant.grouped else 2

    def normal(*shape: int, dtype: torch.dtype = problem.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=_CPU).to(dtype)

    def table(kind: TableKind | None) -> Tensor | None:
        if kind is None:
            return None
        rows = 1 if kind.access is Access.ONE_ROW else queries
        values = normal(1, 2, keys, rows).mT if kind.access is Access.SCATTERED else normal(1, 2, rows, keys)
        return values > -0.5 if kind.dtype == torch.bool else values.to(kind.dtype)

    inputs = Inputs(
        normal(_BATCHES, 2, queries, variant.head_size),
        normal(_BATCHES, key_heads, keys, variant.head_size),
        normal(_BATCHES, key_heads, keys, variant.value_size),
        table(variant.bias),
        table(variant.mask),
        normal(2, dtype=torch.float32).view(torch.int32) if variant.dropout else None,
    )
    return inputs, normal(_BATCHES, 2, queries, variant.value_size), normal(_BATCHES, 2, queries, dtype=torch.float32)


def _results(plan: Plan, inputs: Inputs, d_output: Tensor, d_lse: Tensor | None, training: bool) -> dict[str, Tensor]:
    output, statistics = plan.forward(inputs, True)
    assert statistics is not None
    found = {"output": output}
    if training:
        found |= plan.backward(Saved(inputs, output, statistics, d_output, d_lse))._asdict()
    found = {name: tensor.cpu().double() for name, tensor in found.items() if tensor is not None}
    peak, total = statistics.cpu().double()
    return found | {"lse": (peak + total.log()).nan_to_num(nan=torch.nan, neginf=0.0)}


def _check(problem: Problem, device: Device, programs: Mapping[Role, Program]) -> dict[Role, bool]:
    inputs, d_output, d_lse = _sample(problem, programs)
    options = problem.options._replace(
        scale=inputs.query.shape[3] ** -0.5,
        causal=problem.options.causal and "top_left",
        dropout=0.25 if problem.options.dropout else 0.0,
    )
    needs = problem.needs
    if Role.BACKWARD in programs or Role.D_SOFTMAX in programs:
        needs = needs._replace(query=True, key=True, value=True)
    lse_gradient = d_lse if options.return_lse else None

    exact = Inputs._make(x.double() if x is not None and x.is_floating_point() else x for x in inputs)
    reference = tiled.plan(Problem.of(exact, options, needs), _devices.describe(_CPU), True)
    right = _results(reference, exact, d_output.double(), lse_gradient, problem.training)

    where = _CPU if device.ordinal is None else torch.device("cuda", device.ordinal)
    moved = Inputs._make(x if x is None else x.to(where) for x in inputs)
    small = Problem.of(moved, options, needs)
    gradients = (d_output.to(where), None if lse_gradient is None else lse_gradient.to(where))

    def agrees(found: dict[str, Tensor], name: str) -> bool:
        # The products around a softmax kernel are PyTorch's, and may have been allowed any precision.
        dtypes = [torch.bfloat16 if Role.SOFTMAX in programs else problem.dtype]
        if name == "bias" and problem.bias is not None:
            dtypes.append(problem.bias.dtype)
        tolerance = max(_TOLERANCES[dtype] for dtype in dtypes)
        return bool((found[name] - right[name]).abs().max() <= tolerance * right[name].abs().max())

    plan = Wide(small, device, programs) if Role.SOFTMAX in programs else Launcher(small, programs, 1)
    found = _results(plan, moved, *gradients, problem.training)
    outcomes = {}
    for role in (role for role in _WRITES if role in programs):
        split = _results(Launcher(small, programs, 3), moved, *gradients, True) if role is Role.SUM else None
        outcomes[role] = all(agrees(split or found, name) for name in _WRITES[role])
        if not outcomes[role]:
            return outcomes  # later kernels read what this one wrote
    # The row terms are seen only through the gradients. If they are at fault, no tile of those kernels will pass.
    return dict.fromkeys(programs, True)


def check(problem: Problem, device: Device, programs: Mapping[Role, Program]) -> dict[Role, bool]:
    """Whether each kernel is right, up to the first that is not.

    It runs in a thread of its own, out of reach of the caller's autocast, dispatch modes and default device.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_check, problem, device, programs).result()
