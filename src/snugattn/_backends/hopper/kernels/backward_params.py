"""What backward's warpgroups share: the call's arguments, and the CTA's shared memory."""

from typing import NamedTuple

from triton.experimental.gluon import language as gl

from ...triton.kernels.backward_dkdv import KeyGradients
from ...triton.kernels.common.scores import Scoring
from ...triton.kernels.common.seqlen import Sizes
from ...triton.kernels.common.tile_ops import View
from .backward_scheduler import BackwardSchedule
from .dq_accum import DqAccum
from .pipeline import Pipeline


class BackwardDescriptors(NamedTuple):
    """TMA descriptors, one for each piece of a head and one for `lse_delta`; or their tiles in shared memory."""

    query: gl.tuple
    key: gl.tuple
    value: gl.tuple
    d_output: gl.tuple
    lse_delta: gl.tensor


class BackwardStorage(NamedTuple):
    """The CTA's shared memory, and the barriers that guard it."""

    smem: BackwardDescriptors
    d_scores: gl.shared_memory_descriptor  # dS as (keys, queries), for a few steps and each slab of 64 keys
    staging: gl.tuple  # with `spec.dq_by_tma`, for dQ
    mailbox: gl.shared_memory_descriptor  # holds the `KeyTilePlace` of K and V
    queries: Pipeline  # its stages hold Q, dO and lse_delta, and dS if the producer computes dQ
    keys: Pipeline  # of K and V, with one stage


class QueryGradient(NamedTuple):
    """Where dQ is written."""

    result: View  # with `spec.one_key_tile`
    accumulator: DqAccum  # without it


class BackwardParams(NamedTuple):
    storage: BackwardStorage
    target: QueryGradient
    results: KeyGradients
    schedule: BackwardSchedule
    scoring: Scoring
    sizes: Sizes
