"""The portable kernels, as the runtime sees them. `hopper` extends this set, and replaces some of its passes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import torch

from ..._core.precisions import INT8
from ..._core.problem import Needs, Problem
from ..._hardware import devices
from ..._hardware.devices import Device
from .. import tiled
from ..base import Plan
from ..compiler import compile
from ..compiler.recipe import Recipe
from ..runtime import select
from ..runtime.kernel_set import KernelRole, KernelSet
from ..runtime.program import Sized
from ..runtime.self_check import Check, Run, Sample, Trial
from . import samples, signature
from .heuristics import kernel_choice, tile_choice
from .heuristics.splits import Splits, splits_of
from .passes import derivatives, large_head
from .passes.backward import Backward
from .passes.context import Kernels, LaunchContext
from .passes.forward import Decode, Forward
from .passes.fused import Fused
from .passes.large_head_backward import LargeHeadBackward
from .variant import LISTS, SOFTMAXES, Build, Role, variant_of

# As a share of the largest right value. Rounding stays several times below these, and wrong code lands far above.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 6e-2, torch.float32: 1e-4}
_INT8_TOLERANCE = 0.12  # right kernels reached 0.045 (H200)
_SCORE_FUNCTION_TOLERANCE = 0.12  # a steep function multiplies the scores' rounding
OUTPUTS, GRADIENTS = ("output", "lse"), ("query", "key", "value")


def builds_of(kernels: Kernels) -> dict[KernelRole, Build]:
    return {role: kernel.build for role, kernel in kernels.items()}


def _tolerance(result: str, problem: Problem, kernels: Kernels) -> float:
    if problem.options.precision == INT8:
        return _INT8_TOLERANCE
    if problem.options.score:
        return _SCORE_FUNCTION_TOLERANCE
    # The matmuls around a large head's softmax are PyTorch's, and may have been allowed any precision.
    dtypes = [torch.bfloat16 if Role.SOFTMAX in kernels else problem.dtype]
    if result == "bias" and problem.bias is not None:
        dtypes.append(problem.bias.dtype)
    if problem.allow_tf32:
        dtypes.append(torch.float16)
    return max(_TOLERANCES[dtype] for dtype in dtypes)


def _reference_plan(problem: Problem) -> Plan:
    return tiled.plan(problem, devices.describe(torch.device("cpu")), True, True)


class PortableKernels(KernelSet[Build]):
    method = "our fused Triton kernels"
    # The results by which each kernel is checked. Preprocessing, quantising, the block lists and a large head's P and
    # dS are seen only through the kernels that read them, which then fail with every tile.
    writes: ClassVar[Mapping[KernelRole, tuple[str, ...]]] = {
        **dict.fromkeys((Role.FORWARD, Role.DECODE, Role.COMBINE, Role.SOFTMAX), OUTPUTS),
        **dict.fromkeys((Role.BACKWARD, Role.DOUBLE_BACKWARD, Role.D_SOFTMAX, Role.D_PRODUCTS), GRADIENTS),
        Role.APPEND: ("key_cache", "value_cache"),
        Role.JVP: ("t_output", "t_lse"),
        Role.COMBINE_DKDV: ("key", "value"),
        Role.D_BIAS: ("bias",),
    }

    def selected_plan(self, problem: Problem, device: Device, to_run: bool) -> Plan:
        return select.plan(self, compile, problem, device, to_run)

    def roles(self, problem: Problem, device: Device) -> Sequence[KernelRole]:
        return kernel_choice.roles(problem, device)

    def candidates(self, role: KernelRole, problem: Problem, device: Device) -> Iterator[Build]:
        return iter(()) if role in LISTS else tile_choice.candidates(role, problem, device)

    def dependent_builds(self, roles: Sequence[KernelRole], chosen: Mapping[KernelRole, Build]) -> list[Build]:
        return tile_choice.list_builds(roles, chosen)

    def recipe(self, build: Build, device: Device | None) -> Recipe:
        return signature.recipe(build, device)

    def plan(self, problem: Problem, device: Device, kernels: Kernels) -> Plan:
        return self._plan_with(self._splits(problem, device, kernels), device, kernels, problem)

    def _splits(self, problem: Problem, device: Device, kernels: Kernels) -> Splits:
        return splits_of(problem, device, builds_of(kernels))

    def _plan_with(self, splits: Splits, device: Device, kernels: Kernels, problem: Problem) -> Plan:
        if kernels.keys() <= {*SOFTMAXES}:
            return large_head.plan(problem, device, kernels, None)
        context = LaunchContext(problem, device, splits)
        if Role.SOFTMAX in kernels:
            return large_head.plan(problem, device, kernels, self._backward(context, kernels))
        if problem.tangents:
            return derivatives.plan(context, kernels)
        forward = self._forward(context, kernels)
        backward = self._backward(context, kernels) if problem.training else None
        method = self.method + ", with int8 query-key products" * (Role.QUANTISE in kernels)
        return Fused(method, forward.results[0].strides, (forward.program(False), forward.program(True)), backward)

    def _forward(self, context: LaunchContext, kernels: Kernels) -> Forward:
        if Role.DECODE in kernels:
            return Decode(context, kernels)
        return Forward(context, kernels[Role.FORWARD], kernels)

    def _backward(self, context: LaunchContext, kernels: Kernels) -> Sized:
        return (LargeHeadBackward if Role.D_PRODUCTS in kernels else Backward)(context, kernels).program()

    def _sample(self, problem: Problem, kernels: Kernels) -> Sample:
        make = samples.cache_sample_of if problem.cache else samples.sample_of
        builds = builds_of(kernels)
        if builds.keys() <= {*SOFTMAXES}:
            problem = samples.with_narrow_heads(problem)
        else:
            builds.pop(Role.SOFTMAX, None)
        return make(problem, *samples.lengths_for([*builds.values()], variant_of(problem)))

    def trials(self, problem: Problem, device: Device, kernels: Kernels) -> Iterator[Trial[KernelRole]]:
        def run(splits: Splits, with_backward: bool) -> Run:
            return Run(functools.partial(self._plan_with, splits, device, kernels), with_backward)

        if Role.SOFTMAX in kernels and Role.D_PRODUCTS in kernels:  # the softmax needs far more keys than backward
            yield from self.trials(problem._replace(needs=Needs()), device, {Role.SOFTMAX: kernels[Role.SOFTMAX]})
        sample = self._sample(problem, kernels)
        writes = {role: self.writes[role] for role in kernels if role in self.writes}
        if GRADIENTS in writes.values():  # the verdict also holds for calls that need the other gradients
            sample = sample._replace(needs=problem.needs._replace(query=True, key=True, value=True))
        if problem.needs.learnt and Role.BACKWARD in writes:
            writes[Role.BACKWARD] += ("learnt",)
        runs = dict.fromkeys(writes, run(Splits(), problem.training))
        if Role.COMBINE_DKDV in runs:
            runs[Role.COMBINE_DKDV] = run(Splits(queries=3), True)
        if Role.COMBINE in runs:
            # Heads share a block list only if one tile has all their queries. The sample's bias differs between heads.
            has_own_bias = problem.bias and not kernels[Role.DECODE].build.variant.bias_by_row
            apart = problem.masks or problem.options.rule or has_own_bias
            group = sample.inputs.query.shape[1] // sample.inputs.key.shape[1]
            runs[Role.COMBINE] = run(Splits(packed_heads=1 if apart else group, keys=3), False)
        checks = {
            role: Check(runs[role], {result: _tolerance(result, problem, kernels) for result in results})
            for role, results in writes.items()
        }
        trial = Trial(sample, Run(_reference_plan, problem.training), checks)
        yield dataclasses.replace(trial, least_sizes=samples.least_sizes) if problem.options.has_functions else trial


PORTABLE = PortableKernels()
