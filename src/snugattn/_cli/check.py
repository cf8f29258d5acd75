from typing import Annotated

import typer

from .._bench import checks, report
from .common import FAULT, Json, dtype_name, print_json, show, using_torch, with_progress


def check(
    dtype: Annotated[
        str | None, typer.Option(help="float16, bfloat16 or float32.", show_default="float16 on a GPU, else float32")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run real models' attention shapes forward and backward here, and compare them with float64."""
    with using_torch():
        from .._bench import measure

        device = measure.any_device()
        dtype = dtype_name(dtype or ("float32" if device.type == "cpu" else "float16"), tuple(measure.ERROR_LIMITS))
        machine = measure.machine(device)
        rows = [measure.verify(workload, device) for workload in with_progress(checks.for_check(dtype))]
    wrong = sum(not row["ok"] for row in rows)
    results = {"machine": machine, "rows": rows, "ok": not wrong}
    if as_json:
        print_json(results)
    else:
        limit = f"a relative error of {rows[0]['error_limit']:g} against float64"
        verdict = f"{wrong} of {len(rows)} results exceed {limit}." if wrong else f"Every result is within {limit}."
        show(report.machine_line(machine), report.check_table(results), verdict)
    if wrong:
        raise typer.Exit(FAULT)
