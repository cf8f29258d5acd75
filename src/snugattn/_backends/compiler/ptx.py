"""Rewrites the PTX around wgmmas: for a fault in the ptxas of Triton 3.6 and 3.7, and for two of Triton's habits.

A wgmma finds a tile in shared memory by a 64-bit matrix descriptor: the tile's address plus a constant, whose high half
says how the tile is laid out. When tiles of two widths use one address in turn, ptxas may lose its copy of that
address, and the wgmma reads outside shared memory. That ends the process, so no first-use check can catch it.

The sum never carries into its high half. Written as two halves, it is assembled correctly.

Triton 3.9 copies an operand that a wgmma takes from registers, so one that stays there needs twice as many. The Gluon
kernels have none to spare, and need no copy, since they wait for a wgmma before they change its operands.

Triton puts a barrier for the warpgroup before a wait for an mbarrier. It cannot see that a Gluon kernel often goes on
to a named barrier, in inline assembly, at which the warpgroup meets anyway. That costs forward about 1% (H200).
"""

import re
from collections import Counter, defaultdict

_WIDENED = re.compile(r"cvt\.u64\.u32\s+(%rd\d+),")
_SUM = re.compile(r"add\.s64\s+(?P<descriptor>%rd\d+), (?P<address>%rd\d+), (?P<constant>-?\d{10,});")
_COPY = re.compile(r"\t// begin inline asm\n(?:\t\.loc.*\n)?\tmov\.b32 (%r\d+), (%r\d+);\s+// end inline asm\n")
_COPIES = re.compile(rf"(?P<copies>(?:{_COPY.pattern})+)(?P<wgmmas>\twgmma\.fence(?s:.*?)wgmma\.commit_group)")
_REGISTER = re.compile(r"%r\d+")
_ARITHMETIC = r"\t?(?://.*|\.loc.*|(?:add|sub|mul|mad|shl|shr|bfe|and|or|xor|mov|cvt|selp|setp)\..*;)?\n"
_MBARRIER_WAIT = r"\{\s*\.reg \.pred \w+;\s*\w+:\s*mbarrier\.try_wait.*;\s*@!\w+ bra\.uni \w+;\s*\}\n"
_REPEATED_BARRIER = re.compile(rf"\tbar\.sync \t\d+, 128;\n(?=(?:{_ARITHMETIC}|{_MBARRIER_WAIT})*\tbar\.sync %r)")


def without_operand_copies(ptx: str) -> str:
    """The PTX in which each run of wgmmas reads its operands themselves, in place of the copies just before it."""
    mentions = Counter(_REGISTER.findall(ptx))

    def uncopied(found: re.Match[str]) -> str:
        originals, within = dict(_COPY.findall(found["copies"])), Counter(_REGISTER.findall(found["wgmmas"]))
        if any(within[original] or mentions[copy] != within[copy] + 1 for copy, original in originals.items()):
            return found[0]
        return _REGISTER.sub(lambda register: originals.get(register[0], register[0]), found["wgmmas"])

    return _COPIES.sub(uncopied, ptx)


def without_repeated_barriers(ptx: str) -> str:
    """The PTX less each warpgroup barrier from which only arithmetic and mbarrier waits lead to a named barrier."""
    return _REPEATED_BARRIER.sub("", ptx)


def with_split_descriptors(ptx: str) -> str:
    """The PTX with each descriptor built from two halves, wherever its address is given several layouts."""
    widened = set(_WIDENED.findall(ptx))
    layouts = defaultdict(set)
    for found in _SUM.finditer(ptx):
        layouts[found["address"]].add(int(found["constant"]) >> 32)

    def in_halves(found: re.Match[str]) -> str:
        descriptor, address, constant = found.groups()
        if address not in widened or len(layouts[address]) == 1:
            return found[0]
        high, low = divmod(int(constant), 1 << 32)
        return (
            f"{{ .reg .b32 low; cvt.u32.u64 low, {address}; add.u32 low, low, {low}; "
            f"mov.b64 {descriptor}, {{low, {high}}}; }}"
        )

    return _SUM.sub(in_halves, ptx)
