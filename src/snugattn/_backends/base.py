"""What dispatch asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch

from .._core.problem import Direction, Gradients, Inputs, Problem
from .._core.symbolic import Call
from .._decision import Kernel
from .._hardware.devices import Device

# Above this head size a fused kernel's tiles are so small that plain matmuls over blocks of queries are faster.
LARGEST_FUSED_HEAD = 256

PLEASE_REPORT = "Please report this, with the file that `snugattn report` writes"


class Reason(NamedTuple):
    """Why a back end declines a call, or what trouble it worked around."""

    cause: str
    remedy: str = ""  # given when the user can win the speed back, which makes it worth a warning
    passing: bool = False  # the same call may be accepted later

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}" if self.remedy else self.cause


class Declined(Exception):
    """A refusal that only compiling or checking could find."""

    def __init__(self, *reasons: Reason) -> None:
        super().__init__(*reasons)
        self.reasons = list(reasons)


class Saved(NamedTuple):
    """The arguments of backward: what forward saved, and the incoming gradients."""

    inputs: Inputs
    output: torch.Tensor
    statistics: torch.Tensor
    d_output: torch.Tensor
    d_lse: torch.Tensor | None
    directions: tuple[Direction, ...] = ()
    more_keys: bool = False  # the output and the statistics are over more keys than the inputs have


class Point(NamedTuple):
    """The arguments of forward mode (JVP): a call, its results, and the tangents of its inputs."""

    inputs: Inputs
    output: torch.Tensor
    statistics: torch.Tensor
    directions: tuple[Direction, ...]


class Plan(ABC):
    """A settled way to serve one problem. It holds no tensors."""

    method: str  # in words
    kernels: tuple[Kernel, ...] = ()
    notices: tuple[Reason, ...] = ()  # trouble that was worked around
    output_strides: tuple[int, ...] | None = None  # with which it writes the output, if those are known
    is_fused = False  # its kernels take dropout's seed from the host, and read lengths and offsets on the GPU

    @abstractmethod
    def remade(self) -> Call:
        """The call that makes this plan again. If the problem's lengths are symbols, it makes it for other lengths."""

    @abstractmethod
    def forward(self, inputs: Inputs, keep_statistics: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns (output, statistics). The latter may be None unless it is to be kept.

        Statistics are dense, (2, B, H, Lq): a row max, which is at or near the row's largest score, and the row sum of
        exp(score - row max). A sink counts as a score. A row with no score has a row max of -inf.

        Every back end saves just this, so any plan's backward can follow any plan's forward. A compiled graph then need
        not record who ran it, and saved tensors may come back with other strides.

        For a problem with a cache, the inputs are `CacheInputs`, and it appends first.
        """

    @abstractmethod
    def backward(self, saved: Saved) -> Gradients:
        """The gradients, whichever back end ran forward; with directions, their derivative along each in turn."""

    def tangent(self, point: Point) -> tuple[torch.Tensor, torch.Tensor]:
        """The derivative of (output, log-sum-exp) along each direction in turn. Only for a problem that has some."""
        raise NotImplementedError

    def scripts(self) -> tuple[Any, Any, int] | None:
        """Its forward, any backward, and their CUDA context, for the C++ module. None if the passes need Python."""
        return None


class Backend(Protocol):
    """A back end's module. Dispatch itself refuses every feature that the module does not declare."""

    FEATURES: frozenset[str]  # that it serves; see _core/features.py
    WHY_NOT: Mapping[str, str]  # for features that it lacks, where "it takes no ..." would say too little

    def reasons(self, problem: Problem, device: Device, forced: bool) -> list[Reason]:
        """Its other reasons not to serve the problem. Unless it is forced, being slower than a later one counts."""

    def plan(self, problem: Problem, device: Device, forced: bool, to_run: bool) -> Plan:
        """Returns the plan, or raises `Declined`. Unless `to_run`, it is only explained, and the GPU may be absent."""
