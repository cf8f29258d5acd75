"""Which calls take int8 on which cards, and the machine code that they get. None of it needs a GPU."""

from collections import Counter

import pytest
import torch

import snugattn
from snugattn import masks
from snugattn._backends.runtime import self_check
from snugattn._backends.triton.heuristics import kernel_choice, tile_choice
from snugattn._backends.triton.variant import Role, Tile
from snugattn._core.problem import Inputs, Needs, Options, Problem
from snugattn._hardware import devices

from support.planning import planned
from support.recording import record_launches
from support.sites import needs_interpreter, operands
from support.versions import TRITON, needs_gluon, needs_triton

pytestmark = needs_triton

NO_FASTER = "int8 would be no faster here"


def decision(monkeypatch, card, queries=32768, keys=None, size=128, dtype=torch.float16, training=False, **options):
    record_launches(monkeypatch, card)
    query, key = (torch.empty(1, 12, n, size, dtype=dtype, device="meta") for n in (queries, keys or queries))
    return snugattn.explain(query.requires_grad_(training), key, key, gpu=card, precision="int8", **options)


@pytest.mark.parametrize(
    ("card", "call", "backend"),
    [
        ("RTX 3060", {"queries": 1024, "size": 40}, "triton"),
        ("RTX 4090", {"size": 256, "mask": masks.Window(4000, 0), "softcap": 9.0}, "triton"),
        ("RTX 5090", {"dtype": torch.bfloat16, "mask": masks.Packed([0, 9999, 32768])}, "triton"),
        ("RTX 3060", {"queries": 1, "keys": 9, "backend": "triton"}, "triton"),
        ("A100", {}, "triton"),
        pytest.param("H100", {}, "hopper", marks=needs_gluon),
    ],
)
def test_long_calls_and_forced_ones_take_int8(monkeypatch, card, call, backend):
    found = decision(monkeypatch, card, **call)
    assert (found.backend, found.precision) == (backend, "int8"), str(found)
    assert [kernel.name for kernel in found.kernels][:2] == [Role.SUMMARISE.value, Role.QUANTISE.value]


@pytest.mark.parametrize(
    ("card", "call", "cause"),
    [
        ("RTX 3060", {"training": True}, "a call that needs a derivative is exact"),
        ("RTX 3060", {"dropout": 0.1}, "a call with dropout is exact"),
        ("RTX 3060", {"dtype": torch.float32}, "int8 is for float16 and bfloat16"),
        ("RTX 3060", {"size": 512}, "int8 is for heads up to 256"),
        ("RTX 3060", {"keys": 77}, NO_FASTER),
        ("RTX 3060", {"queries": 1, "keys": 32768}, NO_FASTER),
        ("RTX 3060", {"mask": masks.Window(100, 0)}, NO_FASTER),
        ("A100", {"size": 64}, NO_FASTER),
        ("H100", {"queries": 2048}, NO_FASTER),
        ("H100", {"size": 160}, NO_FASTER),
        ("T4", {}, "it has no int8 kernel for sm_75"),
        ("B200", {}, "it has no int8 kernel for sm_100"),
    ],
)
def test_each_exact_call_has_its_reason(monkeypatch, card, call, cause):
    found = decision(monkeypatch, card, **call)
    assert found.precision == "exact"
    assert cause in str(found)
    assert Role.QUANTISE.value not in [kernel.name for kernel in found.kernels]


@needs_interpreter
@pytest.mark.parametrize("broken", [None, Role.SUMMARISE, Role.QUANTISE])
def test_the_first_use_check_covers_the_quantising(broken):
    from snugattn._backends.compiler.built_kernels import Interpreted
    from snugattn._backends.triton.kernel_set import PORTABLE

    cpu = devices.describe(torch.device("cpu"))
    problem = Problem.of(Inputs(*operands(1, 1, 9, 9, 32, torch.float16)), Options(0.1, precision="int8"), Needs())
    kernels = {}
    for role in kernel_choice.roles(problem, cpu):
        build = next(tile_choice.candidates(role, problem, cpu))
        build = build._replace(tile=Tile(64, 64, 4, 0, one_loop=True)) if role is Role.FORWARD else build
        kernels[role] = Interpreted(build, PORTABLE.recipe(build, None))
    if broken:
        kernels[broken].bind = lambda *_: lambda tensors: None
    assert self_check.first_wrong(PORTABLE.trials(problem, cpu, kernels), cpu) is (broken and Role.FORWARD)


def usual_loops(card, size, backend):
    """The instructions of each loop of the int8 forward that has matmuls, innermost first."""
    setup = f"""
compile_only(lambda build: build.role.name == "FORWARD")
query = torch.empty(1, 8, 4096, {size}, dtype=torch.bfloat16, device="meta")
assert snugattn.explain(query, query, query, gpu={card!r}, backend={backend!r}, precision="int8").precision == "int8"
"""
    return [Counter(loop) for _, loop in planned("main_loops(every=True)", setup)]


@pytest.mark.fit
@pytest.mark.parametrize(("target", "size"), [("sm_86", 128), ("sm_89", 64), ("sm_120", 128)])
def test_the_main_loop_has_only_the_fast_matmuls_and_spills_nothing(target, size):
    loop = usual_loops(target, size, "triton")[0]
    matmuls = {name.removesuffix(".SAT"): count for name, count in loop.items() if "MMA" in name}
    assert matmuls == {"IMMA.16832.S8.S8": size // 2, "HMMA.16816.F16": size}
    assert not [name for name in loop if name.startswith(("STL", "LDG.", "I2F"))]
    reloads = sum(count for name, count in loop.items() if name.startswith("LDL"))
    assert reloads <= (0 if (3, 6) <= TRITON < (3, 9) else 16)  # other releases keep a few values in local memory


@pytest.mark.fit
@needs_gluon
def test_hoppers_main_loop_has_int8_wgmmas_and_spills_nothing():
    loop = min(usual_loops("H100", 128, "hopper"), key=Counter.total)
    assert loop["IGMMA.64x128x32.S8.S8"] == 4
    assert not [name for name in loop if name.startswith(("LDL", "STL", "I2F"))]
