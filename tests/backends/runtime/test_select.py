"""Compiling side by side leaves the program as it was."""

import threading
import warnings
from types import SimpleNamespace

from snugattn._backends.runtime import select


def test_overlapping_compiles_leave_the_warning_filters_alone():
    """Each compile swaps the filters as Triton 3.6 does, and the one that began first ends first."""
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def kernel_for(build, *_):
        first = build.role == "first"
        assert first or first_began.wait(60)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            (first_began if first else second_began).set()
            assert (second_began if first else first_ended).wait(60)
        first_ended.set()
        return SimpleNamespace(build=build, digest="", excess=lambda: None)

    compiler = SimpleNamespace(is_ready=lambda *_: False, kernel_for=kernel_for)
    selection, before = select._Selection(SimpleNamespace(recipe=None), compiler, None, None), warnings.filters[:]
    kernels, _ = selection._fit_each([[SimpleNamespace(role=role)] for role in ("first", "second")])
    assert list(kernels) == ["first", "second"]
    assert warnings.filters == before
