"""A compiled kernel serves no call before it has been found right."""

import warnings

import pytest
import torch

pytest.importorskip("triton", minversion="3.4")

from snugattn import _dispatch, masks
from snugattn._backends.compiler.built_kernels import Compiled, Interpreted
from snugattn._backends.hopper.roles import HopperRole
from snugattn._backends.runtime import self_check, verdicts
from snugattn._backends.triton.heuristics import kernel_choice, tile_choice
from snugattn._backends.triton.kernel_set import PORTABLE
from snugattn._backends.triton.variant import Role, Tile
from snugattn._core.problem import Inputs, Needs, Options, Problem
from snugattn._core.visibility import Band
from snugattn._front.arguments import normalise
from snugattn._hardware import devices

from support.caches import forget_plans
from support.functions import Formula
from support.sites import Site, needs_hopper, needs_interpreter, operands, served

HALF = torch.float16


class WritesNothing(Interpreted):
    def bind(self, ctas, *arguments):
        return lambda tensors: None


def first_wrong(problem, broken):
    cpu = devices.describe(torch.device("cpu"))
    kernels = {}
    for role in kernel_choice.roles(problem, cpu):
        build = next(tile_choice.candidates(role, problem, cpu))
        small = Tile(16, 16, 4, 1, (16, 16) if role is Role.BACKWARD else None)  # keeps the interpreter's work short
        build = build._replace(tile=small)
        kernels[role] = (WritesNothing if role is broken else Interpreted)(build, PORTABLE.recipe(build, None))
    return self_check.first_wrong(PORTABLE.trials(problem, cpu, kernels), cpu)


@needs_interpreter
@pytest.mark.parametrize(
    ("size", "broken"),
    [
        (16, None),
        (16, Role.FORWARD),
        (16, Role.BACKWARD),
        (16, Role.COMBINE_DKDV),
        (16, Role.D_BIAS),
        (512, Role.D_SOFTMAX),
    ],
)
def test_the_kernel_at_fault_is_named(size, broken):
    inputs = Inputs(*operands(1, 2, 99, 99, size, HALF, key_heads=1), torch.zeros(1, 1, 99, 99))
    problem = Problem.of(
        inputs, Options(scale=0.1, dropout=0.1, return_lse=True, band=Band(end_right=0)), Needs(True, True, True, True)
    )
    state = torch.get_rng_state()
    assert first_wrong(problem, broken) is broken
    assert torch.equal(torch.get_rng_state(), state)


@needs_interpreter
@pytest.mark.parametrize(
    ("text", "broken"),
    [
        ("s.tanh() + row[i - j]", Role.FORWARD),
        ("s.tanh() + row[i - j]", Role.BACKWARD),
        ("s * 1e4 + row[h]", None),
        ("s + (i - j).log()", None),
    ],
)
def test_a_wrong_kernel_is_told_from_a_strange_function(text, broken):
    formula = Formula(text, learnt={"row": torch.zeros(9, requires_grad=True)})
    inputs, options = normalise(*operands(1, 2, 99, 99, 16, HALF), score=formula.function(formula.learnt))
    assert first_wrong(Problem.of(inputs, options, Needs(True, learnt="row" in text)), broken) is broken


@pytest.fixture
def no_verdicts(monkeypatch, tmp_path):
    """As in a new process with an empty cache. Returns a function that starts another, with the same cache."""

    def restart():
        monkeypatch.setattr(verdicts, "_known", {})
        forget_plans(monkeypatch)
        monkeypatch.setattr(_dispatch, "_warned", set())

    monkeypatch.setattr(verdicts.platformdirs, "user_cache_path", lambda *_, **__: tmp_path)
    restart()
    return restart


def test_verdicts_are_kept_by_card_and_kernel(no_verdicts, tmp_path):
    card, other = (devices.named(name)._replace(ordinal=0) for name in ("RTX 3060", "RTX 3090"))
    verdicts.record("good", card, True)
    verdicts.record("bad", card, False)
    no_verdicts()
    found = [verdicts.recall(*pair) for pair in (("good", card), ("bad", card), ("new", card), ("good", other))]
    assert found == [True, False, None, None]
    for path in (tmp_path / "checked").iterdir():
        path.write_bytes(b"\0")
    no_verdicts()
    assert verdicts.recall("good", card) is None


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.fixture
    def inputs(self):
        return [tensor.cuda() for tensor in operands(1, 2, 100, 100, 64, HALF)]

    def test_it_runs_once_and_leaves_the_random_state_alone(self, no_verdicts, monkeypatch, inputs):
        checks, check = [], self_check.first_wrong
        monkeypatch.setattr(self_check, "first_wrong", lambda *arguments: checks.append(1) or check(*arguments))
        states = torch.get_rng_state(), torch.cuda.get_rng_state()
        for _ in range(2):
            Site("cuda", "triton").run(*inputs)
            no_verdicts()
        assert checks == [1]
        assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))

    @pytest.mark.parametrize(("wrong_tiles", "backend"), [(1, "triton"), (99, "torch")])
    def test_a_wrong_kernel_gives_way(self, no_verdicts, monkeypatch, inputs, wrong_tiles, backend):
        bind, broken = Compiled.bind, set()

        def miscompiled(self, ctas, *arguments):
            if self.build.role is Role.FORWARD and len(broken) < wrong_tiles:
                broken.add(self.build)
            return bind(self, ctas - 1 if self.build in broken else ctas, *arguments)

        monkeypatch.setattr(Compiled, "bind", miscompiled)
        with served() as calls, pytest.warns(RuntimeWarning, match="gave wrong values in its first-use check"):
            Site("cuda", None).check(*inputs, needs=[])
        assert calls == {backend: 1}

    @needs_hopper
    @pytest.mark.parametrize("role", [HopperRole.FORWARD, HopperRole.BACKWARD, HopperRole.POSTPROCESS])
    def test_a_wrong_hopper_kernel_gives_way(self, no_verdicts, monkeypatch, role):
        bind = Compiled.bind
        monkeypatch.setattr(
            Compiled, "bind", lambda self, *given: (lambda _: None) if self.build.role is role else bind(self, *given)
        )
        with served() as calls, pytest.warns(RuntimeWarning, match="because hopper declined.*gave wrong values"):
            Site("cuda", None).check(*(x.cuda() for x in operands(1, 2, 600, 1700, 64, HALF)))
        assert calls == {"triton": 1}

    def test_an_unchecked_kernel_yields_during_capture(self, no_verdicts, inputs):
        site, graph = Site("cuda", None), torch.cuda.CUDAGraph()
        with served() as calls, pytest.warns(RuntimeWarning, match="once before capturing"), torch.cuda.graph(graph):
            captured = site.run(*inputs, mask=masks.Causal())
        graph.replay()
        assert calls == {"torch": 1}
        with served() as calls, warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            eager = site.run(*inputs, mask=masks.Causal())
        assert calls == {"triton": 1}
        torch.testing.assert_close(captured, eager, atol=1e-2, rtol=0)

    def test_500_lengths_load_a_handful_of_kernels(self, monkeypatch):
        bind, used = Compiled.bind, set()
        monkeypatch.setattr(Compiled, "bind", lambda self, *arguments: used.add(self) or bind(self, *arguments))
        query = torch.randn(1, 2, 500, 64, device="cuda", dtype=HALF)
        for length in range(1, 501):
            Site("cuda", "triton").run(*[query[:, :, :length].contiguous()] * 3)
        assert 0 < len(used) <= 4
