"""The rows of `snugattn check` and `snugattn report`. They are sized for a 3 GB card. This module imports no torch."""

from .workloads import DENSE, Workload

_BENCHMARK = {workload.name: workload for workload in DENSE}
# Every head size in SD 1.5, SDXL and their VAE, for one image. Then head 128, padding, and a causal call with GQA.
ROWS = (
    *(workload._replace(batches=1) for workload in DENSE[:6]),
    *(_BENCHMARK[name]._replace(batches=1) for name in ("sdxl-self-1024", "sdxl-cross-1024", "vae-512px")),
    _BENCHMARK["flux"]._replace(name="flux-512px", heads=12, queries=1536, keys=1536),
    _BENCHMARK["bert-padding"]._replace(batches=4),
    _BENCHMARK["llama-causal"]._replace(batches=1, heads=16, key_heads=4, queries=1024, keys=1024),
)

_LEFT_OUT_OF_A_REPORT = ("sd15-cross-1024", "sd15-cross-256", "sdxl-cross-1024")  # their head sizes have other rows
_REPORTED_IN = {"sd15-self-1024": "float32", "flux-512px": "bfloat16", "vae-512px": "bfloat16"}
_LONGEST_ON_A_CPU = 2048


def for_check(dtype: str) -> list[Workload]:
    return [row._replace(dtype=dtype) for row in ROWS]


def for_report(on_gpu: bool, has_bfloat16: bool) -> list[Workload]:
    """On a GPU, rows in each dtype that it has, and mostly in float16. On a CPU, the shorter rows in float32."""
    rows = [row for row in for_check("float16" if on_gpu else "float32") if row.name not in _LEFT_OUT_OF_A_REPORT]
    if not on_gpu:
        return [row for row in rows if row.queries <= _LONGEST_ON_A_CPU]
    dtypes = {name: dtype for name, dtype in _REPORTED_IN.items() if has_bfloat16 or dtype != "bfloat16"}
    return [row._replace(dtype=dtypes.get(row.name, row.dtype)) for row in rows]
