"""`snugattn run` as a real process: arguments, counts of calls, and Pythons that it must leave alone."""

import importlib
import json
import os
import re
import sys

import pytest

from snugattn._backends import registry
from snugattn._compat.import_hook import when_imported
from snugattn._launch import call_counts

from support.children import TESTS, finish, start
from support.launching import NOTHING, run, write
from support.sites import ON_HOPPER, ON_TURING


@pytest.fixture
def script(tmp_path):
    return lambda source, name="script.py": write(tmp_path / name, source)


@pytest.mark.parametrize("form", ["script", "module", "program"])
def test_arguments_and_the_exit_code_pass_through(script, tmp_path, form):
    path = script("import json, sys; print(json.dumps([__name__, 'torch' in sys.modules, *sys.argv[1:]])); sys.exit(7)")
    arguments = ["--help", "-m", "two words", "--", "", "--json", "-x=1"]
    first = {"script": [path], "module": ["-m", "script"], "program": ["--", sys.executable, path]}[form]
    output, errors = finish(run(*first, *arguments, PYTHONPATH=tmp_path), 7)
    assert json.loads(output) == ["__main__", False, *arguments]
    assert errors.startswith(NOTHING)


def test_calls_that_are_left_to_pytorch_are_counted_apart(script):
    path = script("""
    import pytest, torch, xformers.ops, support.other_devices

    support.other_devices.play(pytest.MonkeyPatch())
    xformers.ops.memory_efficient_attention(*torch.randn(3, 1, 8, 2, 8))
    for length in (8, 200):
        torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, length, 8))
    """)
    errors = finish(run("--compare", path))[1]
    assert "the first call went to PyTorch's own attention" in errors
    assert "calls served: tiled 1; left to PyTorch, since we have no kernel for this device: 2\n" in errors
    assert "not compared: 1 call left to PyTorch" in errors


def test_every_process_is_served_and_counted_however_it_ends(script):
    path = script("""
    import multiprocessing, os, subprocess, sys
    from snugattn import masks  # torch arrives in the middle of one of our own imports
    import torch

    torch.set_num_threads(1)
    x = torch.ones(1, 2, 4, 8, dtype=torch.float64)

    def attend():
        torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    attend()
    if sys.argv[1:]:
        import xformers.ops
        xformers.ops.memory_efficient_attention(x, x, x)
        os._exit(0)
    subprocess.run([sys.executable, __file__, "child"], check=True)
    if os.name == "posix":
        forked = multiprocessing.get_context("fork").Process(target=attend)
        forked.start()
        forked.join()
    attend()
    """)
    _, errors = finish(run(path))
    expected = "3 processes: tiled 4" if os.name == "posix" else "2 processes: tiled 3"
    assert errors.splitlines()[-1] == f"snugattn: attention calls served in {expected}, torch 1"
    assert errors.count("the first call went to") == 1


def test_a_program_that_never_exits_announces_its_first_call():
    code = "from snugattn import _counts; _counts.count('triton'); import time; time.sleep(60)"
    server = run("-c", code)
    line = server.stderr.readline()
    running = server.poll() is None
    server.kill()
    server.communicate()
    assert line == "snugattn: serving this program's attention; the first call went to the triton back end\n"
    assert running


def test_each_back_end_has_its_own_count(tmp_path):
    counts, wanted = (
        call_counts.CallCounts(str(tmp_path)),
        {name: place + 1 for place, name in enumerate(registry.NAMES)},
    )
    for name, calls in wanted.items():
        for _ in range(calls):
            counts.add(name)
    assert call_counts.read(str(tmp_path)) == [wanted]


def test_under_accelerate(script):
    pytest.importorskip("accelerate")
    path = script("""
    import sys, torch
    print(torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 1, 1)).item(), *sys.argv[1:])
    """)
    launch = ["accelerate", "launch", "--cpu", "--num_processes", "1"]
    output, errors = finish(run("--", *launch, path, "--rank", "4"))
    assert output == "1.0 --rank 4\n"
    assert errors.splitlines()[-1] == "snugattn: attention calls served: torch 1"


def test_the_environments_own_sitecustomize_still_runs(script, tmp_path):
    script("answer = 42", "sitecustomize.py")
    code = "import sitecustomize, xformers; print(sitecustomize.answer, xformers.__name__)"
    assert finish(run("-c", code, PYTHONPATH=tmp_path))[0] == "42 snugattn.xformers\n"


def test_a_python_without_snugattn_is_left_alone(script, tmp_path):
    script("import sys; sys.modules['snugattn'] = None", "sitecustomize.py")
    path = script("""
    import os, subprocess, sys
    os.environ["PYTHONPATH"] += os.pathsep + os.path.dirname(__file__)
    subprocess.run([sys.executable, "-c", "import sys; print(sys.modules['snugattn'])"])
    """)
    output, errors = finish(run(path))
    assert output == "None\n"
    assert errors.startswith(NOTHING)


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        ("1.4.0", "needs torch 2.6 or later, but torch 1.4.0"),
        ("2.5.1+cu121", "torch 2.5.1+cu121"),
        ("?", "InvalidVersion"),
    ],
)
def test_an_old_torch_keeps_its_own_attention_and_xformers(script, tmp_path, version, reason):
    script("from .version import __version__", "torch/__init__.py")
    script(f"__version__ = {version!r}", "torch/version.py")
    script("whose = 'installed'", "xformers/__init__.py")
    script("", "xformers/ops.py")
    path = script("""
    import subprocess, sys
    subprocess.run([sys.executable, "-Werror", "-c", "import torch, xformers; print(xformers.whose)"], check=True)
    import xformers.ops, torch
    print(xformers.whose)
    """)
    output, errors = finish(run(path, PYTHONPATH=tmp_path))
    assert output == "installed\ninstalled\n"
    assert errors.count("keeps its own attention") == errors.count(reason) == 1


@pytest.mark.parametrize("broken", ["snugattn._launch.activation", "snugattn._integrations.patch"])
def test_a_fault_of_ours_breaks_neither_a_start_nor_an_import(script, tmp_path, broken):
    script("__version__ = '2.9.0'", "torch/__init__.py")
    script(
        f"""
        import sys
        class Broken:
            def find_spec(self, name, *_):
                if name == {broken!r}:
                    raise RuntimeError("half installed")
        sys.meta_path.insert(0, Broken())
        """,
        "site/sitecustomize.py",
    )
    path = script("import torch; print(torch.__version__)")
    inner = f"import os, sys; os.environ['PYTHONPATH'] += os.pathsep + {str(tmp_path / 'site')!r}; import subprocess"
    output, errors = finish(run("-c", f"{inner}; subprocess.run([sys.executable, {path!r}], check=True)"))
    assert output == "2.9.0\n"
    assert errors.splitlines()[:-1] == [
        f"snugattn: {sys.executable} keeps its own attention: snugattn failed to load (RuntimeError('half installed'))"
    ]


def test_a_failure_after_an_import_is_logged_and_breaks_nothing(script, tmp_path, monkeypatch, caplog):
    script("answer = 42", "watched_library.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    when_imported("watched_library", lambda: 1 / 0)
    assert importlib.import_module("watched_library").answer == 42
    assert "could not attach to watched_library (ZeroDivisionError" in caplog.text


def test_a_program_runs_where_no_folder_can_be_made():
    main = "import tempfile, snugattn._cli; tempfile.tempdir = '/no/such/folder'; snugattn._cli.main()"
    output, errors = finish(start("-c", main, "run", "-c", "import xformers; print(xformers.__name__)"))
    assert output == "snugattn.xformers\n"
    assert errors.startswith("snugattn: calls will not be counted")


def test_an_unknown_or_missing_program_is_a_usage_error():
    assert finish(run("trian.py"), 2)[1] == "error: trian.py is neither a file nor a program on PATH\n"
    assert "Missing argument" in finish(run(), 2)[1]


@pytest.mark.gpu
@pytest.mark.parametrize("card", [None, "RTX 3060"])
def test_an_unmodified_script_that_asks_for_xformers_trains_as_stock(card):
    pytest.importorskip("diffusers")
    path = str(TESTS / "launch" / "xformers_training.py")
    stock, ours = start(path), run(path, "--xformers", **({"SNUGATTN_PRETEND_GPU": card} if card else {}))
    expected, (output, errors) = json.loads(finish(stock)[0]), finish(ours)
    print(expected, output, errors.splitlines()[-1], sep="\n")
    assert expected[-1] < 0.98 * expected[0]
    assert json.loads(output) == pytest.approx(expected, rel=2e-3)
    calls = {name: int(count) for name, count in re.findall(r"(\w+) (\d+)", errors.splitlines()[-1])}
    others = {"hopper"} if ON_HOPPER else {"torch"} if ON_TURING else set()  # diffusers' trial calls are in float32
    assert calls.keys() == {"triton"} | (set() if card else others)
    # diffusers tries two calls for each layer: one on the UNet's behalf, and one on its Transformer2DModel's.
    assert sum(calls.values()) == 32 * (len(expected) + 2)
