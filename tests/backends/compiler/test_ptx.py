"""The rewrites of PTX: for narrow values, whose tiles CUDA 12.8's assembler misplaced, and for needless work."""

import pytest
import torch

from snugattn._backends.compiler.ptx import with_split_descriptors, without_operand_copies, without_repeated_barriers

from support.children import run_code
from support.sites import Site, operands
from support.versions import needs_gluon

SUMS = """
cvt.u64.u32 %rd1, %r1;
cvt.u64.u32 %rd2, %r2;
add.s64 %rd3, %rd1, 4611686293305425922;
add.s64 %rd4, %rd2, 4611686293305425922;
add.s64 %rd5, %rd2, 4611686293305425924;
"""


def test_only_an_address_with_two_layouts_is_rewritten():
    assert with_split_descriptors(SUMS) == SUMS
    lines = with_split_descriptors(SUMS + "add.s64 %rd6, %rd1, -4611685949707911136;").splitlines()
    assert lines[4:6] == SUMS.splitlines()[4:]
    assert lines[3].endswith(f"low, %rd1; add.u32 low, low, {0x20002}; mov.b64 %rd3, {{low, {0x40000040}}}; }}")
    assert lines[6].endswith(f"low, %rd1; add.u32 low, low, {0x20}; mov.b64 %rd6, {{low, {0xC0000010 - 2**32}}}; }}")


def test_only_copies_that_serve_nothing_but_the_wgmmas_after_them_are_dropped():
    copies = "".join(f"\t// begin inline asm\n\tmov.b32 %r{n}, %r{n + 10};\n\n\t// end inline asm\n" for n in (1, 2))
    wgmmas = "\twgmma.fence.sync.aligned;\n\twgmma.mma_async {%r21}, {%r1,%r2}, %rd1;\n\twgmma.commit_group;\n"
    assert without_operand_copies(copies + wgmmas) == wgmmas.replace("{%r1,%r2}", "{%r11,%r12}")
    read_later = copies + wgmmas + "\tst.shared.b32 [%r3], %r2;\n"
    overwritten = copies + wgmmas.replace("aligned;\n", "aligned;\n\tmov.b32 %r11, 0;\n")
    assert [*map(without_operand_copies, (read_later, overwritten))] == [read_later, overwritten]


def test_a_barrier_is_dropped_only_if_nothing_happens_before_the_next():
    first, second = "\tbar.sync \t3, 128;\n", "\t// begin inline asm\n\tbar.sync %r5, %r6;\n"
    wait = "\t\n{\n\t.reg .pred p;\n\tgo:\n\tmbarrier.try_wait.parity.b64 p, [%r1], %r2;\n\t@!p bra.uni go;\n}\n"
    idle = f"{wait}\n\tadd.s32 \t%r1, %r1, 8;\n{wait}"
    assert without_repeated_barriers(first + idle + second) == idle + second
    for other in (
        "\tld.shared.b32 \t%r3, [%r4];\n",
        "\tbar.arrive %r3, %r4;\n",
        "\t@%p1 bra \t$L__BB0_2;\n",
        "$L__BB0_2:\n",
    ):
        assert without_repeated_barriers(first + idle + other + second).startswith(first)
    assert without_repeated_barriers(first + idle + "\t@%p1 bar.sync %r5, %r6;\n").startswith(first)


@pytest.mark.fit
@needs_gluon
def test_every_wgmma_has_its_descriptor():
    run_code("""
    import pathlib, torch, triton, snugattn
    from snugattn._backends.compiler import compile
    from support.machine_code import stray_wgmmas

    for sizes in ((20, 20, 12), (64, 64, 32), (96, 96, 80)):
        tensors = [torch.empty(2, 2, 300, size, dtype=torch.half, device="meta") for size in sizes]
        snugattn.explain(*tensors, gpu="H100", backend="triton")
    assert len(compile._compiled) == 3
    for built in compile._compiled.values():
        files = {pathlib.Path(path).suffix: pathlib.Path(path) for path in built._kernel.metadata_group.values()}
        assert files[".cubin"].read_bytes() == built._kernel.kernel
        assert not stray_wgmmas(files[".cubin"])
        if triton.__version__.startswith(("3.6.", "3.7.")):
            assert stray_wgmmas(files[".ptx"].with_suffix(".cubin"))  # as Triton made it
    """)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "value_size"), [(20, 12), (40, 12), (64, 32), (80, 40), (96, 80), (160, 20)])
def test_a_narrower_value(size, value_size):
    with torch.device("cuda"):
        Site("cuda", "triton").check(*operands(1, 2, 150, 200, size, torch.float16, value_size=value_size))
