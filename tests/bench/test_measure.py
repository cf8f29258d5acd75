"""The benchmark's measurements. tests/cli has the tests of the command."""

import pytest
import torch

from snugattn._bench import contestants, measure, report, timing
from snugattn._bench.case import Case
from snugattn._bench.workloads import Workload
from snugattn._hardware import devices

from support.sites import usual_backend


@pytest.mark.parametrize("page_size", [0, 8])
def test_a_cached_row_attends_to_the_keys_of_its_reference(device, page_size):
    row = Workload("few", 3, 4, 1, 64, 16, "float32", 2, padding=True, forward_only=True, page_size=page_size)
    found = measure.race(row, torch.device(device), 1)["forward"]
    assert found["backend"]["default"] == usual_backend(device)
    assert all(one["error"] < measure.ERROR_LIMITS["float32"] for one in found["contestants"].values())


def test_only_a_tf32_row_allows_tf32_and_only_while_it_runs(monkeypatch, device):
    attention, precisions = contestants.attention, set()

    def noting(*tensors, **options):
        precisions.add(torch.get_float32_matmul_precision())
        return attention(*tensors, **options)

    monkeypatch.setattr(contestants, "attention", noting)
    for tf32, precision in ((True, "high"), (False, "highest")):
        precisions.clear()
        measure.race(
            Workload("few", 1, 2, 70, 70, 16, "float32", forward_only=True, tf32=tf32), torch.device(device), 1
        )
        assert precisions == {precision}


@pytest.mark.parametrize("pattern", [{"window": 9}, {"block_size": 16}, {"documents": (2, 16)}], ids=str)
def test_stock_gets_a_sparse_pattern_as_a_full_mask(pattern):
    row = Workload("few", 1, 2, 64, 64, 16, "float32", **pattern)
    case = Case(row, torch.device("cpu"))
    assert case.error(case.training(contestants.stock), every_head=True) < measure.ERROR_LIMITS["float32"]
    race = measure.race(row, torch.device("cpu"), 1)["training"]
    ours = race["contestants"][race["backend"]["default"]]["eager_microseconds"]
    assert race["stock_ratio"] == race["stock_microseconds"] / ours


@pytest.mark.parametrize(
    ("card", "dtype", "kernels"),
    [
        ("GTX 1080 Ti", "float16", {"math", "mem_efficient"}),
        ("T4", "bfloat16", {"math"}),
        ("RTX 3060", "bfloat16", {"math", "mem_efficient", "flash"}),
    ],
)
def test_stock_has_only_the_kernels_of_a_pretended_card(monkeypatch, card, dtype, kernels):
    pretended, seen = devices.named(card)._replace(host=devices.named("H100")), set()

    def noting(query, *arguments, **options):
        names = ("math", "mem_efficient", "flash", "cudnn")
        seen.update(name for name in names if getattr(torch.backends.cuda, f"{name}_sdp_enabled")())
        return query.detach()

    monkeypatch.setattr(contestants, "devices", type("Devices", (), {"describe": lambda device: pretended}))
    monkeypatch.setattr(contestants, "stock_attention", noting)
    row = measure.race(Workload("few", 1, 2, 8, 8, 16, dtype, forward_only=True), torch.device("cpu"), 1)
    assert seen == kernels
    legend = report.bench_tables({"machine": {}, "rows": [row], "summary": measure.summary([row])}).renderables[-1]
    assert ("no flash" in legend) == ("flash" not in kernels)


@pytest.mark.gpu
def test_the_last_calls_gradients_hide_none_of_a_peak():
    x = torch.ones(1 << 16, device="cuda", requires_grad=True)

    def training():
        return torch.autograd.grad(2 * x, x, x)

    # Whether autograd's thread still holds them is a race, so it is run many times.
    assert {timing.peak_bytes(training, x.device) for _ in range(2000)} == {2 * x.nbytes}
