"""`triton.compile`, with the rewrites of ptx.py and turing.py, and a quicker way back to a kernel in Triton's cache.

Triton's own key hashes its 400 MB library, which takes every process nearly half a second. This index knows the
library by its size and date instead. Any trouble with it just means asking Triton.
"""

import contextlib
import functools
import hashlib
import json
import os
import struct
import sys
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.cache import get_cache_manager

from ..._version import __version__
from . import ptx, turing

_COMPILER_SETTINGS = ("TRITON_", "LLVM_", "MLIR_", "DISABLE_", "PTXAS_", "NVPTX_", "AMDGCN_")
_ELF_HEADER = struct.Struct("<4s28x2Q6x4H")


class Request(NamedTuple):
    """All that decides a kernel's machine code."""

    source: ASTSource
    target: GPUTarget
    options: dict[str, Any]
    # If there are any, the PTX is respelt for Turing and assembled for each of these capabilities. The last is kept.
    respelt_for: tuple[int, ...] = ()


@functools.cache
def _compiler() -> tuple[object, ...] | None:
    """What identifies this installation of Triton, or None if its library is not where it has always been."""
    path = getattr(sys.modules.get("triton._C.libtriton"), "__file__", None)
    if path is None:
        return None
    library = Path(path).stat()
    return __version__, triton.__version__, path, library.st_size, library.st_mtime_ns


def _files(kernel: CompiledKernel) -> dict[str, str]:
    """The paths of a kernel's files in Triton's cache, by name. In Triton 3.4 a kernel does not list them."""
    found = getattr(kernel, "metadata_group", None) or get_cache_manager(kernel.hash).get_group(f"{kernel.name}.json")
    return dict(found or {})


def _assembled(text: str, target: GPUTarget, options: dict[str, Any]) -> bytes:
    backend = make_backend(target)
    return backend.make_cubin(text, {}, backend.parse_options(options), target.arch)  # type: ignore[no-any-return]


def _mended(text: str, source: ASTSource) -> str:
    if source.fn.is_gluon():
        text = ptx.without_repeated_barriers(ptx.without_operand_copies(text))
    return ptx.with_split_descriptors(text)


def _compile(request: Request) -> CompiledKernel:
    source, target, options, respelt_for = request
    kernel = triton.compile(source, target, options)
    text = kernel.asm.get("ptx", "")
    if respelt_for:
        text, stem = turing.respelt(text), f"respelt-for-{respelt_for[-1]}"
        *_, code = (_assembled(text, GPUTarget("cuda", capability, 32), options) for capability in respelt_for)
    elif "wgmma" in text and (mended := _mended(text, source)) != text:
        code, stem = _assembled(mended, target, options), "mended"
    else:
        return kernel
    path = get_cache_manager(kernel.hash).put(code, f"{stem}.cubin")
    files = {name: path if name.endswith(".cubin") else other for name, other in _files(kernel).items()}
    return CompiledKernel(source, files, kernel.hash)


def digest_of(kernel: CompiledKernel) -> str:
    return hashlib.sha256(kernel.kernel).hexdigest()


def _is_whole(code: bytes) -> bool:
    """Whether an ELF file has both its tables, one of which comes last."""
    if len(code) < _ELF_HEADER.size:
        return False
    magic, segments, sections, *sizes = _ELF_HEADER.unpack_from(code)
    end = max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
    return bool(magic == b"\x7fELF" and end <= len(code))


def _entry(request: Request) -> Path:
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_COMPILER_SETTINGS))
    key = hashlib.sha256(repr((_compiler(), request.source.hash(), *request[1:], settings)).encode()).hexdigest()
    return Path(triton.knobs.cache.dir) / "snugattn" / f"{key}.json"


def awaits(request: Request) -> bool:
    """Whether the cache lacks the kernel, and would be consulted for it."""
    return not triton.knobs.compilation.always_compile and not _entry(request).exists()


def compile_kernel(request: Request) -> CompiledKernel:
    """Compiles, or finds the kernel in the cache. Damaged code there could crash the card, so it raises ValueError."""
    entry = _entry(request)
    kernel, digest = None, None
    if _compiler() and not triton.knobs.compilation.always_compile:
        with contextlib.suppress(Exception):
            files, name, digest = json.loads(entry.read_text(encoding="utf-8"))
            kernel = CompiledKernel(request.source, files, name)
    if kernel is not None and digest_of(kernel) == digest:
        return kernel
    altered = kernel and digest_of(kernel)
    kernel = _compile(request)
    if digest_of(kernel) == altered or not _is_whole(kernel.kernel):
        raise ValueError("a kernel's code was altered")
    with contextlib.suppress(OSError):
        entry.parent.mkdir(exist_ok=True)
        entry.write_text(json.dumps([_files(kernel), kernel.hash, digest_of(kernel)]), encoding="utf-8")
    return kernel
