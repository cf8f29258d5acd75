"""Builds the libraries in this folder: python build.py. It needs nvcc 13, gcc and MinGW's x86-64 gcc.

They are kept in the repository, so that the tests need none of those. Nothing loads them.
"""

import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
MINGW = "x86_64-w64-mingw32-gcc"

# One list of targets for each source file, which becomes one container.
LIBRARIES = {
    "ampere": [["sm_80"]],
    "wide": [["sm_75", "sm_80", "sm_90"]],
    "mixed": [["sm_75", "sm_86", "compute_86"], ["sm_90a", "sm_100f"]],
}


def gencode(targets):
    return [f"-gencode=arch=compute_{target.partition('_')[2]},code={target}" for target in targets]


def kernel(name):
    return f"__global__ void {name}(float *x) {{ x[threadIdx.x] += 1; }}\n"


def run(folder, *command):
    subprocess.run([str(word) for word in command], cwd=folder, check=True)


def cuda_library(output, containers, *options, host=""):
    with tempfile.TemporaryDirectory() as folder:
        for index, targets in enumerate(containers):
            Path(folder, f"{index}.cu").write_text(kernel(f"add_{index}") + (host if index == 0 else ""))
            run(folder, "nvcc", "-c", "-Xcompiler=-fPIC", *gencode(targets), *options, f"{index}.cu")
        objects = [f"{index}.o" for index in range(len(containers))]
        run(folder, "nvcc", "-shared", "-Xlinker=-s", f"-cudart={'static' if host else 'none'}", *objects, "-o", output)


def linked_pair(folder, compiler, torch, extension, source=""):
    """An extension that wants two of torch's symbols, and a torch that has one of them."""
    functions = ["void _ZN3c104keptEv(void) {}\n", "void _ZN3c104goneEv(void) {}\n"]
    caller = "void _ZN3c104keptEv(void), _ZN3c104goneEv(void);\nvoid call(void) { _ZN3c104keptEv(); _ZN3c104goneEv(); }"
    for name, text in {"then.c": "".join(functions), "now.c": functions[0], "extension.c": caller + source}.items():
        Path(folder, name).write_text(text)
    shared = [compiler, "-shared", "-fPIC", "-s", "-nostdlib", "-Wl,-e,0"]
    run(folder, *shared, "then.c", "-o", torch)
    run(folder, *shared, "extension.c", "-L.", f"-l:{torch}", "-o", HERE / extension)
    run(folder, *shared, "now.c", "-o", HERE / torch)


def main():
    for name, containers in LIBRARIES.items():
        cuda_library(HERE / f"{name}.so", containers)
    with tempfile.TemporaryDirectory() as folder:
        linked_pair(folder, "gcc", "libtorch_cpu.so", "extension.so")
        Path(folder, "kernel.cu").write_text(kernel("add"))
        run(folder, "nvcc", "-fatbin", *gencode(["sm_86", "sm_90a"]), "kernel.cu")
        section = '\n__asm__(".section .nv_fatb, \\"dr\\"\\n.incbin \\"kernel.fatbin\\"\\n.text");\n'
        linked_pair(folder, MINGW, "torch_cpu.dll", "extension.pyd", section)


if __name__ == "__main__":
    main()
