"""The operators' schemas, and `OperatorCall`, which converts to and from their arguments and a flat list of tensors.

For attention F(x) = (output, log-sum-exp), n directions t and an incoming gradient g:

| Operator | Gives |
| forward  | F(x), and the softmax statistics (row max and row sum) |
| tangent  | F's n-th derivative along t1 ... tn; with one direction, the JVP |
| backward | the gradient by x of g . that; with no directions, the usual gradients |

The last two also take forward's output and statistics. Those only save work: no derivative flows through them.

Exported programs store the operators' names and schemas, so these may gain arguments with defaults and nothing else.
Each schema starts with the fields of `Inputs` and of `Options`, under their names and in their order. The precision
is apart from those, as the last argument of `forward` alone: whatever has to do with a derivative is exact.

The fields for score and mask functions are apart too, so that other calls do not pay for their arguments. Each operator
has a twin, such as `forward_with_functions`, which takes those first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import torch_internals
from .._core.precisions import EXACT
from .._core.problem import SINGLE_INPUTS, Direction, Gradients, Inputs, Needs, Options
from .._core.visibility import Band
from . import levels
from .fields import ALIBI, PER_DIRECTION, picked, spread

_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor? alibi, Tensor? lengths, "
    "Tensor? packing, Tensor? seed, Tensor[] masks"
)
_SETTINGS = (
    "float scale, float dropout, float? softcap, bool return_lse, SymInt[] band, SymInt[] blocks, bool[] needs, "
    "str? backend"
)
# `moves` says, for each differentiable input in each direction, whether it has one of the tangents.
_POINT = "Tensor output, Tensor statistics, Tensor[] tangents, bool[] moves"
_FUNCTIONS = "str rule, str score, SymInt[] integers, float[] floats, Tensor? learnt, Tensor[] captured"
_PLAIN = {
    "forward": f"{_INPUTS}, {_SETTINGS}, str precision='{EXACT}') -> (Tensor, Tensor, Tensor)",
    "tangent": f"{_INPUTS}, {_SETTINGS}, {_POINT}) -> (Tensor, Tensor)",
    "backward": f"{_INPUTS}, {_SETTINGS}, {_POINT}, Tensor d_output, Tensor? d_lse) -> Tensor[]",
}
SCHEMAS = {name: f"({rest}" for name, rest in _PLAIN.items()}
SCHEMAS |= {f"{name}_with_functions": f"({_FUNCTIONS}, {rest}" for name, rest in _PLAIN.items()}

_NO_FUNCTIONS = ("", "", (), (), None, ())
_LEARNT = Inputs._fields.index("learnt")
_FIRST_OPTION = SINGLE_INPUTS  # among a plain operator's arguments, which lack `learnt` and end their inputs with masks
_AFTER_OPTIONS = _FIRST_OPTION + Options._fields.index("precision")

# A call's slots are its single inputs; output, statistics, d_output and d_lse; each direction; the masks; and the
# captured tensors.
_OUTPUT, _INCOMING, _FIRST_TANGENT = SINGLE_INPUTS, SINGLE_INPUTS + 2, SINGLE_INPUTS + 4

_run_eagerly = torch_internals.never_compiled(levels.run)


def _directions(tangents: Sequence[Any], width: int = PER_DIRECTION) -> tuple[Direction, ...]:
    return tuple([Direction(*tangents[first : first + width]) for first in range(0, len(tangents), width)])


class OperatorCall(NamedTuple):
    """A call of `forward` if it has no output, else of `tangent` if it has no d_output, else of `backward`."""

    inputs: Inputs
    options: Options
    needs: Needs  # of backward. Forward takes them only so that backward is planned beforehand
    backend: str | None
    output: Any = None
    statistics: Any = None
    d_output: Any = None
    d_lse: Any = None
    directions: tuple[Direction, ...] = ()

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> OperatorCall:
        """The call that has these arguments, of any of the operators."""
        rule, score, integers, floats, learnt, captured = _NO_FUNCTIONS
        if isinstance(arguments[0], str):
            rule, score, integers, floats, learnt, captured, *arguments = arguments
        *singles, masks = arguments[:_FIRST_OPTION]
        inputs = Inputs._make((*singles[:_LEARNT], learnt, *singles[_LEARNT:], tuple(masks), tuple(captured)))
        *numbers, band, blocks = arguments[_FIRST_OPTION:_AFTER_OPTIONS]
        needs, backend, *rest = arguments[_AFTER_OPTIONS:]
        precision = rest.pop() if len(rest) == 1 else EXACT  # the dispatcher leaves out a default
        options = Options._make(
            (*numbers, Band(*band), tuple(blocks), precision, rule, score, (*integers,), (*floats,))
        )
        if not rest:
            return cls(inputs, options, Needs(*needs), backend)
        output, statistics, tangents, has_tangent, *incoming = rest
        d_output, d_lse = incoming or (None, None)
        directions = _directions(spread(tangents, has_tangent), len(needs)) if has_tangent else ()
        return cls(inputs, options, Needs(*needs), backend, output, statistics, d_output, d_lse, directions)

    def run(self) -> Any:
        """Returns what the operator returns. The dispatcher is left out when nothing in it needs to see the call."""
        return self.call_operator() if torch.compiler.is_compiling() else _run_eagerly(self)

    def call_operator(self) -> Any:
        # torch 2.6 cannot compile a slice of a named tuple.
        *options, precision, rule, score, integers, floats = self.options
        query, key, value, bias, sinks, learnt, *others, captured = self.inputs
        fields: tuple[Any, ...] = (query, key, value, bias, sinks, *others, *options)
        width, suffix = _LEARNT, ""  # of the needs, and of each direction
        if rule or score:
            fields = (rule, score, integers, floats, learnt, captured, *fields)
            width, suffix = PER_DIRECTION, "_with_functions"
        arguments: list[Any] = [list(field) if isinstance(field, tuple) else field for field in fields]
        arguments += [list(self.needs)[:width], self.backend]
        if self.output is None:
            return getattr(torch.ops.snugattn, "forward" + suffix).default(*arguments, precision)
        tangents = [tangent for direction in self.directions for tangent in list(direction)[:width]]
        has_tangent = [tangent is not None for tangent in tangents]
        arguments += [self.output, self.statistics, picked(tangents, has_tangent), has_tangent]
        if self.d_output is None:
            return getattr(torch.ops.snugattn, "tangent" + suffix).default(*arguments)
        return getattr(torch.ops.snugattn, "backward" + suffix).default(*arguments, self.d_output, self.d_lse)

    def gradients(self) -> Gradients:
        return Gradients(*spread(self.run(), self.needs))

    def flatten(self) -> tuple[CallSpec, tuple[Any, ...]]:
        """Splits the call into a spec and its slots: every tensor that it could have, or None for one that it lacks."""
        inputs, options, needs, backend, *saved, directions = self
        spec = CallSpec(options, needs, backend, saved[0] is None, _FIRST_TANGENT + len(directions) * PER_DIRECTION)
        return spec, (*inputs[:SINGLE_INPUTS], *saved, *sum(directions, ()), *inputs.masks, *inputs.captured)


class CallSpec(NamedTuple):
    """An `OperatorCall` without its tensors."""

    options: Options
    needs: Needs
    backend: str | None
    is_forward: bool
    first_mask: int  # its place among the slots

    def unflatten(self, slots: Sequence[Any]) -> OperatorCall:
        """Rebuilds the call around one value for each slot: its tensor, its tangent, or whether it needs a gradient."""
        options, needs, backend, _, first_mask = self
        first_captured = first_mask + len(options.blocks)
        masks, captured = tuple(slots[first_mask:first_captured]), tuple(slots[first_captured:])
        inputs = Inputs._make((*slots[:SINGLE_INPUTS], masks, captured))
        directions = _directions(slots[_FIRST_TANGENT:first_mask]) if first_mask > _FIRST_TANGENT else ()
        return OperatorCall._make((inputs, options, needs, backend, *slots[_OUTPUT:_FIRST_TANGENT], directions))

    def exact(self) -> CallSpec:
        """The spec without any permission for a lower precision, as a call that will be differentiated must be."""
        return self._replace(options=self.options._replace(precision=EXACT))

    def with_derivatives(self, slots: Sequence[Any]) -> list[Tensor]:
        """The tensors that may arrive with a derivative."""
        return [x for x in (*slots[: ALIBI + 1], *slots[_INCOMING : self.first_mask]) if x is not None]

    @staticmethod
    def with_saved(slots: Sequence[Any], output: Tensor, statistics: Tensor) -> tuple[Any, ...]:
        return *slots[:_OUTPUT], output, statistics, *slots[_INCOMING:]

    def along(self, saved: Sequence[Any], tangents: Sequence[Any]) -> tuple[CallSpec, tuple[Any, ...]]:
        """The call of `tangent` that is forward's derivative, given forward's saved slots and their tangents."""
        spec = CallSpec._make((*self[:3], False, _FIRST_TANGENT + PER_DIRECTION))
        point = *saved[:_OUTPUT], saved[_OUTPUT].detach(), *saved[_OUTPUT + 1 : _FIRST_TANGENT]
        return spec, (*point, *tangents[:PER_DIRECTION], *saved[_FIRST_TANGENT:])

    def saved(self, slots: Sequence[Any]) -> OperatorCall:
        """The call that a derivative starts from. No derivative flows through its output."""
        return self.unflatten((*slots[:_OUTPUT], slots[_OUTPUT].detach(), *slots[_OUTPUT + 1 :]))
