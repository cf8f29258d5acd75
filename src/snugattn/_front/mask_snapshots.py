"""Private copies of the masks that backward reads again.

A program may change a bool mask or its lengths after forward, or may have made them under `inference_mode`, and
autograd could save neither. PyTorch's own attention allows both, because it converts the mask to floats.

The copy is made before forward and both passes read it, so one plan serves them. Comparing version counters instead
would miss changes through `.data` or NumPy. A small mask is cloned, and a large one is packed into bits.
"""

from __future__ import annotations

from torch import Tensor

from .._core import mask_bits, mask_cache, memory_order
from .._core.problem import Inputs

_LARGEST_PLAIN_COPY = 1 << 22  # elements. A copy is one launch, and packing bits takes the host several times as long


def _of_mask(mask: Tensor, as_bits: bool) -> Tensor:
    mask = memory_order.compact(mask)
    large = mask.numel() > _LARGEST_PLAIN_COPY and mask.shape[2] > 1 and mask.shape[3] > mask_bits.WORD
    return mask_bits.packed(mask) if as_bits and large else mask.clone()


def of_lengths(lengths: Tensor) -> Tensor:
    return lengths if mask_cache.is_constant(lengths) else lengths.clone()


def _of_captured(tensor: Tensor) -> Tensor:
    """Floats are left to autograd's check of versions, as a bias is."""
    if mask_cache.is_constant(tensor) or (tensor.is_floating_point() and not tensor.is_inference()):
        return tensor
    return memory_order.compact(tensor).clone().expand(tensor.shape) if 0 in tensor.stride() else tensor.clone()


def take(inputs: Inputs, blocks: tuple[int, ...], as_bits: bool) -> Inputs:
    """Puts copies in the inputs. A block-sparse layout, a packing and any other constant are private already."""
    lengths, alibi = inputs.lengths, inputs.alibi
    if lengths is None and alibi is None and not (inputs.masks or inputs.captured):
        return inputs
    masks = [
        x if block > 1 or mask_cache.is_constant(x) else _of_mask(x, as_bits)
        for x, block in zip(inputs.masks, blocks, strict=True)
    ]
    return inputs._replace(
        alibi=alibi.clone() if alibi is not None and alibi.is_inference() else alibi,
        lengths=None if lengths is None else of_lengths(lengths),
        masks=tuple(masks),
        captured=tuple(map(_of_captured, inputs.captured)),
    )


def beside_query(inputs: Inputs) -> Inputs:
    """Moves lengths or a packing to the GPU before they are saved, since checkpointing may repeat the call in C++."""
    name = "packing" if inputs.lengths is None else "lengths"
    table = getattr(inputs, name)
    if table is None or table.device == inputs.query.device:
        return inputs
    return inputs._replace(**{name: mask_cache.placed(table, inputs.query.device)})  # type: ignore[arg-type]


def restore(inputs: Inputs, as_bits: bool) -> Inputs:
    """Unpacks saved bit masks to bools, or with `as_bits` restores the strides that saved-tensor hooks may change."""
    if not any(mask.dtype == mask_bits.DTYPE for mask in inputs.masks):
        return inputs

    def convert(mask: Tensor) -> Tensor:
        return mask.mT.contiguous().mT if as_bits else mask_bits.unpacked(mask, slice(0, inputs.key.shape[2]))

    return inputs._replace(masks=tuple(convert(x) if x.dtype == mask_bits.DTYPE else x for x in inputs.masks))
