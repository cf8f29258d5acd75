"""Selects a problem's kernels: for each role, the best candidate that fits the card and is known to be right.

Each candidate is compiled in turn until the compiler reports that one fits. Before a kernel first runs it is checked,
and one that fails gives way to the next candidate. Callers hold dispatch's lock.
"""

from __future__ import annotations

import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Generic

import torch

from ..._core import mask_cache, symbolic
from ..._core.problem import Problem
from ..._decision import Kernel
from ..._hardware.devices import Device
from ..base import PLEASE_REPORT, Declined, Plan, Reason
from . import forecast, self_check, verdicts
from .kernel_set import B, BuiltKernel, Compiler, KernelRole, KernelSet


class _Selection(Generic[B]):
    def __init__(self, kernel_set: KernelSet[B], compiler: Compiler, problem: Problem, device: Device) -> None:
        self.kernel_set, self.compiler, self.problem, self.device = kernel_set, compiler, problem, device

    def _first_usable(self, builds: list[B]) -> tuple[BuiltKernel[B] | None, list[Reason]]:
        """Returns the best of the builds that is usable, and why those before it are not."""
        passed_over = []
        for build in builds:
            kernel = self.compiler.kernel_for(build, self.kernel_set.recipe, self.device)
            if isinstance(kernel, Reason):
                passed_over.append(kernel)
            elif excess := kernel.excess():
                passed_over.append(Reason(f"{build.role.value} with {build.tile} needs {excess}"))
            elif kernel.digest and verdicts.recall(kernel.digest, self.device) is False:
                cause = f"{build.role.value} with {build.tile} gave wrong values in its first-use check"
                passed_over.append(Reason(cause, PLEASE_REPORT))
            else:
                return kernel, passed_over
        return None, passed_over

    def _fit_each(self, candidates: list[list[B]]) -> tuple[dict[KernelRole, BuiltKernel[B]], list[Reason]]:
        if all(self.compiler.is_ready(builds[0], self.device) for builds in candidates):
            found = list(map(self._first_usable, candidates))
        else:
            # Most of a compile is spent outside Python's lock. Up to Triton 3.6 it swaps the warning filters, and two
            # compiles at once may put back the wrong ones.
            with warnings.catch_warnings(), ThreadPoolExecutor(len(candidates)) as pool:
                found = list(pool.map(self._first_usable, candidates))
        refusals = [passed_over[-1] for kernel, passed_over in found if kernel is None]
        if refusals:
            raise Declined(*refusals)
        faults = [reason for _, passed_over in found for reason in passed_over if reason.remedy]
        return {kernel.build.role: kernel for kernel, _ in found if kernel is not None}, faults

    def fit(self) -> tuple[dict[KernelRole, BuiltKernel[B]], list[Reason]]:
        """Returns the problem's kernels, and any faults of the compiler that cost it a better tile."""
        roles = self.kernel_set.roles(self.problem, self.device)
        candidates = [list(self.kernel_set.candidates(role, self.problem, self.device)) for role in roles]
        kernels, faults = self._fit_each([builds for builds in candidates if builds])
        dependent = self.kernel_set.dependent_builds(roles, {role: kernel.build for role, kernel in kernels.items()})
        kernels |= self._fit_each([[build] for build in dependent])[0]
        return {role: kernels[role] for role in roles}, faults

    def load_and_check(self, kernels: dict[KernelRole, BuiltKernel[B]]) -> bool:
        """Makes the kernels ready to run. Returns False if the fit must be done again without one of them."""
        compiled, device = [kernel for kernel in kernels.values() if kernel.digest], self.device
        unchecked = any(verdicts.recall(kernel.digest, device) is None for kernel in compiled)
        if not unchecked and all(kernel.loaded for kernel in compiled):
            return True
        assert device.ordinal is not None
        capturing = mask_cache.capturing(torch.device("cuda", device.ordinal))
        if unchecked and capturing:
            cause = "its kernels cannot have their first-use check while a CUDA graph is captured"
            raise Declined(Reason(cause, "Make the same call once before capturing it", passing=True))
        if not self.compiler.load(compiled, capturing):
            return False
        if not unchecked:
            return True
        problem = symbolic.present_values(self.problem)
        wrong = self_check.first_wrong(self.kernel_set.trials(problem, device, kernels), device)
        for role in kernels if wrong is None else [wrong]:
            verdicts.record(kernels[role].digest, device, wrong is None)
        return wrong is None


def compile_ahead(kernel_set: KernelSet[B], compiler: Compiler, problem: Problem, device: Device) -> None:
    """Starts on the first candidates of the calls that are likely to follow this one."""
    for later in forecast.calls_after(problem):
        for role in kernel_set.roles(later, device):
            if (build := next(kernel_set.candidates(role, later, device), None)) is not None:
                compiler.compile_ahead(build, kernel_set.recipe, device)


def plan(kernel_set: KernelSet[B], compiler: Compiler, problem: Problem, device: Device, to_run: bool) -> Plan:
    """Raises `Declined` if no kernels can be had. They are loaded and checked only if the plan is to run."""
    if to_run:
        compile_ahead(kernel_set, compiler, symbolic.present_values(problem), device)
    selection = _Selection(kernel_set, compiler, problem, device)
    kernels, faults = selection.fit()
    while to_run and not selection.load_and_check(kernels):
        kernels, faults = selection.fit()
    found = kernel_set.plan(problem, device, kernels)
    found.kernels = tuple(Kernel(role.value, one.shared_bytes, str(one.build.tile)) for role, one in kernels.items())
    found.notices = (*compiler.notices(), *faults)
    return found
