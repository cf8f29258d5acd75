"""`snugattn run`, as a process of its own."""

import json
import os
import re
import signal
import sys
import textwrap

import pytest

from snugattn import _dispatch
from snugattn._launch import tally

from support.children import TESTS, finish, start
from support.sites import ON_HOPPER

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")
NOTHING = "snugattn: no attention call was served."


@pytest.fixture
def script(tmp_path):
    def write(source, name="script.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return str(tmp_path / name)

    return write


def run(*words, **variables):
    return start("-m", "snugattn", "run", *words, **variables)


@pytest.mark.parametrize("form", ["script", "module", "program"])
def test_arguments_and_the_exit_code_pass_through(script, tmp_path, form):
    path = script("import json, sys; print(json.dumps([__name__, 'torch' in sys.modules, *sys.argv[1:]])); sys.exit(7)")
    arguments = ["--help", "-m", "two words", "--", "", "--json", "-x=1"]
    first = {"script": [path], "module": ["-m", "script"], "program": ["--", sys.executable, path]}[form]
    output, errors = finish(run(*first, *arguments, PYTHONPATH=tmp_path), 7)
    assert json.loads(output) == ["__main__", False, *arguments]
    assert errors.startswith(NOTHING)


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


def test_each_of_dispatchs_back_ends_has_its_own_count(tmp_path):
    counts, wanted = tally.Tally(str(tmp_path)), {name: place + 1 for place, name in enumerate(_dispatch._NAMES)}
    for name, calls in wanted.items():
        for _ in range(calls):
            counts.add(name)
    assert tally.read(str(tmp_path)) == [wanted]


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


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"])
def test_a_signal_reaches_the_program(name):
    handler = f"signal.signal(signal.{name}, lambda *_: sys.exit(9))"
    child = run("-c", f"import signal, sys, time; {handler}; print(flush=True); time.sleep(60)")
    child.stdout.readline()
    child.send_signal(getattr(signal, name))
    assert finish(child, 9)[1].startswith(NOTHING)


@posix
def test_ctrl_c_in_a_terminal_arrives_once(script):
    path = script("""
    import signal, sys, time
    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append(1))
    print("ready", flush=True)
    while not seen:
        time.sleep(0.01)
    time.sleep(0.5)
    sys.exit(10 + len(seen))
    """)
    terminal = f"""
import os, pty, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execv(sys.executable, [sys.executable, "-m", "snugattn", "run", {path!r}])
os.read(terminal, 100)
os.write(terminal, bytes([3]))
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""
    finish(start("-c", terminal), 11)


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_it_ends_by_the_signal_that_ended_the_program(name):
    child = run("-c", f"import signal; signal.raise_signal(signal.{name})")
    assert finish(child, -getattr(signal, name))[1].startswith(NOTHING)


def test_what_cannot_be_run():
    assert finish(run("trian.py"), 2)[1] == "error: trian.py is neither a file nor a program on PATH\n"
    assert "Missing argument" in finish(run(), 2)[1]


@pytest.mark.gpu
@pytest.mark.parametrize("card", [None, "RTX 3060"])
def test_an_unmodified_script_that_asks_for_xformers_trains_as_stock(card):
    pytest.importorskip("diffusers")
    path = str(TESTS / "integrations" / "xformers_training.py")
    stock, ours = start(path), run(path, "--xformers", **({"SNUGATTN_PRETEND_GPU": card} if card else {}))
    expected, (output, errors) = json.loads(finish(stock)[0]), finish(ours)
    print(expected, output, errors.splitlines()[-1], sep="\n")
    assert expected[-1] < 0.98 * expected[0]
    assert json.loads(output) == pytest.approx(expected, rel=2e-3)
    calls = {name: int(count) for name, count in re.findall(r"(\w+) (\d+)", errors.splitlines()[-1])}
    assert calls.keys() == ({"hopper", "triton"} if ON_HOPPER and not card else {"triton"})
    # diffusers tries two calls for each layer: one on the UNet's behalf, and one on its Transformer2DModel's.
    assert sum(calls.values()) == 32 * (len(expected) + 2)
