"""Runs each attention library in the examined Python, in a child of its own."""

import importlib.util
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from ..._compat.requirements import OLDEST_TORCH
from ..._hardware.releases import release
from .. import known
from ..pasted import facts, tracebacks
from ..snapshot import Failure, Snapshot, Trial
from . import child
from .interpreter import Interpreter

HEAD_SIZES = (40, 64, 80, 128, 160)

_OLDEST_PYTHON = (3, 10)
_LENT = ("snugattn", "packaging", "platformdirs")  # pure Python, and all that attention imports besides torch


def _lent() -> str:
    specs = filter(None, map(importlib.util.find_spec, _LENT))
    return json.dumps({spec.name: str(Path(spec.origin).parent.parent) for spec in specs if spec.origin})


def _ended_early(library: str, step: str, ending: child.Ending, seconds: float) -> Trial:
    if ending.code is None:
        return Trial(library, step, "hang", f"no answer within {seconds:g} s")
    said = tracebacks.failures(ending.output)
    last = [line for line in ending.output.splitlines() if not line.startswith(("Extension modules", " "))][-1:]
    return Trial(library, step, "crash", ending.summary, said[0] if said else Failure("".join(last)[:300]))


def _try(interpreter: Interpreter, snapshot: Snapshot, library: str, seconds: float) -> Iterator[Trial]:
    """After a failure the card's state is in doubt, so the remaining head sizes get a new process."""
    sizes = list(HEAD_SIZES)
    while sizes:
        command = [interpreter.executable, str(child.SCRIPTS / "trial.py"), library, _lent(), *map(str, sizes)]
        ending = child.run(command, seconds)
        step, head, last = "start", None, None
        for event in ending.events:
            if "cards" in event and snapshot.torch is not None:
                snapshot.torch.sees_gpu = bool(event["cards"])
                snapshot.cards = snapshot.cards or [facts.card(**card) for card in event["cards"]]
            elif "step" in event:
                step, head, last = event["step"], event.get("head"), None
            elif "outcome" in event:
                failure = tracebacks.of_exception(event["traceback"]) if "traceback" in event else None
                last = Trial(library, step, event["outcome"], event.get("detail", ""), failure)
                if head is not None or len(sizes) == len(HEAD_SIZES):
                    yield last
        if last is None or (last.outcome == "ok" and ending.code != 0):
            yield (last := _ended_early(library, "exit" if last else step, ending, seconds))
        again = head is not None and last.step != "exit" and last.outcome not in ("ok", "hang")
        sizes = sizes[sizes.index(head) + 1 :] if again and head is not None else []


def run(interpreter: Interpreter, snapshot: Snapshot, seconds: float, announce: Callable[[str], object]) -> None:
    """Adds the trials to the snapshot, and the cards that torch sees if nothing else has found any."""
    if snapshot.torch is None:
        return
    runs_ours = release(snapshot.torch.version) >= release(OLDEST_TORCH)
    runs_ours &= release(snapshot.python.version) >= _OLDEST_PYTHON
    for library in ("torch", *["snugattn"] * runs_ours, *(x for x in known.ATTENTION if x in interpreter.origins)):
        announce(library)
        trials = list(_try(interpreter, snapshot, library, seconds))
        snapshot.trials += trials
        if library == "torch" and not any("head" in trial.step for trial in trials):
            return  # the others would only fail in the same way
