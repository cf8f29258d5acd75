"""The first-use check: runs compiled kernels on a small call and compares them with a reference in float64.

Compilers do miscompile, so no kernel serves a user's call on a card before it has passed there.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._core.kv_cache import CacheInputs
from ..._core.problem import Direction, Inputs, Needs, Options, Problem
from ..._hardware.devices import Device
from ..base import Plan, Point, Saved

_Role = TypeVar("_Role")


class Sample(NamedTuple):
    """A whole call, on the CPU, with the incoming gradients for its backward."""

    inputs: Inputs | CacheInputs
    directions: tuple[Direction, ...]
    d_output: Tensor
    d_lse: Tensor | None
    options: Options
    needs: Needs

    def converted(self, convert: Callable[[Tensor], Tensor]) -> Sample:
        def each(tensors: Iterable[Tensor | None]) -> list[Any]:
            return [None if tensor is None else convert(tensor) for tensor in tensors]

        directions = tuple(Direction(*each(direction)) for direction in self.directions)
        d_output, d_lse = each((self.d_output, self.d_lse))
        return Sample(self.inputs.of(each(self.inputs.flat())), directions, d_output, d_lse, self.options, self.needs)

    def in_float64(self) -> Sample:
        """A function's own tensors keep their dtypes, on which its comparisons may depend."""
        wide = self.converted(lambda x: x.double() if x.is_floating_point() else x)
        if isinstance(self.inputs, Inputs) and isinstance(wide.inputs, Inputs):
            return wide._replace(inputs=wide.inputs._replace(captured=self.inputs.captured))
        return wide


class Run(NamedTuple):
    """One way to serve a sample."""

    plan_for: Callable[[Problem], Plan]
    with_backward: bool


class Check(NamedTuple):
    """The run that exercises one kernel, and the results that the kernel writes.

    Results are named "output", "lse", "t_output", "t_lse", "key_cache", "value_cache", or as in `Gradients`. Each
    has its tolerance, as a share of the largest right value.
    """

    run: Run
    tolerances: Mapping[str, float]


@dataclass(frozen=True)
class Trial(Generic[_Role]):
    sample: Sample
    reference: Run  # gets the sample in float64, on the CPU
    checks: Mapping[_Role, Check]  # in the order in which the kernels run, since each reads what earlier ones wrote
    # From the right results, what counts as each one's largest value if that is less. One with infinity is not checked.
    least_sizes: Callable[[Mapping[str, Tensor]], Mapping[str, float]] = lambda right: {}


def _results(sample: Sample, run: Run) -> dict[str, Tensor]:
    inputs: Any = sample.inputs
    directions, cached = sample.directions, isinstance(inputs, CacheInputs)
    problem = inputs.problem(sample.options) if cached else Problem.of(inputs, sample.options, sample.needs)
    plan = run.plan_for(problem.along(directions))
    output, statistics = plan.forward(inputs, True)
    assert statistics is not None
    found = {"output": output, **({"key_cache": inputs.key, "value_cache": inputs.value} if cached else {})}
    if directions:
        found["t_output"], found["t_lse"] = plan.tangent(Point(inputs, output, statistics, directions))
    if run.with_backward:
        found |= plan.backward(Saved(inputs, output, statistics, sample.d_output, sample.d_lse, directions))._asdict()
    found = {name: tensor.cpu().double() for name, tensor in found.items() if tensor is not None}
    row_max, row_sum = statistics.cpu().double()
    return found | {"lse": (row_max + row_sum.log()).nan_to_num(nan=torch.nan, neginf=0.0)}


def _first_wrong(trials: Iterable[Trial[_Role]], where: torch.device) -> _Role | None:
    for trial in trials:
        right = _results(trial.sample.in_float64(), trial.reference)
        least = trial.least_sizes(right)
        results_of = functools.cache(functools.partial(_results, trial.sample.converted(lambda x: x.to(where))))
        for role, (run, tolerances) in trial.checks.items():
            for name, tolerance in tolerances.items():
                error = (results_of(run)[name] - right[name]).abs().max()
                size = right[name].abs().max().clamp(min=least.get(name, 0.0))
                if least.get(name) != math.inf and not error <= tolerance * size:  # which NaN fails too
                    return role
    return None


def first_wrong(trials: Iterable[Trial[_Role]], device: Device) -> _Role | None:
    """Returns the role of the first kernel whose results are wrong, or None if all are right.

    The trials are made and run in a thread of their own, out of reach of the caller's autocast, dispatch modes and
    default device.
    """
    where = torch.device("cpu") if device.ordinal is None else torch.device("cuda", device.ordinal)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_first_wrong, trials, where).result()
