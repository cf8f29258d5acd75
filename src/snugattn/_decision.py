"""What dispatch chose and why, as users see it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    name: str
    shared_bytes: int  # as the compiler reports it
    _tile: str

    def __str__(self) -> str:
        return f"{self.name:<27} {self.shared_bytes:>7,} bytes of shared memory  {self._tile}"


@dataclass(frozen=True, repr=False)
class Decision:
    """Which back end serves a call, with which of our kernels, and why those ahead of it declined."""

    backend: str
    kernels: tuple[Kernel, ...]
    declined: dict[str, list[str]]
    _device: str
    _method: str
    left_to_pytorch: bool = False  # by the drop-in function. `backend` is then what `attention` would use
    _in_pytorchs_place: str = ""
    precision: str = "exact"  # at which the call is served
    why_exact: tuple[str, ...] = ()  # if "int8" was permitted

    def __repr__(self) -> str:
        lines = [f"On {self._device}", f"served by {self.backend}: {self._method}"]
        lines += [f"  {kernel}" for kernel in self.kernels]
        if self.why_exact:
            lines.append("exact, although int8 is permitted:")
            lines += [f"  - {reason}" for reason in self.why_exact]
        for backend, reasons in self.declined.items():
            lines.append(f"declined by {backend}:")
            lines += [f"  - {reason}" for reason in reasons]
        if self._in_pytorchs_place:
            lines.append(f"In PyTorch's place, snugattn {self._in_pytorchs_place}")
        return "\n".join(lines)


class Unsupported(RuntimeError):
    """A back end that was forced cannot serve the call. The message gives every reason."""


# Pickles and tracebacks name a class by its module. A Decision's pickle also names `Kernel`, which must stay here.
Decision.__module__ = Unsupported.__module__ = "snugattn"
