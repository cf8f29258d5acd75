"""Workers compile the very kernels that the program would, and nothing that befalls them holds it up."""

import json
import os
import sys
import threading

import pytest

pytest.importorskip("triton", minversion="3.4")

from snugattn._backends.compiler import background

from support.children import run_code

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and process groups")

# Stands in for a worker. A message is a line with a path, which it creates before it acts on the path's name.
OBEDIENT = """
import os, sys, time
for line in sys.stdin:
    with open(line.strip() + ".new", "w") as file:
        file.write(str(os.getpid()))
    os.rename(file.name, line.strip())
    if line.endswith("die\\n"):
        os._exit(1)
    time.sleep(600 if line.endswith("hang\\n") else 0)
    os.write(1, b".")
"""


class Rig:
    """One stand-in worker at most."""

    def __init__(self, folder):
        self.folder, self.workers = folder, background.Workers()

    def submit(self, *names):
        for name in names:
            self.workers.submit(name, f"{self.folder / name}\n".encode())

    def begun(self, name):
        """Waits for a worker to begin the job, and returns its process id."""
        for _ in range(6000):
            if (self.folder / name).exists():
                return int((self.folder / name).read_text())
            threading.Event().wait(0.01)
        raise TimeoutError(name)

    def finished(self):
        """Waits for the workers to end, and returns the jobs that they began."""
        for thread in threading.enumerate():
            if thread.name == "snugattn compiler":
                thread.join(60)
                assert not thread.is_alive()
        return sorted(path.name for path in self.folder.iterdir())


@pytest.fixture
def rig(monkeypatch, tmp_path):
    monkeypatch.setattr(background, "_SCRIPT", OBEDIENT)
    monkeypatch.setattr(background, "spare_cores", lambda: 1)
    rig = Rig(tmp_path)
    yield rig
    rig.workers.stop()


def test_a_worker_ends_when_idle_and_no_kernel_is_compiled_twice(rig):
    rig.submit("a", "b")
    assert rig.finished() == ["a", "b"]
    (rig.folder / "a").unlink()
    rig.submit("a", "c")
    assert rig.finished() == ["b", "c"]


def test_a_claim_waits_only_for_a_kernel_that_is_begun_and_not_for_ever(rig, monkeypatch):
    rig.submit("hang", "queued")
    rig.begun("hang")
    rig.workers.claim("queued")
    waiting = threading.Thread(target=rig.workers.claim, args=["hang"])
    waiting.start()
    waiting.join(0.1)
    assert waiting.is_alive()
    monkeypatch.setattr(background, "_LONGEST_WAIT", 0)
    rig.workers.claim("hang")
    waiting.join()
    assert rig.finished() == ["hang"]


def test_after_a_worker_dies_the_program_compiles_for_itself(rig, monkeypatch):
    monkeypatch.setattr(background, "_LONGEST_WAIT", None)
    rig.submit("die", "a")
    assert rig.finished() == ["die"]
    rig.workers.claim("die")
    rig.submit("b")
    assert rig.finished() == ["die"]


@pytest.mark.parametrize("trouble", ["frozen", "embedded", "no such python", "one core"])
def test_where_no_worker_can_run_none_is_waited_for(rig, monkeypatch, tmp_path_factory, trouble):
    if trouble == "frozen":
        monkeypatch.setattr(sys, "frozen", True, raising=False)
    elif trouble == "one core":
        monkeypatch.setattr(background, "spare_cores", lambda: 0)
    else:
        program = tmp_path_factory.mktemp("bin") / ("application" if trouble == "embedded" else "python")
        if trouble == "embedded":
            program.symlink_to(sys.executable)
        monkeypatch.setattr(sys, "executable", str(program))
    rig.workers = background.Workers()
    rig.submit("a")
    assert rig.finished() == []
    rig.workers.claim("a")


@pytest.mark.parametrize(
    ("quota", "ranks", "spare"),
    [("max 100000", "1", 15), ("400000 100000", "1", 3), ("50000 100000", "1", 0), ("", "8", 1), ("", "x", 15)],
)
def test_cores_are_shared_with_the_program_and_the_other_ranks(monkeypatch, tmp_path, quota, ranks, spare):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(background, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert background.spare_cores() == spare


@posix
def test_a_worker_outlives_a_fork_and_ctrl_c_but_not_the_program(tmp_path):
    output = run_code(f"""
        import os, signal, sys, time
        from snugattn._backends.compiler import background

        os.setsid()
        signal.alarm(50)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
        background._SCRIPT, background.spare_cores = {OBEDIENT!r}, lambda: 1
        workers, path = background.Workers(), {str(tmp_path / "hang")!r}
        workers.submit("kernel", path.encode() + b"\\n")
        while not os.path.exists(path):
            time.sleep(0.01)
        if not os.fork():
            signal.alarm(50)
            workers.claim("kernel")
            sys.exit()
        assert os.wait()[1] == 0
        try:
            os.killpg(0, signal.SIGINT)
            workers.claim("kernel")
        except KeyboardInterrupt:
            time.sleep(0.1)
            print([process.poll() for process in workers._processes])
    """)
    assert output == "[None]\n"
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "hang").read_text()), 0)


@pytest.mark.fit
def test_a_worker_needs_no_torch_and_makes_the_same_code(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit")
    source = f"""
        import json, sys, threading, torch, triton
        from snugattn._backends.compiler import background, compile
        from snugattn._backends.runtime import forecast, select
        from snugattn._backends.triton.kernel_set import PORTABLE as kernels
        from snugattn._core.problem import Inputs, Needs, Options, Problem
        from snugattn._hardware import devices, releases

        if releases.knows_gluon(triton.__version__):
            import snugattn._backends.hopper.kernel_set  # then the worker imports those kernels too
        rows = torch.empty(1, 1, 64, 16, dtype=torch.half, device="meta")
        problem, card = Problem.of(Inputs(rows, rows, rows), Options(0.25), Needs()), devices.named("sm_86")
        background.spare_cores, forecast.calls_after = lambda: 1, lambda _: [problem]
        sys.path.insert(0, {str(tmp_path)!r})

        def digests():
            compile._compiled.clear()
            return [kernel.digest for kernel in select._Selection(kernels, compile, problem, card).fit()[0].values()]

        select.compile_ahead(kernels, compile, problem, card)
        while compile._workers._queue:
            threading.Event().wait(0.01)
        own_compile, triton.compile = triton.compile, None
        by_the_worker = digests()
        compile._compiled.clear()
        submitted = []
        compile._workers = type("Spy", (), dict(submit=lambda *job: submitted.append(job), claim=lambda *_: None))()
        select.compile_ahead(kernels, compile, problem, card)
        triton.compile, triton.knobs.cache.dir = own_compile, {str(tmp_path / "second")!r}
        print(json.dumps([by_the_worker, digests(), len(submitted)]))
    """
    by_the_worker, by_the_program, when_warm = json.loads(run_code(source, TRITON_CACHE_DIR=tmp_path / "first"))
    assert by_the_worker == by_the_program != []
    assert when_warm == 0


@pytest.mark.gpu
def test_a_unets_later_kernels_come_from_the_workers_and_can_be_captured(tmp_path):
    source = """
        import threading, warnings, torch, triton, snugattn
        from snugattn._backends.compiler import background, compile

        warnings.filterwarnings("error", "snugattn")
        background.spare_cores = lambda: 4

        def error(size, queries, keys):
            shapes = [(1, 8, length, size) for length in (queries, keys, keys)]
            operands = [torch.randn(shape, dtype=torch.half, device="cuda") for shape in shapes]
            snugattn.attention(*operands)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                output = snugattn.attention(*operands)
            graph.replay()
            return (output - snugattn.attention(*(x.double() for x in operands), backend="tiled")).abs().max().item()

        errors = [error(40, 1024, 1024)]
        while compile._workers._queue:
            threading.Event().wait(0.01)
        triton.compile = None
        errors += [error(*sizes) for sizes in ((40, 1024, 77), (80, 256, 256), (80, 256, 77), (160, 64, 64))]
        print(max(errors))
    """
    assert float(run_code(source, TRITON_CACHE_DIR=tmp_path)) < 5e-3
