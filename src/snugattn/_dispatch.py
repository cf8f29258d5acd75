"""Finds the back end and the plan that serve a problem on a device, and keeps the reasons of those that decline."""

import importlib
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from ._backends import registry
from ._backends.base import Backend, Declined, Plan, Reason
from ._compat import torch_internals
from ._core import features, symbolic
from ._core.precisions import EXACT
from ._core.problem import Geometry, Needs, Options, Problem
from ._decision import Decision, Unsupported
from ._hardware import devices
from ._hardware.devices import Device

FORCE_VARIABLE = "SNUGATTN_BACKEND"
_BACKENDS: dict[str, Backend] = {
    name: importlib.import_module(f"{registry.__package__}.{entry.module}") for name, entry in registry.BACKENDS.items()
}
_STORED_FORCE, _STORED_PRETEND = map(getattr(os.environ, "encodekey", str), (FORCE_VARIABLE, devices.PRETEND_VARIABLE))
_MOST_FAMILIES = 1024
_MOST_TRACES = 64  # of a family
_MOST_GEOMETRIES = 256  # of a family. One that is forgotten costs only a replay


class Route(NamedTuple):
    """The back end and the plan that were chosen for a problem."""

    backend: str
    plan: Plan
    options: Options
    output_strides: tuple[int, ...]
    environment: tuple[object, ...]  # what `environment` returned when it was chosen
    lasting: bool  # it may be cached, since no better back end declined for a temporary reason
    precision: str  # at which the plan computes, which is exact unless the options permit less


Refusals = dict[str, list[Reason]]  # by back end


class _Choice(NamedTuple):
    backend: str
    plan: Plan
    precision: str
    declined: Refusals  # by the back ends ahead of it
    why_exact: Refusals  # of the lower precision that the problem permits


class Family:
    """The calls that differ only in their geometry: their lengths, batch size, strides, scale and dropout.

    A geometry that is not `known` replays the traces that the planners have left, and is planned only if all fail.
    """

    def __init__(self) -> None:
        self.known: dict[Hashable, Any] = {}
        self.traces: list[Callable[[Geometry], Route | None]] = []

    def replay(self, geometry: Geometry) -> Route | None:
        for trace in self.traces:
            if (found := trace(geometry)) is not None:
                return found
        return None

    def remember(self, key: Hashable, found: object) -> None:
        if len(self.known) >= _MOST_GEOMETRIES:
            self.known = {}
        self.known[key] = found


families: dict[Hashable, Family] = {}  # by all else that validation and dispatch look at
shortcuts: dict[Hashable, tuple[Any, ...]] = {}  # by the sizes of the query and key; see _front/shortcuts.py
_warned: set[str] = set()
_lock = threading.RLock()


def check_name(argument: str, backend: object) -> None:
    if backend is not None and backend not in registry.NAMES:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, registry.NAMES))}, got {backend!r}")


def environment() -> tuple[object, ...]:
    """The settings that affect dispatch. `os.environ` would take a microsecond to say that a variable is not set."""
    values = getattr(os.environ, "_data", None)
    if values is None:
        return os.environ.get(FORCE_VARIABLE), devices.pretended_name(), torch_internals.is_deterministic()
    return values.get(_STORED_FORCE), values.get(_STORED_PRETEND), torch_internals.is_deterministic()


def add_family(key: Hashable) -> Family:
    with _lock:
        if len(families) >= _MOST_FAMILIES:
            del families[next(iter(families))]
        return families.setdefault(key, Family())


def forced_name(backend: str | None) -> str | None:
    return backend or os.environ.get(FORCE_VARIABLE) or None


def _candidates(problem: Problem, device: Device, forced: str | None) -> list[str]:
    """The back ends to ask, best first."""
    if problem.tangents and forced != registry.TILED:  # forward has run, so it is too late to refuse
        return [name for name, backend in _BACKENDS.items() if "tangents" in backend.FEATURES]
    if forced:
        return [forced]
    # On other cards, the refusal of a back end for one target would only be clutter.
    return [name for name, entry in registry.BACKENDS.items() if entry.only_target in (None, device.native_target)]


def _reasons(backend: Backend, problem: Problem, used: frozenset[str], device: Device, forced: bool) -> list[Reason]:
    """Why the back end declines: first the `used` features that it does not declare, then its own reasons."""
    lacking = sorted(used - backend.FEATURES)
    causes = [*dict.fromkeys(backend.WHY_NOT[feature] for feature in lacking if feature in backend.WHY_NOT)]
    if unexplained := [feature for feature in lacking if feature not in backend.WHY_NOT]:
        causes.append(f"it takes no {', '.join(unexplained)}")
    return [*map(Reason, causes), *backend.reasons(problem, device, forced)]


def _mixed_patterns(problem: Problem, used: frozenset[str], device: Device, earlier: Iterable[str]) -> list[Reason]:
    """Why PyTorch's kernels may not draw their own dropout for a call that these back ends have declined.

    Checkpointing runs a call without gradients and again with them, and both runs must drop the same weights.
    """
    runs = [problem._replace(needs=needs) for needs in (Needs(), Needs(True, True, True), problem.needs)]
    return [
        Reason(f"its own dropout pattern differs from that of {name}, which may serve this call another time")
        for name in earlier
        if any(all(reason.passing for reason in _reasons(_BACKENDS[name], run, used, device, False)) for run in runs)
    ]


def _first_plan(
    problem: Problem, device: Device, names: list[str], forced: str | None, to_run: bool
) -> tuple[tuple[str, Plan] | None, Refusals]:
    """Returns (the first of these back ends that accepts, with its plan; why those before it decline)."""
    declined: Refusals = {}
    used = features.of_problem(problem)
    for name in names:
        backend = _BACKENDS[name]
        reasons = _reasons(backend, problem, used, device, forced == name)
        if name == registry.TORCH and problem.options.dropout and not (reasons or forced):
            reasons = _mixed_patterns(problem, used, device, declined)
        if not reasons:
            try:
                return (name, backend.plan(problem, device, forced == name, to_run)), declined
            except Declined as refusal:
                reasons = refusal.reasons
        declined[name] = reasons
    return None, declined


def _exact(problem: Problem) -> Problem:
    return problem._replace(options=problem.options._replace(precision=EXACT))


def _choose(problem: Problem, device: Device, forced: str | None, to_run: bool) -> _Choice:
    """Lower precision is a permission: if no back end takes the problem with it, all are asked again without it."""
    check_name(FORCE_VARIABLE, forced)
    if problem.empty:
        forced = registry.TILED  # there is nothing to launch, so there is nothing to refuse
    names = _candidates(problem, device, forced)
    why_exact: Refusals = {}
    if problem.options.precision != EXACT:
        able = [name for name in names if features.PRECISION in _BACKENDS[name].FEATURES]
        found, why_exact = _first_plan(problem, device, able, forced, to_run)
        if found is not None:
            return _Choice(*found, problem.options.precision, why_exact, {})
        why_exact = why_exact or {names[0]: [Reason(f"it has no {problem.options.precision} kernel")]}
    found, declined = _first_plan(_exact(problem), device, names, forced, to_run)
    if found is None:
        raise _unsupported(names[-1], device, declined[names[-1]])
    return _Choice(*found, EXACT, declined, why_exact)


def _unsupported(forced: str, device: Device, reasons: list[Reason]) -> Unsupported:
    lines = "".join(f"\n  - {reason}" for reason in reasons)
    return Unsupported(f"the {forced} back end cannot serve this call on {device.name}:{lines}")


def check_forced(problem: Problem, where: torch.device, backend: str | None) -> None:
    """Raises `Unsupported` if a back end is forced and would refuse the problem. Compiles nothing."""
    forced, device = forced_name(backend), devices.describe(where)
    check_name(FORCE_VARIABLE, forced)
    if not forced or problem.empty:
        return
    problem = _exact(problem)
    if reasons := _reasons(_BACKENDS[forced], problem, features.of_problem(problem), device, True):
        raise _unsupported(forced, device, reasons)


def warn_once(message: str, cause: str) -> None:
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(f"snugattn: {message}", RuntimeWarning, stacklevel=2)


def _warn_of_remedies(consequence: str, refusals: Refusals) -> None:
    for name, reasons in refusals.items():
        if all(reason.remedy for reason in reasons):
            causes = " ".join(f"{reason}." for reason in reasons)
            warn_once(f"{consequence}, because {name} declined: {causes}", reasons[0].remedy)


def route(problem: Problem, where: torch.device, backend: str | None) -> Route:
    """The plan for a call that is about to run. Its backward is compiled, fitted and checked as well."""
    key, geometry = (problem.family, where, backend, environment()), problem.geometry
    family = families.get(key) or add_family(key)
    found: Route | None = family.known.get(geometry)
    if found is None:
        found = family.replay(geometry) or new_route(family, problem, geometry, where, backend)
        if found.lasting:
            family.remember(geometry, found)
    return found


def new_route(family: Family, problem: Problem, geometry: Geometry, where: torch.device, backend: str | None) -> Route:
    """Runs the planners on symbols for the problem's geometry, and gives the family their trace if the route lasts."""
    trace = symbolic.Trace(geometry)
    problem = problem.with_geometry(trace.inputs)  # type: ignore[arg-type]
    with _lock:
        name, plan, precision, declined, why_exact = _choose(
            problem, devices.describe(where), forced_name(backend), True
        )
        lasting = not any(reason.passing for reasons in (*declined.values(), *why_exact.values()) for reason in reasons)
        remade: Any = plan.remade()
        found = Route(name, remade, problem.options, problem.output_strides, environment(), lasting, precision)
        replay = trace.function(found)
        for notice in plan.notices:
            warn_once(str(notice), notice.remedy)
        _warn_of_remedies(f"using the slower {name} back end", declined)
        _warn_of_remedies(f"computing exactly, although {problem.options.precision} is permitted", why_exact)
        if lasting:
            family.traces = [replay, *family.traces[: _MOST_TRACES - 1]]
    return replay(geometry)  # type: ignore[no-any-return]


def explain(problem: Problem, device: Device, backend: str | None) -> Decision:
    with _lock:
        name, plan, precision, declined, why_exact = _choose(problem, device, forced_name(backend), to_run=False)
    reasons = {other: [str(reason) for reason in reasons] for other, reasons in declined.items()}
    why = tuple(f"{other}: {reason}" for other, reasons in why_exact.items() for reason in reasons)
    return Decision(name, plan.kernels, reasons, str(device), plan.method, precision=precision, why_exact=why)
