"""The benchmark's measurements. tests/cli has the tests of the command."""

import pytest
import torch

from snugattn._bench import contestants, measure
from snugattn._bench.workloads import Workload


@pytest.mark.parametrize("page_size", [0, 8])
def test_a_cached_row_attends_to_the_keys_of_its_reference(device, page_size):
    row = Workload("few", 3, 4, 1, 64, 16, "float32", 2, padding=True, forward_only=True, page_size=page_size)
    found = measure.race(row, torch.device(device), 1)["forward"]
    assert found["backend"]["default"] == ("tiled" if device == "cpu" else "triton")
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
