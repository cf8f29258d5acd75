"""The rows of `check` and `report`, and how they are judged."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from snugattn._bench import checks, contestants, measure
from snugattn._bench.workloads import Workload

from support.children import run_code

PADDED = Workload("padded", 3, 2, 24, 24, 16, "float32", padding=True)


def test_a_back_end_that_ignores_padding_is_caught(monkeypatch, device):
    assert measure.verify(PADDED, torch.device(device))["ok"]
    attention = contestants.attention
    monkeypatch.setattr(contestants, "attention", lambda *tensors, **options: attention(*tensors))
    assert not measure.verify(PADDED, torch.device(device))["ok"]


class WithoutFloat64(TorchFunctionMode):
    """Makes torch's lazy device refuse float64, as Apple's does."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor) and result.device.type == "lazy" and result.dtype == torch.float64:
            raise TypeError("this device has no float64")
        return result


def check_without_float64():
    """A lazy tensor has no memory for our back ends to read, so they are given copies."""
    attention = contestants.attention

    def on_the_cpu(*tensors, mask, **options):
        mask = mask.cpu() if isinstance(mask, torch.Tensor) else mask
        return attention(*(x.cpu() for x in tensors), mask=mask, **options).to("lazy")

    contestants.attention = on_the_cpu
    with WithoutFloat64():
        with pytest.raises(TypeError, match="no float64"):
            torch.ones(1, device="lazy").double()
        for row in (PADDED._replace(batches=2, heads=1), Workload("gqa", 1, 2, 8, 8, 16, "float32", 1, causal=True)):
            found = measure.verify(row, torch.device("lazy"))
            assert 0 < found["error"] < found["error_limit"]


def test_a_device_without_float64():
    run_code("""
        import torch._lazy.ts_backend
        from bench.test_checks import check_without_float64

        torch._lazy.ts_backend.init()
        check_without_float64()
    """)


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_apples_and_intels_gpus_come_before_the_cpu(monkeypatch, kind):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(getattr(torch, kind), "is_available", lambda: True)
    assert measure.any_device().type == kind


def test_a_mac_can_check_its_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert measure.verify(PADDED, torch.device("cpu"))["ok"]


@pytest.mark.parametrize(
    ("on_gpu", "has_bfloat16", "dtypes"),
    [
        (True, True, {"float16", "bfloat16", "float32"}),
        (True, False, {"float16", "float32"}),
        (False, True, {"float32"}),
    ],
)
def test_a_report_has_the_devices_dtypes_and_every_kind_of_call(on_gpu, has_bfloat16, dtypes):
    rows = checks.for_report(on_gpu, has_bfloat16)
    assert {row.dtype for row in rows} == dtypes
    assert {row.head_size for row in rows} >= {64, 80, 128, 160}
    assert [any(row.padding for row in rows), any(row.causal and row.key_heads for row in rows)] == [True, True]
