"""Reads compiled kernels for the faults that compilers have had."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

from snugattn._backends.compiler import compile
from snugattn._backends.compiler.recipe import Scalar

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


def stray_wgmmas(cubin):
    """The wgmmas for which, on some path, the right operand's descriptor has a high half that is no constant."""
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
    wgmmas = [(code[place], constants) for place, constants in known.items() if "GMMA" in code[place]["name"]]
    assert wgmmas
    return [one["operands"] for one, constants in wgmmas if _uniform_registers(one)[0] + 3 not in constants]


def instructions_of(built):
    """(the full names of an NVIDIA kernel's instructions, the ranges of them that its loops cover)."""
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder) / "kernel.cubin").write_bytes(built._kernel.kernel)
        code, labels = _read(cubin)
    jumps = [(labels[x], end) for end, one in enumerate(code) for x in re.findall(r"\.L_x_\w+", one["operands"])]
    return [one["name"] for one in code], [slice(start, end) for start, end in jumps if start < end]


def matmul_loops(names, loops):
    """The loops with a matmul. A wait for an mbarrier retries from the kernel's end, and its jump back is no loop."""
    return [loop for loop in loops if any("MMA" in name for name in names[loop]) and "EXIT" not in names[loop]]


def spills_in_wgmma_loops(built):
    """The number of instructions that spill or reload a register, in the innermost loops that have a wgmma."""
    if "wgmma" not in built._kernel.asm["ptx"]:
        return 0
    names, loops = instructions_of(built)
    loops = matmul_loops(names, loops)
    inner = [a for a in loops if not any(a.start <= b.start and b.stop <= a.stop and a != b for b in loops)]
    return sum(name.startswith(("LDL", "STL")) for loop in inner for name in names[loop])


def matrix_instructions(built):
    """The names of the tensor-core instructions in a kernel's machine code, without their shapes and types."""
    if "amdgcn" in built._kernel.asm:
        return set(re.findall(r"^\s*(v_mfma|v_wmma)_", built._kernel.asm["amdgcn"], re.MULTILINE))
    return {name for full in instructions_of(built)[0] if (name := full.partition(".")[0]).endswith("MMA")}


def _parameters(tree, name):
    """The dotted names of the run-time parameters in nested tuples."""
    if isinstance(tree, tuple):
        labels = getattr(tree, "_fields", range(len(tree)))
        return [x for label, field in zip(labels, tree, strict=True) for x in _parameters(field, f"{name}.{label}")]
    return [name] * isinstance(tree, Scalar)


def _absent(variant):
    """The pointers for which a launch of this variant has no tensor."""
    present = {
        "scoring.masks.0.pointer": variant.masks,
        "scoring.bias.pointer": variant.bias,
        "scoring.alibi.pointer": variant.alibi,
        "scoring.dropout.seed": variant.dropout,
        "tangents.bias.pointer": variant.bias_tangent,
        "sinks.pointer": variant.sinks,
        "d_lse": variant.lse_gradient,
        **dict.fromkeys(
            ("lists.pointer", "query_lists.pointer", "schedule.lists.pointer"), variant.masks or variant.rule
        ),
        "builder.version": variant.rule,
        "d_learnt.pointer": variant.learns,
        "sizes.table": variant.lengths or variant.packed,
        "schedule.table": variant.packed or variant.masks,
        "deltas": variant.sinks,
        "sizes.table.pages": variant.cache and variant.cache.pages,
        "sizes.table.offsets": variant.cache and variant.cache.offsets,
    }
    return {name for name, given in present.items() if not given}


def absent_arguments_in_use():
    """(kernel, parameter) for each absent pointer that a kernel compiled in this process does anything with."""
    found = []
    for built in (x for x in compile._compiled.values() if isinstance(x, compile.Compiled)):
        recipe, text = built._recipe, built._kernel.asm["ttgir"]
        arguments = zip(recipe.function.arg_names, recipe._arguments(), strict=True)
        names = [name for label, tree in arguments for name in _parameters(tree, label)]
        header, body = text[text.index("tt.func public") :].split("\n", 1)
        values = re.findall(r"(%[\w.$-]+): ", header)
        # A TMA descriptor comes with its shape and strides, as further parameters.
        widths = [2 * kind.partition("]")[0].count(",") + 3 if "<" in kind else 1 for kind in recipe.types()]
        assert len(values) == sum(widths), header
        used = set(re.findall(r"%[\w.$-]+", body))
        for place, name in enumerate(names):
            if name in _absent(built.build.variant) and values[sum(widths[:place])] in used:
                found.append((built.build.role.value, name))
    return found
