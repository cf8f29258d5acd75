"""What DINOv2 imports together with attention, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """input[index] += alpha * scaling * source, in place. Returns the input."""
    scaled = source if scaling is None else source * scaling
    return input.index_add_(0, index, scaled.to(input.dtype), alpha=alpha)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """Each source's chosen rows, end to end on one axis."""
    if len(sources) != len(indices):
        raise ValueError(f"indices must have one tensor for each of {len(sources)} sources, got {len(indices)}")
    return torch.cat([source[index].flatten() for source, index in zip(sources, indices, strict=True)])


class SwiGLU(nn.Module):
    """w3(silu(gate) * signal), where w12 gives the gate and then the signal."""

    def __init__(
        self, in_features: int, hidden_features: int, out_features: int | None = None, bias: bool = True
    ) -> None:
        super().__init__()
        self.in_features, self.hidden_features = in_features, hidden_features or in_features
        self.out_features = out_features or in_features
        self.w12 = nn.Linear(in_features, 2 * self.hidden_features, bias=bias)
        self.w3 = nn.Linear(self.hidden_features, self.out_features, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, signal = self.w12(x).chunk(2, -1)
        output: Tensor = self.w3(nn.functional.silu(gate) * signal)
        return output
