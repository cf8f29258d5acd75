"""Turing's kernels, which are sm_80's respelt. Under SNUGATTN_PRETEND_GPU=T4 the whole GPU tier runs them."""

import pytest
import torch

import snugattn
from snugattn import masks
from snugattn._backends import triton
from snugattn._backends.compiler.turing import respelt
from snugattn._core.problem import Inputs, Needs, Options, Problem
from snugattn._hardware import cards, devices

from support.kv_caches import Scene
from support.planning import planned
from support.sites import Site, operands
from support.versions import TRITON, needs_triton

# The arguments of `plan`, after the card.
USUAL = {
    "head 64": "64, 'float16'",
    "masks": "16, 'float16', mask=dense_mask(), dropout=0.1, softcap=9.0, training=False",
    "padded decode": "128, 'float16', 1, key_heads=2, training=False, **padding('mask', 'bias')",
}
OTHERS = {
    **{f"head {size}": f"{size}, 'float16'" for size in (4, 40, 80, 96, 128, 160, 256, 512)},
    **{f"cross {size}": f"{size}, 'float16', 4096, 77" for size in (40, 64, 80, 128, 160)},
    **{f"causal {size}": f"{size}, 'float16', key_heads=2, mask=masks.Causal()" for size in (64, 128, 256)},
    **{f"jvp {size}": f"{size}, 'float16', jvp=True" for size in (64, 80, 128, 256)},
    **{f"decode {size}": f"{size}, 'float16', 1, key_heads=2, training=False" for size in (64, 256)},
    **{f"dropout {size}": f"{size}, 'float16', dropout=0.1, **padding('mask')" for size in (64, 128)},
    "every option": "40, 'float16', **every_option(torch.float16)",
    "mask as bits": "64, 'float16', mask=dense_mask()",
    "small blocks": "64, 'float16', mask=blocks(32)",
    "tiny": "40, 'float16', 16, 16",
}


@pytest.mark.fit
@needs_triton
def test_first_choices_assemble_for_sm_75_and_fit(request):
    cases = USUAL | OTHERS if request.config.getoption("--whole-fit") else USUAL
    plans = ", ".join(f"{name!r}: plan('T4', {arguments})" for name, arguments in cases.items())
    found, cached, loops = planned(f"[{{{plans}}}, plan_with_cache('T4', 1, 16, False, torch.float16), main_loops()]")
    if TRITON < (3, 5) and "jvp 256" in found:  # its smallest double backward is 256 bytes too large
        assert found.pop("jvp 256")["backend"] == "tiled"
    for name, plan in found.items():
        assert (plan["backend"], plan["passed_over"]) == ("triton", []), (name, plan["text"])
        assert 0 < max(plan["shared_bytes"].values()) <= 64 * 1024, plan["text"]
    assert "append to the cache" in cached
    assert {role for role, _ in loops} >= {"FORWARD", "BACKWARD", "DECODE"}
    assert {name for _, loop in loops for name in loop if "MMA" in name} == {"HMMA.1688.F32"}


@pytest.mark.fit
@needs_triton
def test_the_assembler_prefetches_the_next_tile_and_spills_only_as_the_manual_says(request):
    for size in (40, 64, 80, 128, 160) if request.config.getoption("--whole-fit") else (64,):
        loops = planned(f"plan('T4', {size}, 'float16') and main_loops()")
        assert len(loops) == 2
        for role, loop in loops:
            kinds = [name.partition(".")[0] for name in loop]
            assert "HMMA" in kinds[kinds.index("LDG") :], (size, role)
            most = len(kinds) // 20 if TRITON < (3, 5) else int((size, role) == (128, "BACKWARD") and TRITON >= (3, 7))
            assert kinds.count("LDL") + kinds.count("STL") <= most, (size, role)


@pytest.mark.fit
@needs_triton
def test_a_kernel_with_anything_newer_left_in_it_is_declined(tmp_path):
    setup = """
import sys
from snugattn._backends.compiler import turing
del turing._PATTERNS[next(pattern for pattern in turing._PATTERNS if "f16x2" in pattern.pattern)]
from snugattn._backends.triton.heuristics import tile_choice
candidates = tile_choice.candidates
tile_choice.candidates = lambda *given: iter([next(candidates(*given))])
query, sys.stdout = torch.empty(1, 1, 64, 16, dtype=torch.half, device="meta"), sys.stderr  # Triton prints the PTX
decision, sys.stdout = snugattn.explain(query, query, query, gpu="T4"), sys.__stdout__
"""
    backend, reasons = planned("[decision.backend, decision.declined['triton']]", setup, TRITON_CACHE_DIR=tmp_path)
    assert backend == "torch"
    assert "could not compile forward (PTXASError" in reasons[0] or "CalledProcessError" in reasons[0], reasons


@pytest.mark.parametrize(
    "instruction",
    [
        "@%p1 cvt.rn.f16x2.f32 %r1, %r2, %r3;",
        "cvt.rn.relu.f16x2.f32 %r1, %r2, %r3;",
        "redux.sync.max.s32 %r1, %r2, 65535;",
        "redux.sync.max.s32 %r1, %r2, %r3;",
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 { %r1 }, { %r2 }, { %r3 }, { %r1 };",
    ],
)
def test_a_form_that_is_not_recognised_is_left_for_the_assembler_to_refuse(instruction):
    assert respelt(f".target sm_80\n\t{instruction}\n") == f".target sm_75\n\t{instruction}\n"


@pytest.mark.parametrize(
    ("name", "has_them"),
    [
        *((name, True) for name in ("Tesla T4", "NVIDIA T4G", "GRID T4-16Q", "NVIDIA GeForce RTX 2060 SUPER")),
        *((name, True) for name in ("Quadro RTX 4000 with Max-Q Design", "TITAN RTX", "NVIDIA CMP 40HX", "sm_75")),
        *((name, False) for name in ("NVIDIA GeForce GTX 1660 Ti", "NVIDIA T400 4GB", "Quadro T1000", "NVIDIA T1200")),
        *((name, False) for name in ("GeForce MX450", "NVIDIA CMP 30HX", "Graphics Device", "")),
    ],
)
def test_only_cards_that_are_known_to_have_tensor_cores_get_our_kernels(name, has_them):
    assert bool(cards.architecture_of(name, "sm_75").oldest_triton) == has_them


@pytest.mark.parametrize(
    ("card", "dtype", "bias", "reason"),
    [
        ("GTX 1660", torch.float16, None, "this card has no tensor cores"),
        ("T4", torch.float32, None, "on Turing it takes only float16"),
        ("T4", torch.bfloat16, None, "on Turing it takes only float16"),
        ("T4", torch.float16, torch.bfloat16, "on Turing it takes no bias in bfloat16"),
    ],
)
def test_what_turing_has_no_instruction_for_is_borrowed(card, dtype, bias, reason):
    query = torch.empty(1, 2, 64, 64, dtype=dtype, device="meta")
    decision = snugattn.explain(query, query, query, bias=bias and query.to(bias), gpu=card)
    assert decision.backend != "triton"
    assert decision.declined["triton"][0].startswith(reason)


def is_left_to_pytorch(inputs, needs, **options):
    problem = Problem.of(inputs, Options(0.1, **options), needs)
    return any("as fast" in reason.cause for reason in triton.reasons(problem, devices.named("T4"), False))


def test_a_plain_forward_at_the_widest_heads_keeps_pytorchs_kernel():
    query = torch.empty(2, 8, 4096, 256, dtype=torch.half, device="meta")

    def is_left(query, key, **options):
        return is_left_to_pytorch(Inputs(query, key, key), Needs(), **options)

    assert is_left(query, query)
    assert not is_left(query[..., :160], query[..., :160])
    assert not is_left(query[:, :, :1], query)
    assert not is_left(query, query, softcap=9.0)


def test_a_trained_bias_alone_keeps_pytorchs_kernel():
    query, bias = (torch.empty(size, 8, 64, 64, dtype=torch.half, device="meta") for size in (2, 1))

    def is_left(bias, needs, **options):
        return is_left_to_pytorch(Inputs(query, query, query, bias), needs, **options)

    assert is_left(bias, Needs(bias=True))
    assert not is_left(bias, Needs(query=True))
    assert not is_left(bias.float(), Needs(bias=True))
    assert not is_left(bias, Needs(bias=True), dropout=0.1)


@pytest.mark.gpu
class TestOnAPretendedT4:
    @pytest.fixture(autouse=True)
    def t4(self, monkeypatch):
        monkeypatch.setenv("SNUGATTN_PRETEND_GPU", "T4")
        with torch.device("cuda"):
            yield

    @pytest.mark.parametrize("size", [6, 36, 64, 128, 160, 256])  # rows are copied 4, 8 and 16 bytes at a time
    def test_each_head(self, size):
        Site("cuda", "triton").check(*operands(2, 4, 700, 333, size, torch.float16, key_heads=2), causal="top_left")

    def test_many_sequences_that_overhang_a_tile(self):
        Site("cuda", "triton").check(*operands(16, 12, 77, 77, 64, torch.float16), causal="top_left")

    def test_a_mask_a_bias_and_dropout(self):
        options = {"mask": torch.rand(300, 320) < 0.7, "bias": torch.randn(4, 300, 320).half(), "dropout": 0.2}
        Site("cuda", "triton").check(*operands(2, 4, 300, 320, 64, torch.float16), **options)

    def test_derivatives(self):
        Site("cuda", "triton").check(*operands(1, 2, 200, 300, 64, torch.float16), moving=("query", "key", "value"))

    def test_a_paged_cache(self):
        Scene([1100, 30], [1, 1], sizes=(128, 128), page_size=16).check("triton", [(None, 0, "bottom_right")])

    def test_default_dispatch_chooses_them(self):
        query = torch.randn(2, 8, 512, 64).half()
        assert snugattn.explain(query, query, query, mask=masks.Causal()).backend == "triton"
