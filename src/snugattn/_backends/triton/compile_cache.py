"""`triton.compile`, with descriptors.py's mending, and a quicker way back to a kernel in Triton's cache.

Triton's own key hashes its 400 MB library, which takes every process nearly half a second. This index knows the
library by its size and date instead. Any trouble with it just means asking Triton.
"""

import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import triton
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.cache import get_cache_manager

from ..._version import __version__
from . import descriptors

_COMPILER_SETTINGS = ("TRITON_", "LLVM_", "MLIR_", "DISABLE_", "PTXAS_", "NVPTX_", "AMDGCN_")


@functools.cache
def _compiler() -> tuple[object, ...]:
    library = Path(libtriton.__file__).stat()
    return __version__, triton.__version__, libtriton.__file__, library.st_size, library.st_mtime_ns


def _compile(source: ASTSource, target: GPUTarget, options: dict[str, Any]) -> CompiledKernel:
    kernel = triton.compile(source, target, options)
    ptx = kernel.asm.get("ptx", "")
    if "wgmma" not in ptx or (mended := descriptors.mended(ptx)) == ptx:
        return kernel
    backend = make_backend(target)
    code = backend.make_cubin(mended, {}, backend.parse_options(options), target.arch)
    path = get_cache_manager(kernel.hash).put(code, "mended.cubin")
    files = {name: path if name.endswith(".cubin") else other for name, other in kernel.metadata_group.items()}
    return CompiledKernel(source, files, kernel.hash)


def compile_kernel(source: ASTSource, target: GPUTarget, options: dict[str, Any]) -> CompiledKernel:
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_COMPILER_SETTINGS))
    key = hashlib.sha256(repr((_compiler(), source.hash(), target, options, settings)).encode()).hexdigest()
    entry = Path(triton.knobs.cache.dir) / "snugattn" / f"{key}.json"
    if not triton.knobs.compilation.always_compile:
        with contextlib.suppress(Exception):
            return CompiledKernel(source, *json.loads(entry.read_text(encoding="utf-8")))
    kernel = _compile(source, target, options)
    with contextlib.suppress(OSError, AttributeError):
        entry.parent.mkdir(exist_ok=True)
        entry.write_text(json.dumps([kernel.metadata_group, kernel.hash]), encoding="utf-8")
    return kernel
