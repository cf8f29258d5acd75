"""Tries the attention libraries in the examined Python, each in a child process of its own."""

import json
from collections.abc import Callable, Iterator

from ..._compat.requirements import OLDEST_TORCH, package_folders
from ..._hardware.releases import release
from .. import known_packages
from ..pasted import facts, tracebacks
from ..snapshot import Failure, Snapshot, Trial
from . import child_process
from .interpreter import Interpreter

HEAD_SIZES = (40, 64, 80, 128, 160)


def _ended_early(library: str, step: str, result: child_process.ChildResult, seconds: float) -> Trial:
    if result.code is None:
        return Trial(library, step, "hang", f"no answer within {seconds:g} s")
    said = tracebacks.failures(result.output)
    last = [line for line in result.output.splitlines() if not line.startswith(("Extension modules", " "))][-1:]
    return Trial(library, step, "crash", result.summary, said[0] if said else Failure("".join(last)[:300]))


def _try(interpreter: Interpreter, snapshot: Snapshot, library: str, seconds: float) -> Iterator[Trial]:
    """Tries a library at each head size. A failure may spoil the CUDA context, so later sizes get a new process."""
    sizes = list(HEAD_SIZES)
    while sizes:
        lent = json.dumps(package_folders())
        command = [interpreter.executable, str(child_process.SCRIPTS / "trial.py"), library, lent, *map(str, sizes)]
        result = child_process.run(command, seconds)
        step, head, last = "start", None, None
        for event in result.events:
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
        if last is None or (last.outcome == "ok" and result.code != 0):
            yield (last := _ended_early(library, "exit" if last else step, result, seconds))
        again = head is not None and last.step != "exit" and last.outcome not in ("ok", "hang")
        sizes = sizes[sizes.index(head) + 1 :] if again and head is not None else []


def run(interpreter: Interpreter, snapshot: Snapshot, seconds: float, announce: Callable[[str], object]) -> None:
    """Adds the trials to the snapshot, and the cards that torch sees if nothing else has found any."""
    if snapshot.torch is None:
        return
    runs_ours = release(snapshot.torch.version) >= release(OLDEST_TORCH)
    runs_ours &= release(snapshot.python.version) >= known_packages.OLDEST_PYTHON
    for library in (
        "torch",
        *["snugattn"] * runs_ours,
        *(x for x in known_packages.ATTENTION if x in interpreter.origins),
    ):
        announce(library)
        trials = list(_try(interpreter, snapshot, library, seconds))
        snapshot.trials += trials
        if library == "torch" and not any("head" in trial.step for trial in trials):
            return  # the others would only fail in the same way
