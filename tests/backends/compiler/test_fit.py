"""The fit tier: planned kernels compile for cards that are not here, and their first choices of tile fit them."""

import re
from collections import Counter

import pytest

from snugattn._hardware.cards import ARCHITECTURES
from snugattn._hardware.releases import release

from support.children import run_code
from support.planning import planned
from support.versions import TRITON, needs_triton

pytestmark = [pytest.mark.fit, needs_triton]

KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64, "gfx1100": 64}
# Relatives of those, with their shared memory and matrix instruction. Without --whole-fit each compiles one kernel.
RELATIVES = {
    "sm_110": (227, "UTCHMMA"),
    "gfx950": (160, "v_mfma"),
    "gfx1150": (64, "v_wmma"),
    "gfx1151": (64, "v_wmma"),
}
RELATIVES = {target: x for target, x in RELATIVES.items() if release(ARCHITECTURES[target].oldest_triton) <= TRITON}
WHOLE = KIB | {target: kib for target, (kib, _) in RELATIVES.items()}

# The arguments of `plan`, after the target.
CASES = {
    "head 160": "160, 'float16'",
    "large head": "512, 'bfloat16'",
    "float32": "4, 'float32', mask=masks.Causal()",
    "float32 head 160": "160, 'float32'",
    "head 256": "256, 'bfloat16', key_heads=2, mask=masks.Causal()",
    "every option": "64, 'bfloat16', **every_option()",
    "decode": "128, 'bfloat16', 1, key_heads=2, mask=masks.KeyLengths([9, 99]), training=False",
    "padded decode": "64, 'float16', 1, key_heads=2, training=False, **padding('mask', 'bias')",
    "jvp": "80, 'bfloat16', mask=masks.Causal(), jvp=True",
    "cross": "40, 'float16', 256, 77",
    "head 80": "80, 'float16'",
    "mask as bits": "64, 'float16', mask=dense_mask()",
}
# sm_86 gets every case. sm_90 has tiles of its own, which the GPU tier runs, so it gets the largest and the smallest.
# The other targets have sm_86's tiles. AMD's two have one compiler and 64 KiB, so they share the kinds of kernel.
# sm_100 has room for all, and gets a few that take much of its tensor memory. The rest have sm_86's matrix instructions
# and at least its memory.
# With --whole-fit, every target gets every case.
USUAL = {
    **dict.fromkeys(("sm_80", "sm_89"), ("decode",)),
    "sm_90": ("head 256", "float32", "float32 head 160", "every option", "decode", "jvp"),
    "sm_120": ("cross", "large head"),
    "sm_100": ("large head", "head 256", "decode"),
    "gfx942": ("head 160", "large head", "float32", "every option", "decode", "jvp"),
    "gfx1100": ("float32 head 160", "head 256", "decode", "padded decode", "mask as bits"),
}
STEPS_DOWN = {("gfx942", "decode")}  # three stages of 64 keys take more than 64 KiB there


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", list(WHOLE if metafunc.config.getoption("--whole-fit") else KIB))


def test_first_choices_compile_and_fit(request, target):
    is_whole = request.config.getoption("--whole-fit")
    names = CASES if is_whole else USUAL.get(target, CASES)
    plans = ", ".join(f"{name!r}: plan({target!r}, {CASES[name]})" for name in names)
    found = planned(f"{{{plans}}}", "" if is_whole or target == "sm_86" else "compile_helpers_once()")
    for name, plan in found.items():
        assert plan["backend"] == "triton", plan["text"]
        assert not plan["passed_over"] or (target, name) in STEPS_DOWN, (name, plan["passed_over"])
        assert 0 < max(plan["shared_bytes"].values()) <= WHOLE[target] * 1024, plan["text"]
        if name == "jvp":
            assert {"forward mode", "second derivatives"} <= plan["shared_bytes"].keys()
        else:
            passes = {kernel.split()[0] for kernel in plan["shared_bytes"]}
            assert passes == ({"forward"} if "decode" in name else {"forward", "backward"})
        if name == "mask as bits":
            assert plan["mask_accesses"] == ["BITS"]


def test_the_machine_code_for_gfx_and_thor_relatives_has_matrix_instructions():
    call = "plan(gpu, 16, 'float16', training=False) and matrix_instructions_on(gpu)"
    found = planned(f"{{gpu: {call} for gpu in {list(RELATIVES)}}}")
    assert found == {target: {"forward": [name]} for target, (_, name) in RELATIVES.items()}


def test_a_large_heads_backward_is_pipelined():
    call = "plan(gpu, 384, 'bfloat16', key_heads=2, mask=masks.Causal()) and main_loops(every=True)"
    for gpu, matmul in (("sm_86", "HMMA"), ("sm_90", "HGMMA")):
        loops = planned(call, f"gpu = {gpu!r}")
        assert [role for role, _ in loops].count("D_PRODUCTS") == 3
        for role, loop in loops:
            kinds = Counter(name.partition(".")[0] for name in loop)
            assert kinds[matmul], role
            assert kinds["LDGSTS"], role
            assert not any(kinds[kind] for kind in ("LDG", "LDL", "STL")), (role, kinds)
            assert sum(name.startswith("WARPGROUP.DEPBAR") for name in loop) <= 1, role


def test_decoding_under_padding_is_pipelined():
    call = "plan(gpu, 128, 'float16', 1, key_heads=heads, training=False, **padding(name))"
    calls = f"[{call} for name, heads in (('mask', 2), ('bias', 1), ('bias', 2))]"
    for target, plans in planned(f"{{gpu: {calls} for gpu in ('sm_86', 'sm_90')}}").items():
        steps = [int(re.search(r"split keys .* 16 x (\d+) tiles", plan["text"])[1]) for plan in plans]
        for keys, plan in zip(steps, plans, strict=True):
            two_tiles_each_of_keys_and_values = 2 * 2 * keys * 128 * 2
            assert plan["shared_bytes"]["forward over split keys"] >= two_tiles_each_of_keys_and_values, plan["text"]
        assert set(steps) == ({32, 64} if target == "sm_90" else {64})


def test_paged_caches_compile_and_are_pipelined(request):
    cases = [("sm_90", 1, 16, False), ("sm_86", 90, 24, True), ("gfx1100", 1, 256, False), ("sm_86", 2048, 16, False)]
    if request.config.getoption("--whole-fit"):
        cases = [(target, *case[1:]) for target in WHOLE for case in (*cases, (target, 1, 0, True))]
    for (target, *_), kernels in zip(cases, planned(f"[plan_with_cache(*case) for case in {cases}]"), strict=True):
        assert "append to the cache" in kernels
        two_tiles_each_of_keys_and_values = 2 * 2 * 64 * 128 * 2
        if target in ("sm_86", "sm_90") and "forward" not in kernels:
            assert kernels["forward over split keys"] >= two_tiles_each_of_keys_and_values


def test_decoding_a_float32_cache_fits_a_small_card():
    kernels = planned("plan_with_cache('RTX 3060', 1, 16, False, torch.float32)")
    assert 0 < kernels["forward over split keys"] <= 99 * 1024


def test_a_kernel_that_reads_an_absent_mask_is_noticed():
    """As every kernel did under Triton 3.5. Here the kernel is told of a mask that the call does not have."""
    run_code("""
        import torch, snugattn
        from snugattn._backends.triton import constexprs, signature
        from snugattn._backends.triton.variant import Access, TableKind
        from support.machine_code import absent_arguments_in_use

        masks = (TableKind(Access.ONE_ROW, torch.bool),)
        signature.specs_of = lambda build, dialect: constexprs.specs_of(
            build._replace(variant=build.variant._replace(masks=masks)), dialect
        )
        query = torch.empty(1, 1, 64, 16, dtype=torch.half, device="meta")
        snugattn.explain(query, query, query, gpu="sm_86")
        found = absent_arguments_in_use()
        assert found == [("forward", "lists.pointer"), ("forward", "scoring.masks.0.pointer")], found
    """)


def test_float32_causal_blocks_of_128_fit_99_and_64_kib(request):
    cases = [(size, dropout) for size in (4, 32, 128) for dropout in (0.0, 0.1)]
    cases = cases if request.config.getoption("--whole-fit") else [(32, 0.0), (128, 0.1)]
    call = "plan('sm_86', size, 'float32', mask=blocks(128) & masks.Causal(), dropout=dropout)"
    found = planned(f"[(kib, limit_sm_86(kib * 1024) or {call}) for kib in (99, 64) for size, dropout in {cases}]")
    for kib, plan in found:
        assert plan["backend"] == "triton", plan["text"]
        assert all(0 < plan["shared_bytes"][name] <= kib * 1024 for name in ("forward", "backward dQ dK dV"))


def test_functions_fit_small_cards(request):
    cases = [("RTX 3060", 256), ("T4", 256), ("gfx1100", 32)]
    if request.config.getoption("--whole-fit"):
        cases = [(target, size) for target in ("T4", *WHOLE) for size in (64, 128, 160, 256)]
    call = "plan(gpu, size, 'float16', dropout=0.1, **functions())"
    for (gpu, _), plan in zip(
        cases, planned(f"[{call} for gpu, size in {cases}]", "compile_helpers_once()"), strict=True
    ):
        assert plan["backend"] == "triton", plan["text"]
        assert 0 < max(plan["shared_bytes"].values()) <= {"RTX 3060": 99, "T4": 64, **WHOLE}[gpu] * 1024, plan["text"]


def test_a_clash_in_pythons_parser_costs_no_tile():
    setup = """
import ast, triton, snugattn._backends.triton.signature
parse, clashes = ast.parse, [SystemError("AST constructor recursion depth mismatch")]
def clashing(source, *rest, **options):
    if clashes and source.startswith("def query_prologue"):
        raise clashes.pop()
    return parse(source, *rest, **options)
ast.parse, triton.knobs.compilation.always_compile = clashing, True
"""
    assert planned("[plan('sm_86', 16, 'float16', training=False)['passed_over'], clashes]", setup) == [[], []]


def test_tiles_step_down_and_the_last_refusal_has_its_numbers():
    call = "limit_sm_86(n) or plan('sm_86', 80, 'float16', training=False)"
    roomy, tight, none = planned(f"[{call} for n in (101376, 25000, 1000)]")
    assert (tight["backend"], set(tight["passed_over"]), roomy["passed_over"]) == ("triton", {"forward"}, [])
    assert tight["shared_bytes"]["forward"] <= 25000 < roomy["shared_bytes"]["forward"]
    assert none["backend"] == "torch"
    assert "16 x 16 tiles, 4 warps, 1 stage needs" in none["text"]
    assert "bytes of shared memory, and the card has 1,000" in none["text"]
