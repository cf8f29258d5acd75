"""The places where the real int8 kernels run."""

import pytest
import torch

import snugattn
from snugattn._hardware import cards, devices

from .accuracy import Definition
from .sites import Site, needs_hopper, needs_interpreter

_LACKS_INT8 = torch.cuda.is_available() and devices.describe(torch.device("cuda")).target not in cards.INT8_TARGETS
needs_int8 = pytest.mark.skipif(_LACKS_INT8, reason="this card has no int8 kernel")


def relative_error(output, *inputs, visible=None):
    right = Definition(*inputs, inputs[0], visible).evaluate(torch.float64)["output"]
    return float((output.double() - right).norm() / right.norm())


class Int8Site(Site):
    """Every call is in int8, by this back end, and leaves its inputs as they were."""

    __slots__ = ()  # so that it mixes with other kinds of site

    def attention(self, *inputs, **options):
        inputs = [options.pop(name) for name in ("query", "key", "value")[len(inputs) :]] or inputs
        options |= {"backend": self.backend, "precision": "int8"}
        if self.device == "cuda" and torch.cuda.is_current_stream_capturing():
            return snugattn.attention(*inputs, **options)
        before, result = [x.clone() for x in inputs], snugattn.attention(*inputs, **options)
        decision = snugattn.explain(*inputs, **options)
        assert (decision.backend, decision.precision) == (self.backend, "int8"), str(decision)
        torch.testing.assert_close([*inputs], before, rtol=0, atol=0, equal_nan=True)
        return result

    def check(self, *inputs, **options):
        """The log-sum-exp is held to the rule too."""
        lse = torch.zeros(inputs[0].shape[:3], device=inputs[0].device)
        return super().check(*inputs, **{"needs": (), "precision": "int8", "d_lse": lse} | options)

    @property
    def dtypes(self):
        return [torch.float16] if self.interpreted else [torch.float16, torch.bfloat16]


GPU_SITES = [
    pytest.param(Int8Site("cuda", "triton"), id="gpu-triton", marks=[pytest.mark.gpu, needs_int8]),
    pytest.param(Int8Site("cuda", "hopper"), id="gpu-hopper", marks=[pytest.mark.gpu, needs_hopper]),
]
INT8_SITES = [pytest.param(Int8Site("cpu", "triton"), id="interpreter", marks=needs_interpreter), *GPU_SITES]
