"""A GPU that is not here, whose kernels record their launches and compute nothing. The host's work is all real."""

import importlib
import sys

from snugattn._backends.runtime.arguments import Slot, TmaSlot
from snugattn._core.symbolic import Call, map_leaves
from snugattn._front import native
from snugattn._hardware import devices

from .caches import forget_plans


def _described(leaf):
    if isinstance(leaf, TmaSlot):
        return Slot(leaf.name), tuple(leaf.shape), tuple(leaf.strides)
    return leaf


class RecordingKernel:
    shared_bytes, digest, loaded = 0, "", True

    def __init__(self, build, launches, *_):
        self.build, self._launches = build, launches

    def excess(self):
        return None

    def bind(self, ctas, *arguments):
        return Call(self._launches.append, ((self.build, ctas, map_leaves(arguments, _described)),))


def record_launches(monkeypatch, card, kernel_class=RecordingKernel):
    """Makes CPU tensors count as that card's. Returns a list that gains (build, CTAs, arguments) at each launch."""
    from snugattn._backends.compiler import compile, recipe, toolchain  # two of them need Triton

    with monkeypatch.context() as patch:
        if toolchain.interpreting():  # then Gluon's kernels have no cache keys, but their host code still works
            patch.setattr(recipe, "fix_keys", lambda *_: None)
        importlib.import_module("snugattn._backends.hopper.kernel_set")
    launches, device = [], devices.named(card)
    monkeypatch.setattr(devices, "describe", lambda _: device)
    monkeypatch.setattr(toolchain, "interpreting", lambda: False)
    monkeypatch.setattr(toolchain, "reasons", lambda *_: [])
    monkeypatch.setattr(compile, "is_ready", lambda *_: True)
    monkeypatch.setattr(compile, "kernel_for", lambda build, how, _: kernel_class(build, launches, how, device))
    monkeypatch.setattr(native, "module", None)
    forget_plans(monkeypatch)
    return launches


def python_calls(call):
    """The names of the Python functions that run in a call."""
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names[1:]
