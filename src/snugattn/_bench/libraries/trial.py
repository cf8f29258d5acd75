"""Tries each library on a case, and admits as peers only those that are right and can be timed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._counts import stats
from .. import timing
from ..case import Attend, Case
from .discovery import Library
from .failures import Unfit, guarded


class _WithoutStockAttention(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(function, "__name__", "") == "scaled_dot_product_attention":
            raise Unfit("it hands the call to PyTorch's attention")
        return function(*arguments, **(options or {}))


def _is_timed_in_graphs(case: Case) -> bool:
    return case.query.is_cuda


def _check(case: Case, results: list[Tensor], limit: float, failure: str) -> None:
    if not all(result.isfinite().all() for result in results):
        raise Unfit(f"{failure} (not finite)")
    error = case.error(results, every_head=False)
    if error is not None and error > limit:
        raise Unfit(f"{failure} (an error of {error:.0e})")


def _try(case: Case, call: Callable[[], list[Tensor]], limit: float, in_graphs: bool) -> None:
    served = stats()
    _check(case, call(), limit, "its result is wrong")
    if stats() != served:
        raise Unfit("it hands the call to snugattn")
    with _WithoutStockAttention():
        call()
    if in_graphs and _is_timed_in_graphs(case):
        with guarded("it cannot be captured in a CUDA graph"):
            results = timing.replayed(call)
        _check(case, results, limit, "its result is wrong in a CUDA graph")


def admit(
    libraries: Sequence[Library], case: Case, mode: str, limit: float, *, in_graphs: bool = True
) -> tuple[dict[str, Attend], dict[str, str]]:
    """The peers that serve this case within the error limit, and why each that ought to does not."""
    admitted, left_out = {}, {}
    for library in libraries:
        for name, adapter in library.peers.items():
            try:
                with guarded("it raised an exception"):
                    if attend := adapter(library.module, case, mode):
                        _try(case, functools.partial(getattr(case, mode), attend), limit, in_graphs)
                        admitted[name] = attend
            except Unfit as reason:
                left_out[name] = str(reason)
    return admitted, left_out
