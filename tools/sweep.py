"""Times the portable kernels' tiles on this card, and writes a table from which its own choices can be made.

    python tools/sweep.py "sd15-*" flux --out my-card.md

Every candidate must fit the card, pass the first-use check and agree with float64 on the row itself before it is timed.
Those steps run in processes of their own, because a miscompiled tile can crash or hang one.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from snugattn import masks
from snugattn._backends.base import LARGEST_FUSED_HEAD, Declined, Saved
from snugattn._backends.runtime.kernel_set import KernelRole
from snugattn._backends.triton.kernel_set import PortableKernels
from snugattn._backends.triton.variant import Build, Role, Tile
from snugattn._bench import measure, report, timing, workloads
from snugattn._bench.case import Case
from snugattn._core.problem import Needs, Problem
from snugattn._front import api
from snugattn._hardware import cards, devices
from snugattn._hardware.devices import Device

ROWS = {w.name: w for w in workloads.DENSE if w.head_size <= LARGEST_FUSED_HEAD and not (w.dropout or w.forward_only)}
SECONDS_FOR_ONE = 180


class Candidate(NamedTuple):
    row: str
    role: str
    tile: Tile | None  # None for the one that is chosen today


def tiles_for(role: str, row: str) -> Iterator[Tile]:
    one_loop = ROWS[row].keys <= 128
    for (queries, warps), keys in itertools.product(((64, 4), (128, 4), (128, 8)), (32, 64)):
        if role == "FORWARD":
            yield from (Tile(queries, keys, warps, stages, one_loop=one_loop) for stages in (2, 3))
        else:
            yield from (Tile(queries, keys, warps, 2, (step, 16 * warps), one_loop) for step in (16, 32, 64))


def candidates(rows: Sequence[str], most: int | None) -> list[Candidate]:
    pairs = itertools.product(rows, ("FORWARD", "BACKWARD"))
    return [Candidate(row, role, tile) for row, role in pairs for tile in [None, *tiles_for(role, row)][:most]]


class OneTile(PortableKernels):
    def __init__(self, candidate: Candidate) -> None:
        self.candidate = candidate

    def candidates(self, role: KernelRole, problem: Problem, device: Device) -> Iterator[Build]:
        builds = super().candidates(role, problem, device)
        if role.name != self.candidate.role or self.candidate.tile is None:
            return builds
        return iter([next(builds)._replace(tile=self.candidate.tile)])


@cache
def case_of(row: str) -> Case:
    device = measure.best_device()
    on_turing = devices.describe(device).target == cards.TURING  # where our kernels take no other dtype
    return Case(ROWS[row]._replace(dtype="float16") if on_turing else ROWS[row], device)


def prepare(candidate: Candidate) -> tuple[Callable[[], list[torch.Tensor]], str]:
    """Returns (a call that runs its pass and returns what `Case.error` takes, its kernel in words)."""
    case = case_of(candidate.row)
    tensors = [None if x is None else x.detach() for x in (case.query, case.key, case.value, case.bias)]
    mask = masks.Causal() if case.workload.causal else case.mask
    inputs, options = api.normalise(*tensors[:3], mask=mask, bias=tensors[3])
    problem = Problem.of(inputs, options, Needs(*[candidate.role == "BACKWARD"] * 3))
    plan = OneTile(candidate).selected_plan(problem, devices.describe(case.query.device), True)
    kernel = next((kernel for kernel in plan.kernels if kernel.name == Role[candidate.role].value), None)
    if kernel is None:
        raise Declined
    words = f"{kernel._tile}; {kernel.shared_bytes:,} bytes"
    if candidate.role == "FORWARD":
        return lambda: [plan.forward(inputs, False)[0]], words
    saved = Saved(inputs, *plan.forward(inputs, True), case.d_output, None)
    return lambda: [saved.output, *plan.backward(saved)[:3]], words


def verdict(candidate: Candidate) -> str:
    try:
        error = case_of(candidate.row).error(prepare(candidate)[0](), every_head=False)
    except Declined as refusal:
        return "; ".join(reason.cause for reason in refusal.reasons) or "other kernels serve this row"
    return "right" if error <= measure.ERROR_LIMITS[case_of(candidate.row).workload.dtype] else f"wrong, by {error:.0e}"


def verdicts_apart(command: Sequence[str], numbers: Sequence[int], seconds: float) -> dict[int, str]:
    """Collects the verdict that the command prints for each number. If it dies or stalls, another takes up the rest."""
    found: dict[int, str] = {}
    while left := [number for number in numbers if number not in found]:
        with subprocess.Popen([*command, *map(str, left)], stdout=subprocess.PIPE, text=True) as child:
            for number in left:
                watch = threading.Timer(seconds, child.kill)
                watch.start()
                line = next((line for line in child.stdout if line.startswith('{"verdict"')), None)
                watch.cancel()
                found[number] = "crashed or hung" if line is None else json.loads(line)["verdict"]
                if line is None:
                    break
            child.kill()
    return found


def table(group: list[tuple[Candidate, str]], turns: int) -> Iterator[str]:
    """The lines of the table of one row's candidates for one pass, fastest first."""
    ready = {candidate: prepare(candidate) for candidate, found in group if found == "right"}
    calls = {candidate: call for candidate, (call, _) in ready.items()}
    for call in calls.values():
        call()
    times = timing.gpu_times(calls, measure.best_device(), turns)
    first = group[0][0]
    yield f"\n## {first.row} ({ROWS[first.row].shape}, {case_of(first.row).workload.dtype}), {first.role.lower()}\n"
    yield "| Tile | Microseconds | Verdict |\n|---|---|---|"
    for candidate in sorted(times, key=times.get):
        yield f"| {ready[candidate][1]} | {times[candidate]:.1f} | {'right' if candidate.tile else 'right; in use'} |"
    yield from (f"| {one.tile or 'in use'} | | {found} |" for one, found in group if found != "right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=["*"], help="names or patterns of the benchmark's rows")
    parser.add_argument("--out", type=Path, default=Path("tiles.md"))
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 4), help="processes that compile at once")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--most", type=int, help="candidates for each row and pass")
    parser.add_argument("--verify", type=int, nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for pattern in arguments.rows:
        if not any(fnmatchcase(row, pattern) for row in ROWS):
            parser.error(f"no row matches {pattern!r}. The rows are {', '.join(ROWS)}")
    if not arguments.out.parent.is_dir():
        parser.error(f"--out must be in a folder that exists, got {arguments.out}")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    chosen = candidates([row for row in ROWS if any(fnmatchcase(row, p) for p in arguments.rows)], arguments.most)
    if arguments.verify:
        for number in arguments.verify:
            print(json.dumps({"verdict": verdict(chosen[number])}), flush=True)
        return

    verify = partial(verdicts_apart, [sys.executable, *sys.argv, "--verify"], seconds=SECONDS_FOR_ONE)
    shares = [range(job, len(chosen), arguments.jobs) for job in range(arguments.jobs)]
    print(f"Compiling and verifying {len(chosen)} candidates", file=sys.stderr)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        found = {number: words for part in pool.map(verify, shares) for number, words in part.items()}
    device = measure.best_device()
    with timing.side_stream(device), arguments.out.open("w", encoding="utf-8") as out:
        print(f"# {report.machine_line(measure.machine(device))}", file=out)
        for _, group in itertools.groupby(enumerate(chosen), key=lambda pair: pair[1][:2]):
            print(
                *table([(one, found[number]) for number, one in group], arguments.turns), sep="\n", file=out, flush=True
            )
    print(f"Wrote {arguments.out}", file=sys.stderr)


if __name__ == "__main__":
    main()
