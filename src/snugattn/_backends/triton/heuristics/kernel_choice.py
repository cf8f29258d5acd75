"""Chooses which of the portable kernels a problem needs."""

import torch

from ...._core.functions import recording
from ...._core.precisions import INT8
from ...._core.problem import Problem
from ...._hardware.devices import Device
from ...base import LARGEST_FUSED_HEAD
from ..variant import LARGE_HEAD_BACKWARD, Role, variant_of
from . import decode
from .sizes import FEW_KEYS

# The largest heads that are fused in float32, where each operand is held as two and larger ones spill registers (H200).
_LARGEST_FLOAT32_HEAD = 96
# With a layout or many sequences, fusing is a third as fast for each score, but skips tiles by data on the GPU.
_LARGEST_SPARSE_FLOAT32_HEAD = 128
_LARGEST_DOUBLE_BACKWARD_FLOAT32_HEAD = 64  # at 80, double backward is no faster than `tiled`'s (H100)
_SEQUENCES_WORTH_FUSING = 6
_LARGEST_FAST_TURING_HEAD = 160  # a larger one leaves forward's tile 32 rows
_LARGEST_PREPROCESSED_HEAD = 1024  # preprocessing holds whole rows in registers


def has_large_head(problem: Problem) -> bool:
    """Whether the head is too large for a fused kernel, so that passes/large_head.py serves it."""
    sparse = problem.cache or problem.packed >= _SEQUENCES_WORTH_FUSING or max(problem.options.blocks, default=1) > 1
    in_float32 = _LARGEST_SPARSE_FLOAT32_HEAD if sparse or problem.options.has_functions else _LARGEST_FLOAT32_HEAD
    if problem.tangents:
        in_float32 = _LARGEST_DOUBLE_BACKWARD_FLOAT32_HEAD if problem.training else _LARGEST_FLOAT32_HEAD
    return problem.widest_head > (in_float32 if problem.dtype == torch.float32 else LARGEST_FUSED_HEAD)


def suits_large_head_backward(problem: Problem) -> bool:
    """Whether passes/large_head_backward.py takes the problem. It knows no mask but the band, and no score options."""
    found = variant_of(problem)
    plain = found.folded and not (
        found.score_extras or found.rule or problem.masks or problem.ragged or problem.tangents
    )
    fits = found.alignment == 8 and problem.value_size <= _LARGEST_PREPROCESSED_HEAD
    return plain and fits and any(problem.needs[:3]) and min(problem.head_size, problem.value_size) > 0


def why_no_faster_on_turing(problem: Problem, device: Device) -> str | None:
    """Why PyTorch's kernel is as fast as ours for this call, as the end of a sentence, or None if ours should serve."""
    found = variant_of(problem)
    if found.sparse or found.score or found.sinks or problem.options.return_lse or problem.tangents:
        return None
    if problem.widest_head > LARGEST_FUSED_HEAD:
        return None
    if problem.bias is not None and problem.needs.bias:
        is_alone = found.score_extras == 1 and not found.right and problem.bias.dtype == problem.dtype
        return "for a bias's gradient" if is_alone and problem.options.scale > 0 else None
    is_wide = problem.widest_head > _LARGEST_FAST_TURING_HEAD and not decode.suits(problem, device)
    return f"at head size {problem.widest_head}" if is_wide and not (found.score_extras or problem.training) else None


def roles(problem: Problem, device: Device) -> list[Role]:
    """The problem's kernels, in the order in which they run."""
    if has_large_head(problem):
        if suits_large_head_backward(problem):
            return [Role.SOFTMAX, *LARGE_HEAD_BACKWARD]
        return [Role.SOFTMAX, Role.D_SOFTMAX] if problem.training else [Role.SOFTMAX]
    needs, tangents = problem.needs, bool(problem.tangents)
    int8 = problem.options.precision == INT8
    decodes = not (tangents or int8) and decode.suits(problem, device)
    backward = needs.query or needs.key or needs.value or needs.learnt
    # Over few keys, making a block list would cost more than it can save. A layout's is made only once.
    listed = bool(problem.masks) and (problem.keys > FEW_KEYS or max(problem.options.blocks) > 1)
    rule = problem.options.rule
    listed = listed or bool(rule)
    wanted = {
        Role.APPEND: problem.cache is not None and problem.cache.appends,
        Role.SUMMARISE: int8,
        Role.QUANTISE: int8,
        Role.NOTE_CHANGES: bool(rule and (problem.masks or recording.tensor_kinds(rule))),
        Role.KEY_LIST: listed and not (decodes and decode.variant(problem).trims),
        Role.FORWARD: not decodes and not tangents,
        Role.JVP: tangents,
        Role.DECODE: decodes,
        Role.COMBINE: decodes,
        Role.PREPROCESS: problem.training,
        Role.D_KEY_LIST: backward and listed,
        Role.D_QUERY_LIST: backward and listed and variant_of(problem).masked_per_query,
        Role.BACKWARD: backward and not tangents,
        Role.DOUBLE_BACKWARD: backward and tangents,
        Role.COMBINE_DKDV: backward,
        Role.D_BIAS: needs.bias,
    }
    return [role for role, needed in wanted.items() if needed]
