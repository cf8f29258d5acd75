import functools
import gc
import importlib.util
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import typer

import snugattn

from .._bench import report, workloads
from .._bench.chart import save_chart
from .._bench.jobs import catalog
from .._bench.jobs.catalog import Job, LeftOut, Way
from .._bench.report import Data
from .._bench.workloads import Workload
from .._core.precisions import EXACT, INT8
from .common import (
    BAD_USAGE,
    FAULT,
    Json,
    dtype_name,
    fail,
    precision_name,
    print_json,
    show,
    using_torch,
    with_progress,
)

_CHART_FORMATS = (".png", ".svg", ".pdf")


def _select(on_gpu: bool, patterns: list[str]) -> list[Job | Workload]:
    known: Sequence[Job | Workload] = workloads.ON_CPU
    if on_gpu:
        known = (*catalog.MAIN, *workloads.ON_GPU, *((*catalog.MORE, *workloads.MORE) if patterns else ()))
    for pattern in patterns:
        if not any(fnmatchcase(workload.name, pattern) for workload in known):
            where = "here" if on_gpu else "without a GPU"
            fail(f"no row matches {pattern!r}. The rows {where} are {', '.join(w.name for w in known)}", BAD_USAGE)
    return [w for w in known if not patterns or any(fnmatchcase(w.name, pattern) for pattern in patterns)]


def _check_chart(chart: Path) -> None:
    """Refuses a chart that could not be drawn, before the measuring takes its minutes."""
    if chart.suffix.lower() not in _CHART_FORMATS:
        fail(f"--chart must end in {', '.join(_CHART_FORMATS)}, got {chart}", BAD_USAGE)
    if not chart.parent.is_dir():
        fail(f"--chart must be in a folder that exists, got {chart}", BAD_USAGE)
    if importlib.util.find_spec("matplotlib") is None:
        fail("--chart needs matplotlib. Run: pip install matplotlib", BAD_USAGE)


@contextmanager
def switched(model: Any, way: Way | None, precision: str = EXACT) -> Iterator[None]:
    """Serves the model's attention by one way in until the block ends. None leaves it to PyTorch."""
    with ExitStack() as undo:
        if way is Way.PATCH:
            undo.enter_context(snugattn.patch_torch(precision))
        elif way is Way.ENABLE:
            undo.callback(snugattn.disable, model)
            with redirect_stderr(io.StringIO()):  # it says what it converted, each time
                snugattn.enable(model, precision)
        elif way is Way.NAME:
            undo.callback(model.set_attn_implementation, "sdpa")
            model.set_attn_implementation("snugattn")
            if precision != EXACT:  # a model that chose us by name has the patch's precision
                undo.enter_context(snugattn.patch_torch(precision))
        yield


def _int8_calls(step: Callable[[], object]) -> Data:
    """How many of a step's calls take int8, their worst error against the exact kernel, and why the others do not."""
    from .._integrations.error_meter import Meter

    meter = Meter()
    with meter.installed():
        step()
    kinds = meter.rows.values()
    return {
        "calls": sum(kind.calls for kind in kinds if not kind.why_exact),
        "worst_error": max((error for kind in kinds for error in kind.worst.values()), default=None),
        "why_exact": [*dict.fromkeys(why for kind in kinds if kind.why_exact for why in kind.why_exact.split("; "))],
    }


def _each(rows: Sequence[Any], measure: Callable[[Any], Any], loss: str = "is left out") -> list[Data]:
    """Measures each row or job in turn, and says which cannot run here."""
    import torch

    measured = []
    for row in with_progress(rows):
        try:
            measured.append(measure(row))
        except torch.OutOfMemoryError:
            typer.echo(f"{row.name} {loss}: the card ran out of memory", err=True)
        except LeftOut as reason:
            typer.echo(f"{row.name} {loss}: {reason}", err=True)
        if isinstance(row, Job):
            gc.collect()  # a model refers to itself in circles, and would count in the next one's peak
            torch.cuda.empty_cache()
    return measured


def _measure(
    patterns: list[str], with_jobs: bool, ways: list[Way], turns: int, dtype: str | None, precision: str
) -> Data:
    from .._bench import int8, measure
    from .._bench.jobs import race, steps
    from .._bench.libraries import discovery

    device = measure.best_device()
    selected = _select(device.type == "cuda", patterns)
    chosen = {job.name: job for job in selected if isinstance(job, Job) and with_jobs}
    singles = [workload for workload in selected if isinstance(workload, Workload)]
    if dtype is not None:
        singles = [workload._replace(dtype=dtype_name(dtype, tuple(measure.ERROR_LIMITS))) for workload in singles]
    if not chosen and not singles:
        fail("--no-jobs leaves nothing to time, since only jobs are selected", BAD_USAGE)
    is_int8, switch = precision == INT8, functools.partial(switched, precision=precision)
    tally, race_row = (_int8_calls, int8.race) if is_int8 else (None, measure.race)
    try:
        jobs = _each([*chosen.values()], lambda job: race.measure(job, device, switch, ways, turns, tally))
    except race.InvalidRace as error:
        fail(error, FAULT)
    libraries, left_out = discovery.for_device(device, precision) if singles else discovery.Found([], {})
    rows = _each(singles, lambda workload: race_row(workload, device, turns, libraries))
    if device.type == "cuda":
        races = {job["name"]: job["ways"] for job in jobs}
        _each(
            [chosen[name] for name in races],
            lambda job: race.add_gpu_times(steps.build(job, device), switch, races[job.name]),
            "has no GPU time",
        )
    versions = {library.name: library.version for library in libraries}
    return {
        "machine": measure.machine(device) | {"libraries": versions, "libraries_left_out": left_out},
        "precision": precision,
        "jobs": jobs,
        "job_summary": race.summary(jobs),
        "rows": rows,
        "summary": {} if is_int8 else measure.summary(rows),
    }


def bench(
    rows: Annotated[
        list[str] | None,
        typer.Argument(help="Names or patterns, such as 'job-*' or 'sd15-*'.", show_default="all but 'more-*'"),
    ] = None,
    turns: Annotated[int, typer.Option(min=1, help="Timed turns for each contestant.")] = 11,
    chart: Annotated[Path | None, typer.Option(help="Also draw the ratios into this .png, .svg or .pdf file.")] = None,
    as_json: Json = False,
    ways: Annotated[
        list[Way] | None,
        typer.Option("--way", help="How jobs reach snugattn. It may be repeated.", show_default="patch"),
    ] = None,
    no_jobs: Annotated[bool, typer.Option("--no-jobs", help="Time only single calls.")] = False,
    dtype: Annotated[
        str | None, typer.Option(help="float16, bfloat16 or float32, for single calls.", show_default="each row's own")
    ] = None,
    precision: Annotated[
        str, typer.Option(help="exact, or int8 to time 8-bit forward calls and jobs that permit them.")
    ] = EXACT,
) -> None:
    """Time whole jobs, then single calls, against PyTorch's attention.

    Single calls are also timed against flash-attn, FlashInfer and ffpa, if they are installed, or in int8 against our
    exact kernel, SageAttention and comfy-kitchen. Without a GPU there are only smaller calls, in float32.
    """
    precision = precision_name(precision)
    if chart is not None:
        if precision == INT8:
            fail("--chart cannot be joined with --precision int8", BAD_USAGE)
        _check_chart(chart)
    with using_torch():
        results = _measure(rows or [], not no_jobs, ways or [Way.PATCH], turns, dtype, precision)
    if as_json:
        print_json(results)
    else:
        show(report.machine_line(results["machine"], precision))
        if results["jobs"]:
            show(report.job_tables(results))
        if results["rows"]:
            show(report.int8_tables(results) if precision == INT8 else report.bench_tables(results))
    if not results["jobs"] and not results["rows"]:
        fail("nothing could be measured", FAULT)
    if chart is not None:
        try:
            save_chart(results, chart)
        except OSError as error:
            fail(f"could not write {chart}: {error.strerror}", FAULT)
