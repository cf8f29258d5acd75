"""The gated activation SwiGLU."""

from torch import Tensor
from torch.nn.functional import silu


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return silu(x) * y
