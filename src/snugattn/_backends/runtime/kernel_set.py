"""What the runtime asks of a set of kernels, and of the compiler that builds them."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from ..._core.problem import Problem
from ..._hardware.devices import Device
from ..base import Plan, Reason
from .arguments import Launch
from .self_check import Trial


class KernelRole(enum.Enum):
    """What one kernel computes. Each kernel set has a subclass, whose values are the names that users see."""


class AnyBuild(Protocol):
    """A hashable description of one kernel's code, apart from the target."""

    @property
    def role(self) -> KernelRole: ...

    @property
    def tile(self) -> object:
        """Its tile sizes and launch settings, as `explain` prints them."""


B = TypeVar("B", bound=AnyBuild)
B_co = TypeVar("B_co", bound=AnyBuild, covariant=True)


class BuiltKernel(Protocol[B_co]):
    """A build that was compiled for one device, or handed to an interpreter."""

    shared_bytes: int
    digest: str  # identifies the machine code. It is empty in an interpreter, where there is nothing to load or check
    loaded: bool

    @property
    def build(self) -> B_co: ...

    def excess(self) -> str | None:
        """What the kernel needs and the card lacks, in words, or None if it fits."""

    def load(self) -> None:
        """Puts the code on the device."""

    def bind(self, ctas: Any, *arguments: Any) -> Launch:
        """The launch of so many thread blocks (CTAs). The arguments may hold symbols and arguments.py's stand-ins."""


class Compiler(Protocol):
    def is_ready(self, build: AnyBuild, device: Device) -> bool:
        """Whether `kernel_for` would return at once."""

    def compile_ahead(self, build: B, recipe_of: Callable[[B, Device | None], Any], device: Device) -> None:
        """Returns at once, and may have the kernel compiled in the background, so that `kernel_for` is quicker."""

    def kernel_for(
        self, build: B, recipe_of: Callable[[B, Device | None], Any], device: Device
    ) -> BuiltKernel[B] | Reason:
        """The kernel, or why it did not compile."""

    def load(self, kernels: Sequence[BuiltKernel[Any]], capturing: bool) -> bool:
        """Puts the kernels on their device, or raises `Declined`. False if they must first be compiled again."""

    def notices(self) -> tuple[Reason, ...]:
        """Trouble that the compiler has worked around."""


class KernelSet(ABC, Generic[B]):
    """The kernels of one back end: which of them a problem needs, how each is built, and how they are run."""

    @abstractmethod
    def roles(self, problem: Problem, device: Device) -> Sequence[KernelRole]:
        """The problem's kernels, in the order in which they run."""

    @abstractmethod
    def candidates(self, role: KernelRole, problem: Problem, device: Device) -> Iterator[B]:
        """The builds to try for a role, best first. There are none if it is among the `dependent_builds`."""

    @abstractmethod
    def dependent_builds(self, roles: Sequence[KernelRole], chosen: Mapping[KernelRole, B]) -> list[B]:
        """The builds that follow from the tiles which the other kernels ended up with."""

    @abstractmethod
    def recipe(self, build: B, device: Device | None) -> Any:
        """The build in the form that the compiler takes. Without a device, it is for the interpreter."""

    @abstractmethod
    def trials(
        self, problem: Problem, device: Device, kernels: Mapping[KernelRole, BuiltKernel[B]]
    ) -> Iterator[Trial[KernelRole]]:
        """Small calls that these same kernels serve, for their first-use check."""

    @abstractmethod
    def plan(self, problem: Problem, device: Device, kernels: Mapping[KernelRole, BuiltKernel[B]]) -> Plan: ...
