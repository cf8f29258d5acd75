"""The Gluon kernels, as the runtime sees them. A pass that they do not take is left to the portable kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from ..._core.problem import Inputs, Needs, Problem
from ..._hardware.devices import Device
from ..compiler.recipe import Recipe
from ..runtime.kernel_set import KernelRole
from ..runtime.program import Sized
from ..runtime.self_check import Sample, Trial
from ..triton import samples
from ..triton.heuristics.splits import Splits
from ..triton.kernel_set import GRADIENTS, OUTPUTS, PortableKernels, builds_of
from ..triton.passes.context import Kernels, LaunchContext
from ..triton.passes.forward import Forward
from ..triton.variant import FORWARD_PASS, QUANTISING, Build, Role, variant_of
from . import signature
from .heuristics import kernel_choice, schedules, tile_choice
from .passes import HopperBackward, HopperForward
from .roles import FORWARDS, HopperRole

_TABLE_READERS = {HopperRole.QUERY_TABLE: FORWARDS, HopperRole.KEY_TABLE: (HopperRole.BACKWARD,)}


class HopperKernels(PortableKernels):
    method = "our Gluon kernels for Hopper"
    writes: ClassVar[Mapping[KernelRole, tuple[str, ...]]] = {
        **PortableKernels.writes,
        **dict.fromkeys(FORWARDS, OUTPUTS),
        HopperRole.BACKWARD: GRADIENTS,
    }

    def __init__(self, forced: bool) -> None:
        self.forced = forced

    def roles(self, problem: Problem, device: Device) -> Sequence[KernelRole]:
        return kernel_choice.roles(problem, device, self.forced)

    def candidates(self, role: KernelRole, problem: Problem, device: Device) -> Iterator[Build]:
        if role in _TABLE_READERS:
            return iter(())
        if isinstance(role, HopperRole):
            return iter([tile_choice.build_of(role, problem, device.sm_count)])
        builds = super().candidates(role, problem, device)
        return iter([tile_choice.quantising_build(next(builds), problem)]) if role in QUANTISING else builds

    def dependent_builds(self, roles: Sequence[KernelRole], chosen: Mapping[KernelRole, Build]) -> list[Build]:
        tables = [
            tile_choice.table_build(role, chosen[reader])
            for role, readers in _TABLE_READERS.items()
            for reader in readers
            if role in roles and reader in chosen
        ]
        if HopperRole.FORWARD in chosen:  # it reads the same block lists as the portable forward does
            chosen = {**chosen, Role.FORWARD: chosen[HopperRole.FORWARD]}
        return tables + super().dependent_builds(roles, chosen)

    def recipe(self, build: Build, device: Device | None) -> Recipe:
        return signature.recipe(build) if isinstance(build.role, HopperRole) else super().recipe(build, device)

    def _splits(self, problem: Problem, device: Device, kernels: Kernels) -> Splits:
        splits, own = super()._splits(problem, device, kernels), kernels.get(HopperRole.BACKWARD)
        return splits if own is None else schedules.backward_splits(splits, problem, device, own.build)

    def _forward(self, context: LaunchContext, kernels: Kernels) -> Forward:
        own = next((kernels[role] for role in FORWARDS if role in kernels), None)
        return super()._forward(context, kernels) if own is None else HopperForward(context, own, kernels)

    def _backward(self, context: LaunchContext, kernels: Kernels) -> Sized:
        if HopperRole.BACKWARD in kernels:
            return HopperBackward(context, kernels).program()
        return super()._backward(context, kernels)

    def _sample(self, problem: Problem, kernels: Kernels) -> Sample:
        builds = builds_of(kernels)
        queries, keys = samples.lengths_for([*builds.values()], variant_of(problem))
        forward = next((builds[role] for role in FORWARDS if role in builds), None)
        backward = builds.get(HopperRole.BACKWARD)
        if backward is not None and backward.variant.one_key_tile:
            keys = backward.tile.keys - 21
        sample = samples.sample_of(problem, queries, keys)
        assert isinstance(sample.inputs, Inputs)
        if backward is not None and problem.group > 1 and sample.inputs.bias is not None:
            sample.inputs.bias[:, 1:] = sample.inputs.bias[:, :1]  # a GQA group shares its key row
        if forward is not None and not problem.training:
            # In one head, the tile that forward takes last gets scores far above the rest, to raise the row max.
            query, key = sample.inputs.query, sample.inputs.key
            query[:, 0, :, 0], query[:, 1, :, 0], key[..., 0] = 0, 8, 0
            key[:, :, : forward.tile.keys, 0] = key.shape[3] ** 0.5
        return sample

    def trials(self, problem: Problem, device: Device, kernels: Kernels) -> Iterator[Trial[KernelRole]]:
        if problem.training:  # forward also gets a sample of its own, since backward's lacks high scores or many keys
            forward: Kernels = {
                role: kernel
                for role, kernel in kernels.items()
                if role in (*FORWARD_PASS, HopperRole.QUERY_TABLE, *FORWARDS)
            }
            yield from super().trials(problem._replace(needs=Needs()), device, forward)
        yield from super().trials(problem, device, kernels)
