"""What the hopper back end takes and declines, and that its kernels compile well. None of it needs a GPU."""

import json

import pytest
import torch

from snugattn import _dispatch, masks
from snugattn._backends import hopper
from snugattn._backends.hopper.heuristics import kernel_choice, schedules, tile_choice, tile_shapes
from snugattn._backends.hopper.roles import HopperRole
from snugattn._backends.triton.heuristics.splits import Splits
from snugattn._backends.triton.variant import Role, Variant
from snugattn._core import features
from snugattn._core.problem import Needs, Problem
from snugattn._front import api
from snugattn._hardware import devices

from support.children import run_code
from support.versions import needs_gluon
from support.warpgroups import prefer_warpgroups

H100 = devices.named("H100")._replace(sm_count=132)


NO_SUCH_LAYOUT = "it takes no layout with a bias or other masks, or with blocks that are no multiple of 128"
NO_SUCH_HEAD = "it takes heads of 40 to 256, or of 264 to 512, in steps of 8, not"
NO_SUCH_TABLE = "it takes no bool mask or bias but one contiguous row for all queries"
ROW, SQUARE = torch.ones(4096, device="meta"), torch.ones(4096, 4096, device="meta")


def layout(block):
    return masks.BlockSparse(torch.ones(4096 // block, 4096 // block, dtype=torch.bool), block)


def problem(queries=4096, keys=4096, size=64, dtype=torch.float16, needs=(True, True, True), heads=8, **options):
    query, key = (torch.empty(1, heads, length, size, dtype=dtype, device="meta") for length in (queries, keys))
    return Problem.of(*api.normalise(query, key, key, **options), Needs(*needs))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": torch.float32}, "it takes float16 and bfloat16, not float32"),
        *(({"size": size}, f"{NO_SUCH_HEAD} {size}") for size in (32, 68, 520)),
        ({"mask": masks.Window(9, 0), "dropout": 0.1}, "it takes no dropout"),
        ({"mask": SQUARE > 0}, NO_SUCH_TABLE),
        ({"bias": SQUARE}, NO_SUCH_TABLE),
        ({"bias": SQUARE[:, 0]}, NO_SUCH_TABLE),
        ({"size": 512, "bias": ROW, "needs": ()}, "it takes no bool mask, layout or bias at a head above 256"),
        (
            {"size": 512, "softcap": 9.0},
            "it takes no call to train at a head above 256 but a plain, causal or windowed one",
        ),
        ({"mask": layout(128), "bias": ROW}, NO_SUCH_LAYOUT),
        ({"mask": layout(64)}, NO_SUCH_LAYOUT),
        ({"mask": layout(128) & masks.Causal()}, NO_SUCH_LAYOUT),
        ({"mask": layout(128) & masks.KeyLengths([9])}, NO_SUCH_LAYOUT),
        ({"alibi": torch.ones(8, device="meta"), "sinks": torch.ones(8, device="meta")}, "it takes no alibi"),
        ({"scale": -1.0}, "it needs a positive scale between 2^-60 and 2^60, not -1.0"),
        ({"queries": 1, "size": 512}, "triton is as fast at these sizes"),
        ({"queries": 1}, "triton is as fast at these sizes"),
    ],
)
def test_each_refusal_has_its_reason(monkeypatch, options, cause):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    found = problem(**options)
    reasons = _dispatch._reasons(hopper, found, features.of_problem(found), H100, False)
    assert [str(reason) for reason in reasons] == [cause]


def test_each_pass_goes_to_the_faster_kernels():
    def own(found):
        return [role in kernel_choice.roles(found, H100, False) for role in (HopperRole.FORWARD, HopperRole.BACKWARD)]

    assert own(problem()) == [True, True]
    assert own(problem(keys=77)) == [False, True]
    assert own(problem(needs=(True, False, False))) == [True, False]
    assert own(problem()._replace(deterministic=True)) == [True, False]
    assert own(problem(keys=77)._replace(deterministic=True)) == [False, True]
    # Few heads leave the card idle, so forward splits the keys.
    chunks = [problem(512, 8192, heads=heads, mask=masks.Causal("bottom_right")) for heads in (8, 32)]
    assert [own(chunk) for chunk in chunks] == [[False, True], [True, True]]
    assert Role.DECODE in kernel_choice.roles(chunks[0], H100, False)
    assert own(problem(mask=layout(256))) == [True, False]
    assert [own(problem(n, n, heads=1000)) for n in (50, 77, 197, 257)] == [
        [False, False], [False, True], [True, True], [False, False],
    ]  # fmt: skip
    assert own(problem(197, 197)) == own(problem(384, 384, heads=1000, mask=masks.Causal())) == [False, False]
    assert [own(problem(512, 512, heads=heads, mask=masks.Causal()))[1] for heads in (64, 1000)] == [False, True]
    assert [own(problem(100, keys, heads=160))[1] for keys in (300, 1500)] == [False, True]
    assert [own(problem(keys=77, size=size, heads=16))[0] for size in (80, 128)] == [False, True]


def test_sparse_calls_need_longer_main_loops_the_smaller_the_head_is():
    def own(size, mask, length=8192, heads=32):
        roles = kernel_choice.roles(problem(length, length, size, heads=heads, mask=mask), H100, False)
        return [role in roles for role in (HopperRole.FORWARD, HopperRole.BACKWARD)]

    def documents(length):
        return masks.Packed([*range(0, 8193, length)]) & masks.Causal()

    padding = torch.ones(8192, dtype=torch.bool, device="meta")
    assert [own(64, masks.Window(keys - 1, 0)) for keys in (128, 1024, 4096)] == [
        [False, False], [False, True], [True, True],
    ]  # fmt: skip
    assert own(128, masks.Window(127, 0)) == own(128, documents(1024)) == own(128, padding) == [True, True]
    assert [own(128, documents(length)) for length in (8, 128)] == [[False, False], [True, False]]
    assert own(128, masks.Window(255, 0), 2048, 4) == [False, False]


def test_backward_splits_the_last_heads_where_that_shortens_a_thin_last_wave():
    def splits(heads, length=4608, **options):
        found = problem(length, length, 128, heads=heads, **options)
        chosen = schedules.backward_splits(Splits(), found, H100, tile_choice.build_of(HopperRole.BACKWARD, found, 132))
        return chosen.queries, chosen.whole_heads

    assert [splits(24), splits(22), splits(24, mask=masks.Causal()), splits(70, 256)] == [(3, 22), *[(1, 0)] * 3]


def test_a_small_call_takes_neither_descriptors_nor_launches_that_it_cannot_repay():
    def own(length, size, heads):
        roles = kernel_choice.roles(problem(length, length, size, heads=heads), H100, False)
        return [role in roles for role in (HopperRole.FORWARD, HopperRole.POSTPROCESS)]

    assert [own(1024, 64, 8), own(1024, 80, 8), own(1024, 80, 32)] == [[False, False], [True, False], [True, True]]


def test_short_main_loops_take_fewer_keys_at_a_step():
    def step(length, heads=200, **options):
        found = problem(length, length, 128, heads=heads, **options)
        return tile_choice.build_of(HopperRole.FORWARD, found, 132).tile.keys

    assert [step(256), step(512), step(256, heads=8)] == [64, 128, 128]
    assert [step(length, mask=masks.Causal()) for length in (512, 1024)] == [64, 128]
    assert step(256, mask=masks.BlockSparse(torch.eye(2) > 0, 128)) == 128


def test_forward_takes_three_warpgroups_only_where_they_end_sooner():
    def warpgroups(length, heads, **options):
        found = problem(length, length, heads=heads, **options)
        return tile_choice.build_of(HopperRole.FORWARD, found, 132).tile.queries // 64

    assert [warpgroups(4096, 20), warpgroups(1024, 40), warpgroups(2048, 8), warpgroups(256, 1000)] == [3, 3, 2, 2]
    assert [warpgroups(length, 192, mask=masks.Causal()) for length in (1024, 4096)] == [2, 3]


@pytest.mark.parametrize("warpgroups", [2, 3])
@pytest.mark.parametrize("mask", [None, masks.Causal()])
def test_the_kernels_tests_get_the_warpgroups_that_they_ask_for(monkeypatch, warpgroups, mask):
    prefer_warpgroups(monkeypatch, warpgroups)
    found = [problem(n, n, size, mask=mask, heads=heads) for n in (64, 4096) for size in (40, 64) for heads in (2, 192)]
    assert {tile_choice.build_of(HopperRole.FORWARD, one, 132).tile.queries for one in found} == {
        warpgroups * tile_shapes.ROWS
    }


def test_500_lengths_need_a_handful_of_kernels():
    found = [problem(8 * n, 8 * n) for n in range(1, 501)]
    builds = {
        tile_choice.build_of(role, one, 132)
        for one in found
        for role in kernel_choice.roles(one, H100, True)
        if isinstance(role, HopperRole)
    }
    assert len(builds) <= 8


def test_every_pair_of_heads_has_at_least_two_stages():
    variants = [Variant(torch.half, size, other) for size in range(40, 257, 8) for other in range(40, 257, 8)]
    for make in (tile_shapes.forward_tile, tile_shapes.short_forward_tile, tile_shapes.backward_tile):
        assert min(make(variant).stages for variant in variants) == 2


def test_a_thin_last_wave_is_split():
    def jobs(heads, keys=4096):
        found = Problem.of(
            *api.normalise(*[torch.empty(1, heads, n, 64, device="meta").half() for n in (192, keys, keys)]), Needs()
        )
        build = tile_choice.build_of(HopperRole.FORWARD, found, 132)
        count, whole, *_ = schedules.forward_schedule(found, build, 132)
        assert build.variant.splits_keys == (whole < count)
        return count, whole

    assert [jobs(heads) for heads in (264, 300, 340, 360)] == [(264, 264), (372, 264), (492, 264), (360, 360)]
    assert jobs(340, keys=512) == (340, 340)


EXPLAIN = """
    import json, re, subprocess, tempfile, torch, triton, snugattn
    from triton.backends.nvidia.compiler import get_ptxas
    from snugattn import masks
    from snugattn._hardware import devices
    from snugattn._backends.compiler import compile
    from snugattn._backends.hopper.roles import HopperRole

    card = devices.named("H100")._replace(sm_count=100)  # on which these calls' last waves are thin
    devices.named = lambda name: card

    CAUSAL, LAYOUT = {"mask": masks.Causal()}, {"mask": masks.BlockSparse(torch.eye(32) > 0, 128)}
    ROW = torch.ones(4096, device="meta")
    EVERYTHING = {"mask": masks.Window(999, 0) & masks.Packed([0, 999, 4096]) & (ROW > 0), "bias": ROW, "softcap": 9.0}
    EVERYTHING["sinks"] = torch.ones(16, device="meta", requires_grad=True)

    def explain(size, keys=4096, **options):
        batches = 1 if "sinks" in options else 2
        shapes = [(batches, 16 // batches, length, size) for length in (4096, keys)]
        query, key = (torch.empty(shape, device="meta").half().requires_grad_() for shape in shapes)
        return snugattn.explain(query, key, key, gpu="H100", **options)
"""

COMPILE = """
    from snugattn._backends.compiler import ptx
    from snugattn._backends.triton.variant import LISTS
    from support.machine_code import absent_arguments_in_use, spills_in_wgmma_loops
    from support.planning import compile_only
    compile_only(lambda build: type(build.role) is HopperRole or build.role in LISTS)  # test_fit.py has the others
    backends = [explain(*case[:2], **case[2]).backend for case in CASES]
    found = []
    for (build, _), kernel in compile._compiled.items():
        if type(build.role) is not HopperRole:
            continue
        code = kernel._kernel.asm["ptx"]
        with tempfile.TemporaryDirectory() as folder:
            open(f"{folder}/k.ptx", "w").write(ptx.without_operand_copies(code))
            command = [get_ptxas(90).path, "-v", "-arch=sm_90a", "k.ptx"]
            remarks = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
        declared = re.findall(r"[.]param [.](\\w+)", code.partition(".entry")[2].partition(")")[0])
        found.append((declared, kernel._recipe.types(), remarks, kernel.shared_bytes, spills_in_wgmma_loops(kernel)))
    assert not absent_arguments_in_use(), absent_arguments_in_use()
    assert any(build.variant.splits_keys for build, _ in compile._compiled)
    print(json.dumps([backends, found]))
"""
_DECLARED = {"i32": ["u32"], "i64": ["u64"], "fp32": ["f32"]}


def declared_for(kind):
    """How cuda_driver.py expects the compiler to pass a parameter."""
    if not kind.startswith("tensordesc"):
        return _DECLARED.get(kind, ["u64"])
    axes = kind.partition("]")[0].count(",") + 1
    return ["align", *["u32"] * axes, *["u64"] * axes]


@pytest.mark.fit
@needs_gluon
@pytest.mark.parametrize(
    "cases",
    [
        "[(40, 4096, {}), (256, 4096, CAUSAL), (64, 4096, LAYOUT), (512, 4096, CAUSAL)]",
        "[(80, 77, {}), (72, 4096, {}), (128, 4096, dict(mask=masks.Causal() & masks.KeyLengths([9, 99])))]",
        "[(64, 4096, {}), (128, 4096, EVERYTHING)]",
    ],
    ids=["40, 256 and 512", "72 to 128", "64, and every option"],
)
def test_the_kernels_compile_with_their_wgmmas_in_flight(cases):
    backends, found = json.loads(run_code(EXPLAIN + COMPILE.replace("CASES", cases)))
    assert set(backends) == {"hopper"}
    assert len(found) >= 6
    for declared, types, remarks, shared_bytes, spills in found:
        assert declared == [*(part for kind in types for part in declared_for(kind)), "u64", "u64"]
        assert "Performance Loss" not in remarks
        assert shared_bytes <= 227 * 1024
        assert spills == 0


@needs_gluon
@pytest.mark.parametrize("version", ["3.5.1", "3.10.0"])
def test_an_unknown_gluon_is_declined(version):
    code = f"""
    triton.__version__ = {version!r}
    try:
        explain(64, backend="hopper")
    except snugattn.Unsupported as error:
        print(error)
    """
    assert f"it knows the Gluon of Triton 3.6 to 3.9, not of {version}" in run_code(EXPLAIN + code)
