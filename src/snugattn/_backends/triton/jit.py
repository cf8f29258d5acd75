"""Makes a Triton function of generated source."""

import functools
import hashlib
import linecache
from typing import Any

import triton

from .kernels.common import elementwise


@functools.cache
def jitted(source: str) -> Any:
    """The function is named after its source, and Triton's cache knows a kernel's constants by their source too."""
    name = f"function_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    source, path = source.replace("NAME", name), f"<snugattn {name}>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path  # where Triton reads it
    names = dict(vars(elementwise))
    exec(compile(source, path, "exec"), names)
    return triton.jit(names[name])
