"""One workload's forward in int8, beside our exact kernel and other 8-bit libraries, as the data of `--json`."""

import functools
import statistics
from collections.abc import Sequence

import torch

from .._backends import registry
from .._core.precisions import INT8
from .._decision import Decision, Unsupported
from . import contestants, timing
from .case import Case
from .jobs.catalog import LeftOut
from .libraries import trial
from .libraries.discovery import Library
from .measure import Data, describe
from .workloads import Workload

# A peer with a larger relative L2 error computes something else. 8-bit weights and values cost a few percent.
_ERROR_LIMIT = 0.2


def _int8_backend(case: Case, default: Decision, exact: str) -> str:
    """The best back end that has an int8 kernel for this case, whether or not default dispatch would take it."""
    if default.precision == INT8:
        return default.backend
    reasons: list[str] = []
    for name in dict.fromkeys([exact, registry.TRITON] if case.query.is_cuda else [exact]):
        try:
            decision = contestants.in_int8(case, name)
        except Unsupported:
            continue
        if decision.precision == INT8:
            return name
        reasons += decision.why_exact
    raise LeftOut(f"int8 cannot serve it ({'; '.join(reasons or default.why_exact)})")


def _race(case: Case, turns: int, libraries: Sequence[Library]) -> Data:
    device = case.query.device
    default, usual = contestants.in_int8(case, None), contestants.served_by(case, "forward")
    exact = contestants.own_backend(case, "forward", usual)
    backend = _int8_backend(case, default, exact)
    own = {"int8": contestants.ours(backend, INT8), "exact": contestants.ours(None if exact == usual else exact)}
    # A kernel that fails its first-use check leaves the call exact, which `explain` cannot foresee.
    if torch.equal(case.forward(own["int8"])[0], case.forward(contestants.ours(backend))[0]):
        raise LeftOut(f"the {backend} back end computed it exactly, although it was asked for int8")
    peers, left_out = trial.admit(libraries, case, "forward", _ERROR_LIMIT, in_graphs=False)
    calls = {name: functools.partial(case.forward, attend) for name, attend in (own | peers).items()}
    errors = {name: case.error(call(), every_head=False) for name, call in calls.items()}
    laps = timing.sustained_laps(calls, device, turns)
    times = {name: statistics.median(found) for name, found in laps.items()}
    fastest = min(peers, key=times.__getitem__, default=None)
    return {
        "backend": {"int8": backend, "exact": exact},
        "by_default": {"backend": default.backend, "precision": default.precision, "why_exact": default.why_exact},
        "exact_ratio": times["exact"] / times["int8"],
        "fastest_peer": fastest,
        "peer_ratio": times[fastest] / times["int8"] if fastest else None,
        "left_out": left_out,
        "contestants": {
            name: {
                "microseconds": times[name],
                "laps": laps[name],
                "peak_bytes": timing.peak_bytes(call, device),
                "error": errors[name],
            }
            for name, call in calls.items()
        },
    }


def race(workload: Workload, device: torch.device, turns: int, libraries: Sequence[Library] = ()) -> Data:
    """Measures one workload, or raises `LeftOut` if int8 cannot serve it.

    It stays on the default stream, so that a peer which launches there whatever stream is current runs in order.
    """
    if workload.derivative or workload.page_size is not None:
        raise LeftOut(f"a call {'that needs a derivative' if workload.derivative else 'on a KV cache'} is exact")
    return describe(workload) | {"forward": _race(Case(workload, device), turns, libraries)}
