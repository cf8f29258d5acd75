"""Compiled kernels are found again by later processes, and a cache that cannot be trusted is left aside."""

import shutil

import pytest

from support.planning import planned
from support.versions import needs_triton

pytestmark = [pytest.mark.fit, needs_triton]

TWO_QUICK_KERNELS = "[plan('sm_86', 512, dtype, training=False) for dtype in ('float16', 'bfloat16')]"


def test_a_later_process_finds_every_kernel_whatever_it_plans_first(tmp_path):
    calls = ["plan('sm_86', 16, 'float16', 64, 64)", "plan('sm_86', 512, 'float16')"]
    first = planned(f"[{', '.join(calls)}]", TRITON_CACHE_DIR=tmp_path)
    forbid = "import triton; triton.compile = None"
    assert planned(f"[{', '.join(calls[::-1])}]", forbid, TRITON_CACHE_DIR=tmp_path) == first[::-1]


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache folder, a copy of its contents, and the plans that filled it. Its records hold absolute paths."""
    folder, copy = tmp_path_factory.mktemp("cache"), tmp_path_factory.mktemp("copy")
    plans = planned(TWO_QUICK_KERNELS, TRITON_CACHE_DIR=folder)
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    return folder, copy, plans


@pytest.mark.parametrize("trouble", ["damaged", "unwritable", "one byte of code", "short code and no index"])
def test_a_cache_that_is_of_no_use_is_ignored(filled, trouble):
    folder, copy, expected = filled
    shutil.copytree(copy, folder, dirs_exist_ok=True)
    for path in folder.rglob("*.cubin" if "code" in trouble else "*.json"):
        whole = path.read_bytes().ljust(1000)
        rest = bytes([whole[999] ^ 1]) + whole[1000:] if "byte" in trouble else b""
        path.write_bytes(whole[:999] + rest if "code" in trouble else b"{")
    if "index" in trouble:
        shutil.rmtree(folder / "snugattn")
    folder = path / "under a file" if trouble == "unwritable" else folder
    setup = "from snugattn._backends.compiler import cache_folder"
    found, notices = planned(f"[{TWO_QUICK_KERNELS}, cache_folder.notices()]", setup, TRITON_CACHE_DIR=folder)
    assert found == expected
    if trouble != "damaged":  # some releases of Triton replace a damaged record themselves
        assert ("cannot be written" if trouble == "unwritable" else "is damaged") in notices[0][0]
