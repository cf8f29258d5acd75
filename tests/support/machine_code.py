"""Reads Hopper's machine code for products whose descriptors were never set up."""

import re
import subprocess

import triton

_INSTRUCTION = re.compile(r"\s*/\*\w+\*/\s+(?P<guard>@\S+ )?\s*(?P<name>[^\s;]+)\s*(?P<operands>.*?)\s*;")


def _read(cubin):
    """(the instructions, where each label is)."""
    command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", str(cubin)]
    code, labels = [], {}
    for line in subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines():
        if line.startswith(".L_"):
            labels[line.rstrip(":")] = len(code)
        elif found := _INSTRUCTION.match(line):
            code.append(found)
    return code, labels


def _uniform_registers(instruction):
    return [int(number) for number in re.findall(r"UR(\d+)", instruction["operands"])]


def _after(instruction, constants):
    """The registers that may hold a constant. What comes from a thread's register, or from a swap, is trusted."""
    if not re.match(r"(U?P\w+, )?UR\d", instruction["operands"]):
        return constants
    (target, *sources), kind = _uniform_registers(instruction), instruction["name"].partition(".")[0]
    after = set(constants)
    for half in range(2 if re.search(r"\.64|WIDE", instruction["name"]) else 1):
        derived = kind in ("UMOV", "UIADD3", "USEL") and all(source + half in constants for source in sources)
        (after.add if derived or kind in ("R2UR", "ULOP3") else after.discard)(target + half)
    return frozenset(after)


def stray_products(cubin):
    """Those for which, on some path, the right operand's descriptor has a high half that is no constant."""
    code, labels = _read(cubin)
    known, pending = {0: frozenset()}, [0]
    while pending:
        place = pending.pop()
        guard, name, operands = code[place].groups()
        following = [labels[label] for label in re.findall(r"\.L_\w+", operands)] if name.startswith("BRA") else []
        if name not in ("BRA", "EXIT") or guard or re.search(r"P\d", operands):
            following.append(place + 1)
        after = _after(code[place], known[place])
        for other in (other for other in following if other < len(code)):
            if known.get(other) != (joined := after & known.get(other, after)):
                known[other] = joined
                pending.append(other)
    products = [(code[place], constants) for place, constants in known.items() if "GMMA" in code[place]["name"]]
    assert products
    return [one["operands"] for one, constants in products if _uniform_registers(one)[0] + 3 not in constants]
