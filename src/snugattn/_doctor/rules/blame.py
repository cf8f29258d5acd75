"""Whose code raised an error."""

import re

from .. import known
from ..pasted.tracebacks import locate
from ..snapshot import Failure, Frame

# These only pass calls on, for any package.
_PLUMBING = re.compile(
    r"torch/(_ops|_tensor|_compile|overrides|nn/modules/module|utils/(_\w+|checkpoint)|_library/.*|library|autograd/.*"
    r"|(cuda/)?amp/.*|_dynamo/.*|_functorch/.*|_subclasses/.*|cuda/(__init__|streams))\.py"
)
_LAUNCHERS = ("triton", "importlib")
_PATH = re.compile(r"[\w.:~\\/+-]{0,400}[\\/][\w.+-]{1,100}\.(?:so|pyd|dll|cuh?|h|hpp|cpp)\b")


def relevant(failure: Failure) -> list[Frame]:
    """The deepest first."""
    return [
        frame
        for frame in reversed(failure.frames)
        if frame.package not in _LAUNCHERS and not frame.file.startswith("<") and not _PLUMBING.fullmatch(frame.file)
    ]


def in_message(failure: Failure) -> str | None:
    """The package of a library or a source file that the message names."""
    words = (word for word in re.split(r"[\s\"'()]+", failure.message[:1000]) if "/" in word or "\\" in word)
    paths = (found[0] for found in map(_PATH.match, words) if found)
    return next(filter(None, (locate(path)[0] for path in paths)), None)


def brings_kernels(package: str | None) -> bool:
    return package not in (None, "torch", "snugattn", *known.CLIENTS)


def deepest_extension(failure: Failure) -> str | None:
    return next((frame.package for frame in relevant(failure) if brings_kernels(frame.package)), None)


def deepest(failure: Failure) -> str | None:
    return in_message(failure) or next((frame.package for frame in relevant(failure)), None)


def kernel_owner(failure: Failure) -> str | None:
    """Of a compiled kernel. Where no extension was called, it is torch's."""
    package = deepest(failure)
    return package if brings_kernels(package) or package == "snugattn" or not relevant(failure) else "torch"


def evidence(failure: Failure) -> list[str]:
    where = [f"in {frame.file}, {frame.function}".rstrip(", ") for frame in relevant(failure)[:1]]
    return [failure.message.partition("\n")[0][:400], *where]
