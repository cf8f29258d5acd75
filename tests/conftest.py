import dataclasses
import gc
import os
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from torch.nn.attention import SDPBackend, sdpa_kernel

HAS_GPU = torch.cuda.is_available()

# Triton reads this once, on import. So a process either interprets or compiles, and the fit tier uses children.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for its children

pytest.register_assert_rewrite("support")

from snugattn._compat import torch_internals  # noqa: E402
from snugattn._front import native  # noqa: E402

from support import int8, other_devices  # noqa: E402
from support.sites import SITES  # noqa: E402
from support.versions import HAS_KERNELS  # noqa: E402

# torch lists its factory functions once, at the first use of a default device. If that were while transformers loads a
# model, the list would hold its stand-in for `torch.linspace`, and the real one would ignore that device.
with torch.device("cpu"):
    torch.empty(0)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever of our modules are imported, so a seed alone would not fix a case.
providers.is_local_module_file = lambda _: False


def pytest_addoption(parser):
    parser.addoption("--soak", type=int, default=0, metavar="CALLS", help="how many calls tests/soak makes")
    parser.addoption("--whole-fit", action="store_true", help="compile every case of the fit tier for every target")


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--soak"):
        reports = [report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, ())]
        tallies = [Counter(dict(report.user_properties).get("soak")) for report in reports]
        terminalreporter.section("soak")
        for name, count in sorted(sum(tallies, Counter()).items()):
            terminalreporter.line(f"{count:>7,} {name}")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("fit"))  # the longest first, so no worker ends alone
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    gc.freeze()  # the libraries' millions of objects would be scanned in every full collection


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """It patches Triton's language anew at each call of a helper, which is 40% of its time. Once a launch is enough.

    It also works out whether each integer operation overflowed, and then ignores the answer.
    """
    if HAS_GPU or not HAS_KERNELS:
        yield
        return
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, set()
    launch = interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as monkeypatch:
        builder = interpreter.interpreter_builder
        monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield


@pytest.fixture(autouse=True, scope="session")
def native_module_from_the_start():
    """On a GPU the C++ module serves all that it can from the first test on, unless its variable turns it off."""
    if HAS_GPU and os.environ.get(native.SWITCH_VARIABLE) != "0":
        native.load()


@pytest.fixture(autouse=True)
def seeded_and_poisoned(monkeypatch):
    """In deterministic mode torch fills every fresh buffer with NaN, so an element that nobody wrote shows.

    That is all that is wanted of it, so snugattn is told of the mode only when a test turns it on strictly.
    """
    enabled = torch.are_deterministic_algorithms_enabled
    monkeypatch.setattr(
        torch_internals,
        "is_deterministic",
        lambda: enabled() and not torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    monkeypatch.delenv("SNUGATTN_BACKEND", raising=False)
    if native.module is not None:
        native.module.forget()  # the last test may have left it plans of its own
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    if HAS_GPU and torch.cuda.memory_reserved() > 1 << 30:  # or the workers that share a GPU hoard all its memory
        torch.cuda.empty_cache()


@pytest.fixture
def without_native(monkeypatch):
    """Python makes every launch. tests/front/test_native.py has the C++ module's counterparts of such tests."""
    monkeypatch.setenv(native.SWITCH_VARIABLE, "0")
    monkeypatch.setattr(native, "module", None)


@pytest.fixture(params=SITES)
def site(request):
    """Each back end on each device. Tensors are made on that device unless a test says otherwise."""
    with torch.device(request.param.device):
        yield request.param


@pytest.fixture(params=[one for one in SITES if one.values[0].backend in ("tiled", "triton")])
def own_site(request):
    """Those that take every option, and have passes for the other derivatives."""
    with torch.device(request.param.device):
        yield request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def precisions(monkeypatch):
    """`tiled` plays a back end with an int8 kernel. It gives the precision of each call that `run()` makes."""
    return int8.play(monkeypatch)


@pytest.fixture
def apple(monkeypatch):
    """The CPU plays a device on which neither we nor PyTorch have a fused kernel."""
    other_devices.play(monkeypatch)
    with sdpa_kernel(SDPBackend.MATH):
        yield
