"""Our portable Triton kernels. Triton is imported only once a plan is asked for."""

from typing import TYPE_CHECKING

import torch

from ..._core.precisions import INT8
from ..._core.problem import Problem
from ..._hardware import cards
from ..._hardware.devices import Device
from ..base import Plan, Reason
from ..compiler import toolchain
from . import variant
from .functions import kernel_function, lowering
from .heuristics import int8, kernel_choice

if TYPE_CHECKING:
    from .kernel_set import PortableKernels

FEATURES = variant.FEATURES
WHY_NOT: dict[str, str] = {}

_LONGEST = 1 << 28  # positions are int32, and preprocessing stores four floats for each query
_LONGEST_WITH_ALIBI = 1 << 24  # distances are float32


def _kernel_set() -> "PortableKernels":
    from .kernel_set import PORTABLE

    return PORTABLE


def _turing_reasons(problem: Problem, device: Device, forced: bool) -> list[Reason]:
    biases = [table.dtype for table in (problem.bias, problem.bias_tangent) if table is not None]
    why = None if forced else kernel_choice.why_no_faster_on_turing(problem, device)
    refusals = {
        "on Turing it takes only float16, as the tensor cores do": problem.dtype != torch.float16,
        "on Turing it takes no bias in bfloat16": torch.bfloat16 in biases,
        f"on Turing PyTorch's kernel is as fast {why}": why,
    }
    return [Reason(cause) for cause, applies in refusals.items() if applies]


def _function_reasons(problem: Problem, device: Device) -> list[Reason]:
    """Why the fused kernels cannot inline the call's score or mask function."""
    if kernel_choice.has_large_head(problem):  # `tiled`'s code applies them
        return []
    found, own = [], variant.variant_of(problem)
    for name, function in (("mask", own.rule), ("score", own.score)):
        lack = function and lowering.lowered(function)
        if function and device.target == cards.TURING and lowering.has_bfloat16(function):
            lack = "bfloat16"
        if isinstance(lack, str):
            found.append(Reason(f"the {name} function uses {lack}, which its kernels lack", f"Write it without {lack}"))
    most = kernel_function.LONGEST
    refusals = {
        f"with a function it takes sizes up to {most:,}": max(*problem.output_shape[:3], problem.keys) > most,
        "it has only gradients for a score function": bool(problem.tangents and problem.options.score),
        "it adds up a captured tensor's gradient in no fixed order": problem.deterministic and problem.needs.learnt,
    }
    return found + [Reason(cause) for cause, applies in refusals.items() if applies]


def reasons(problem: Problem, device: Device, forced: bool) -> list[Reason]:
    interpreted = toolchain.interpreting()
    length = max(problem.queries, problem.keys)
    refusals = {
        "it computes in float32, so it takes no float64": problem.dtype == torch.float64
        or (problem.bias is not None and problem.bias.dtype == torch.float64),
        f"it takes lengths up to {_LONGEST:,}, not {length:,}": length > _LONGEST,
        f"with alibi it takes lengths up to {_LONGEST_WITH_ALIBI:,}": problem.alibi and length > _LONGEST_WITH_ALIBI,
        "Triton's interpreter multiplies bfloat16 wrongly": interpreted and forced and problem.dtype == torch.bfloat16,
    }
    if problem.cache:
        refusals[f"it takes no KV cache at head size {problem.widest_head}"] = kernel_choice.has_large_head(problem)
    if problem.options.precision == INT8:
        refusals |= int8.refusals(problem, device, forced)
    if problem.tangents:
        refusals |= {
            "it takes derivatives along one direction only": len(problem.tangents) > 1,
            "it has no second derivative for a bias": problem.needs.bias,
            f"it has only gradients at head size {problem.widest_head}": kernel_choice.has_large_head(problem),
        }
    found = [Reason(cause) for cause, applies in refusals.items() if applies]
    if problem.options.has_functions and not found and (device.is_nvidia or device.is_amd or forced):
        found = _function_reasons(problem, device)
    architecture = cards.architecture_of(device.name, device.target)
    if not device.is_nvidia and not device.is_amd:
        if not (forced and interpreted and device.target == "cpu"):
            return [
                *found,
                Reason("it needs an NVIDIA or AMD GPU; on a CPU it runs only if forced, with TRITON_INTERPRET=1"),
            ]
        return found or toolchain.reasons(device, toolchain.OLDEST_INTERPRETER, _kernel_set)
    if architecture is None:
        # Compiling for a target that Triton does not know can abort the process, so it is no use trying.
        return [*found, Reason(f"it does not know {device.target}", "Upgrade snugattn")]
    if architecture.oldest_triton is None:
        lack = "this card has no tensor cores" if device.target == cards.TURING else None
        return [*found, Reason(lack or f"Triton has no tensor-core code for {device.target}")]
    if device.target == cards.TURING:
        found += _turing_reasons(problem, device, forced)
    if interpreted and (device.ordinal is None or not forced):
        found.append(Reason("TRITON_INTERPRET=1 turns Triton's compiler off", "Unset it"))
    return found or toolchain.reasons(device, architecture.oldest_triton, _kernel_set)


def plan(problem: Problem, device: Device, forced: bool, to_run: bool) -> Plan:
    return _kernel_set().selected_plan(problem, device, to_run)
