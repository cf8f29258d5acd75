"""Respells sm_80's PTX for Turing (sm_75), whose tensor cores Triton does not use.

Four instructions of a float16 kernel are newer than Turing. Any other that is, and any form of these four that is not
recognised here, stays as it is. The assembler then refuses the kernel, since it is told that the target is sm_75.
"""

import re
from collections.abc import Callable

_LIST = r"\{\s*([^{}]+?)\s*\}"
_WORD = r"(%\w+|[-\w]+)"
_ADDRESS = r"\[\s*([^\]]+?)\s*\]"
_GUARD = r"(?:@(%p\d+)\s+)?"
_HALF_MMA = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"


def _two_mmas(result: str, left: str, right: str, addend: str) -> str:
    """An m16n8k16 MMA as two of m16n8k8. Its operands list the registers of the first half of k first."""
    (a0, a1, a2, a3), (b0, b1), partial = left.split(","), right.split(","), "{sum0, sum1, sum2, sum3}"
    return (
        f".reg .f32 sum<4>; {_HALF_MMA} {partial}, {{{a0},{a1}}}, {{{b0}}}, {{{addend}}}; "
        f"{_HALF_MMA} {{{result}}}, {{{a2},{a3}}}, {{{b1}}}, {partial};"
    )


def _two_conversions(result: str, high: str, low: str) -> str:
    return (
        f".reg .b16 low, high; cvt.rn.f16.f32 low, {low}; cvt.rn.f16.f32 high, {high}; mov.b32 {result}, {{low, high}};"
    )


def _butterfly(operation: str, result: str, value: str) -> str:
    """A reduction over a whole warp, by shuffles."""
    steps = (f"shfl.sync.bfly.b32 other, own, {1 << n}, 31, -1; {operation} own, own, other;" for n in range(5))
    return f".reg .b32 own, other; mov.b32 own, {value}; {' '.join(steps)} mov.b32 {result}, own;"


def _copy_through_registers(guard: str | None, target: str, source: str, size: str, read_size: str) -> str:
    """An asynchronous copy to shared memory as a load and a store. Triton has it read all of its bytes, or none.

    The load is marked read-only, which holds for all that a main loop reads. The assembler may then move it up past
    the barriers, to the start of the step before its store, so that the next tile is prefetched through registers.
    """
    words = [f"word{n}" for n in range(int(size, 0) // 4)]
    vector, data = f".v{len(words)}" if len(words) > 1 else "", f"{{{', '.join(words)}}}"
    zeros = " ".join(f"mov.b32 {word}, 0;" for word in words)
    reads = f"setp.ne.and.b32 reads, {read_size}, 0, {guard};" if guard else f"setp.ne.b32 reads, {read_size}, 0;"
    return (
        f".reg .b32 word<4>; .reg .pred reads; {reads} {zeros} @reads ld.global.nc{vector}.b32 {data}, [{source}]; "
        f"{f'@{guard} ' if guard else ''}st.shared{vector}.b32 [{target}], {data};"
    )


# Each instruction's pattern, and what takes its groups and returns its replacement.
_RESPELLINGS: dict[str, Callable[..., str]] = {
    rf"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.f16\.f16\.f32\s+{_LIST}, {_LIST}, {_LIST}, {_LIST}": _two_mmas,
    rf"cvt\.rn\.f16x2\.f32\s+{_WORD}, {_WORD}, {_WORD}": _two_conversions,
    rf"redux\.sync\.(\w+\.[sub]32)\s+{_WORD}, {_WORD}, -1": _butterfly,
    rf"{_GUARD}cp\.async\.c[ag]\.shared\.global\s+{_ADDRESS}, {_ADDRESS}, {_WORD}, {_WORD}": _copy_through_registers,
    r"cp\.async\.(?:commit_group|wait_group\s+\d+)": lambda: "",  # every copy has finished already
}
# An instruction must start its line, so that no predicate before it is overlooked.
_PATTERNS = {re.compile(rf"^[ \t]*{pattern}\s*;", re.MULTILINE): spell for pattern, spell in _RESPELLINGS.items()}
_ALL_LANES = re.compile(r"mov\.[bus]32\s+(%r\d+), -1;")
_LANES_IN_A_REGISTER = re.compile(r"(redux\.sync\S+\s+\S+, \S+, )(%r\d+);")


def respelt(ptx: str) -> str:
    all_lanes = set(_ALL_LANES.findall(ptx))
    ptx = _LANES_IN_A_REGISTER.sub(lambda found: f"{found[1]}-1;" if found[2] in all_lanes else found[0], ptx)
    for pattern, spell in _PATTERNS.items():
        ptx = pattern.sub(lambda found: f"\t{{ {spell(*found.groups())} }}", ptx)  # noqa: B023 - used at once
    return re.sub(r"^\.target sm_80\b", ".target sm_75", ptx, flags=re.MULTILINE)
