"""A build as Triton's compiler takes it: the kernel, each argument's type and divisor, and the compiler's options.

Stating these ourselves, where Triton would infer them from one call's values, is what allows compiling for a card
that is not here, and keeps a length that happens to be 1 or a multiple of 16 from causing another compile.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton.compiler import ASTSource

from ..._core.symbolic import leaves, map_leaves

TYPE_NAMES = {
    torch.bool: "u8",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
}


@dataclass(frozen=True)
class Scalar:
    """A run-time parameter: its type in Triton's words, and a number that always divides its value."""

    type: str
    divisor: int = 1


COUNT = Scalar("i32")
STRIDE = Scalar("i64")
FLOAT = Scalar("fp32")


def pointer(dtype: torch.dtype, alignment: int = 1) -> Scalar:
    return Scalar(f"*{TYPE_NAMES[dtype]}", min(alignment * dtype.itemsize, 16))


keyed_functions: list[Any] = []  # those that `fix_keys` has been given, in its order


def fix_keys(*functions: Any) -> None:
    """Computes the kernels' cache keys in a fixed order.

    A key depends on which of the kernel's helpers had been hashed before it. In any other order, a process would miss
    the kernels that another had compiled.
    """
    for function in functions:
        getattr(function, "cache_key", None)
    keyed_functions.extend(functions)


class Recipe(NamedTuple):
    function: Any
    parameters: Mapping[str, Any]  # by name, as `Scalar`s in tuples; the function need not have them all
    constants: tuple[Any, ...]  # the function's last arguments, which are constexprs
    options: Mapping[str, Any]
    source_type: Any = ASTSource

    def _arguments(self) -> tuple[Any, ...]:
        names = self.function.arg_names[: -len(self.constants)]
        return (*(self.parameters[name] for name in names), *self.constants)

    def types(self) -> list[str]:
        """The types of the run-time parameters, flattened."""
        return [leaf.type for _, leaf in leaves(self._arguments()) if isinstance(leaf, Scalar)]

    def source(self) -> ASTSource:
        arguments = self._arguments()
        types = map_leaves(arguments, lambda leaf: leaf.type if isinstance(leaf, Scalar) else "constexpr")
        return self.source_type(
            self.function,
            dict(zip(self.function.arg_names, types, strict=True)),
            {path: leaf.value for path, leaf in leaves(arguments) if not isinstance(leaf, Scalar)},
            {
                path: [["tt.divisibility", leaf.divisor]]
                for path, leaf in leaves(arguments)
                if isinstance(leaf, Scalar) and leaf.divisor > 1
            },
        )
