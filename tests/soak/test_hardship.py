"""What a long-running job meets: too little memory, and caches that others fill or damage."""

import json

import pytest
import torch

from support.children import finish, run_code, start
from support.sites import GPU_BACKENDS, ON_TURING, Site, operands

pytestmark = pytest.mark.gpu

TRAINING = """
import json, warnings, torch, snugattn
from support.sites import Site, operands
with warnings.catch_warnings(record=True) as caught, torch.device("cuda"):
    warnings.simplefilter("always")
    for _ in range(2):
        Site("cuda", None).check(*operands(1, 2, 800, 800, 64, torch.float16))
ours = [str(warning.message) for warning in caught if "snugattn" in str(warning.message)]
print(json.dumps([sorted(snugattn.stats()), ours]))
"""


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_eight_processes_share_a_cold_cache_that_is_then_damaged(tmp_path):
    folders = {"TRITON_CACHE_DIR": tmp_path / "triton", "XDG_CACHE_HOME": tmp_path / "ours"}

    def together(count):
        return [json.loads(finish(child)[0]) for child in [start("-c", TRAINING, **folders) for _ in range(count)]]

    found = together(8)
    backends = found[0][0]
    assert backends in (["hopper"], ["triton"])
    assert found == [[backends, []]] * 8
    for damaged in ("*.cubin", "*"):
        for path in filter(lambda path: path.is_file(), tmp_path.rglob(damaged)):
            cut_short(path)
        ((served, warnings),) = together(1)
        assert served == backends
        # Some releases of Triton replace an entry themselves if its record is damaged too.
        # Turing's code is assembled anew from the PTX.
        mended = damaged == "*" or ON_TURING
        assert ["is damaged" in warning for warning in warnings] in ([[True], []] if mended else [[True]])


def run_out_of_memory(backend):
    """The limit rises until the call fits, so it is met at every allocation on the way, in forward and in backward."""
    with torch.device("cuda"):
        site, inputs = Site("cuda", backend), operands(8, 16, 500, 500, 104, torch.float16)
        total, failures = torch.cuda.mem_get_info()[1], 0
        for spare in range(0, 1 << 32, 4 << 20):
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)
            try:
                found = site.run(*inputs, d_output=inputs[0])
                break
            except torch.OutOfMemoryError:
                failures += 1
        torch.cuda.set_per_process_memory_fraction(1.0)
        assert failures >= 4, failures
        torch.testing.assert_close(found, site.check(*inputs, d_output=inputs[0]), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_call_is_right_after_running_out_of_memory(backend):
    """In a fresh process. Here the allocator may hold partly used segments, whose free room no limit takes away."""
    run_code(f"import runpy; runpy.run_path({__file__!r})['run_out_of_memory']({backend!r})")


@pytest.mark.parametrize("refusals", [1, 2])
def test_a_launch_that_finds_no_memory_is_tried_once_more(monkeypatch, without_native, refusals):
    from snugattn._hardware.devices import cuda_driver

    with torch.device("cuda"):
        site, inputs = Site("cuda", "triton"), operands(1, 2, 70, 70, 64, torch.float16)
        expected, launch, statuses = site.check(*inputs, needs=[]), cuda_driver().cuLaunchKernelEx, [2] * refusals
        monkeypatch.setattr(cuda_driver(), "cuLaunchKernelEx", lambda *x: statuses.pop() if statuses else launch(*x))
        if refusals == 2:
            with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
                site.run(*inputs, needs=[])
        assert torch.equal(site.run(*inputs, needs=[])["output"], expected["output"])
        assert statuses == []
