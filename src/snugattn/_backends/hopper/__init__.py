"""Our Gluon kernels for sm_90, for the half-precision calls that take most of a model's attention time."""

import torch

from ..._core import features
from ..._core.precisions import INT8
from ..._core.problem import Problem
from ..._hardware import releases
from ..._hardware.devices import Device
from .. import triton
from ..base import Declined, Plan, Reason
from ..compiler import toolchain
from ..triton.heuristics import int8
from ..triton.heuristics.kernel_choice import suits_large_head_backward
from ..triton.variant import Access, variant_of
from .heuristics import kernel_choice
from .roles import HopperRole

FEATURES = features.MASKS | {"bias", "softcap", "sinks", "return_lse", "deterministic", features.PRECISION}
WHY_NOT: dict[str, str] = {}

_HEADS, _WIDE_HEADS = range(40, 257, 8), range(264, 513, 8)


def _refusals(problem: Problem, has_the_features: bool) -> dict[str, bool]:
    options, sizes = problem.options, sorted({problem.head_size, problem.value_size})
    half = problem.dtype in (torch.float16, torch.bfloat16)
    variant, wide = variant_of(problem), all(size in _WIDE_HEADS for size in sizes)
    tables = [kind for kind in (*variant.masks, variant.bias) if kind is not None and kind.block == 1]
    return {
        f"it takes float16 and bfloat16, not {str(problem.dtype).removeprefix('torch.')}": not half,
        f"it takes heads of 40 to 256, or of 264 to 512, in steps of 8, not {' and '.join(map(str, sizes))}": not (
            wide or all(size in _HEADS for size in sizes)
        ),
        "it takes no bool mask or bias but one contiguous row for all queries": any(
            kind.access is not Access.ONE_ROW for kind in tables
        ),
        "it takes no bool mask, layout or bias at a head above 256": wide and bool(variant.masks or variant.bias),
        "it takes no call to train at a head above 256 but a plain, causal or windowed one": (
            wide and half and problem.training and not suits_large_head_backward(problem)
        ),
        "it takes no layout with a bias or other masks, or with blocks that are no multiple of 128": (
            max(options.blocks, default=1) > 1 and not kernel_choice.takes_layout(problem)
        ),
        f"it needs a positive scale between 2^-60 and 2^60, not {options.scale}": (
            half and has_the_features and not variant.folded and variant.bias is None
        ),
    }


def _version_reasons() -> list[Reason]:
    import triton as library

    if releases.knows_gluon(library.__version__):
        return []
    known = " to ".join(map(releases.dotted, releases.GLUON_TRITONS))
    return [Reason(f"it knows the Gluon of Triton {known}, not of {library.__version__}")]


def reasons(problem: Problem, device: Device, forced: bool) -> list[Reason]:
    if device.native_target != "sm_90":
        return [Reason("it needs an sm_90 GPU, such as an H100")]
    has_the_features = features.of_problem(problem) <= FEATURES
    found = [Reason(cause) for cause, applies in _refusals(problem, has_the_features).items() if applies]
    if problem.options.precision == INT8:
        found += [Reason(cause) for cause, applies in int8.why_none(problem).items() if applies]
        if not (found or forced or kernel_choice.int8_pays(problem, device)):
            return [Reason("int8 would be no faster here")]
    if toolchain.interpreting():
        found.append(Reason("Triton's interpreter does not run Gluon"))
    if found or not has_the_features:
        return found
    if not any(isinstance(role, HopperRole) for role in kernel_choice.roles(problem, device, forced)):
        return [Reason("triton is as fast at these sizes")]
    # Without their remedies: `triton` has the same trouble, and gives the one warning. It is asked as if it were
    # forced, since its own int8 kernel need not be fast enough.
    return [Reason(reason.cause) for reason in triton.reasons(problem, device, True)] or _version_reasons()


def plan(problem: Problem, device: Device, forced: bool, to_run: bool) -> Plan:
    try:
        from .kernel_set import HopperKernels
    except Exception as error:  # a build of Triton may lack Gluon, or differ from its release
        raise Declined(Reason(f"its kernels do not load ({toolchain.summary(error)})")) from error
    return HopperKernels(forced).selected_plan(problem, device, to_run)
