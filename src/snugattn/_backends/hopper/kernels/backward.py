"""dQ, dK and dV in one pass of five matmuls. A CTA takes a tile of keys and loops over the queries, 64 at a time.

Two consumers own a slab of 64 keys each, keep their dK and dV in registers, and leave dS in shared memory. The producer
loads the tiles, multiplies dS with the keys, and adds that share of dQ to an accumulator in global memory. The CTAs add
in no fixed order, so dQ is not deterministic: its last bit may differ between runs.

At heads of about 128 the producer has registers for only 32 features of dQ at a time, and such narrow matmuls read dS
so often that shared memory is the limit. There each consumer computes half of dQ's features instead, one step late.

A large head's dK and dV would not fit one warpgroup's registers. Its tile is 64 keys, and the two consumers take one
gradient each. With `spec.one_key_tile` a CTA has all the keys, and writes dQ itself.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...triton.kernels.backward_dkdv import KeyGradients
from ...triton.kernels.common.pdl import launch_dependents, wait_for_earlier_kernels
from ...triton.kernels.common.scores import Scoring
from ...triton.kernels.common.seqlen import Sizes
from . import dq_accum, tile_ops
from .backward_dkdv import dkdv_consumer
from .backward_params import BackwardDescriptors, BackwardParams, BackwardStorage, QueryGradient
from .backward_pre_post import LSE_DELTA_ROWS
from .backward_producer import producer
from .backward_scheduler import BackwardSchedule, KeyTilePlace
from .pipeline import EXCHANGE_BARRIERS, new_pipeline
from .spec import ROWS, HopperSpec

_PLACE_FIELDS = gl.constexpr(len(KeyTilePlace._fields))


@gluon.jit
def hopper_backward(
    sources: BackwardDescriptors,
    target: QueryGradient,
    results: KeyGradients,
    schedule: BackwardSchedule,
    scoring: Scoring,
    sizes: Sizes,
    spec: HopperSpec,
) -> None:
    key_slabs: gl.constexpr = spec.block_k // ROWS
    smem = BackwardDescriptors(
        tile_ops.allocate(spec.stages, ROWS, spec.qk, spec),
        tile_ops.allocate(key_slabs, ROWS, spec.qk, spec),
        tile_ops.allocate(key_slabs, ROWS, spec.v, spec),
        tile_ops.allocate(spec.stages, ROWS, spec.v, spec),
        gl.allocate_shared_memory(gl.float32, [spec.stages, 1, LSE_DELTA_ROWS * ROWS], dq_accum.plain_layout(2)),
    )
    buffers: gl.constexpr = 2 if spec.dq_by_consumers else spec.stages
    storage = BackwardStorage(
        smem,
        gl.allocate_shared_memory(spec.dtype, [buffers * key_slabs, ROWS, ROWS], tile_ops.shared_layout(ROWS, 2)),
        dq_accum.allocate_staging(spec),
        tile_ops.allocate_vectors(gl.int32, 1, _PLACE_FIELDS).index(0),
        new_pipeline(spec.stages, EXCHANGE_BARRIERS, spec),
        new_pipeline(1, EXCHANGE_BARRIERS + spec.stages, spec),
    )
    fence_async_shared()
    wait_for_earlier_kernels()
    launch_dependents()
    params = BackwardParams(storage, target, results, schedule, scoring, sizes)
    gl.warp_specialize(
        [
            (producer, (sources, params, spec)),
            (dkdv_consumer, (params, 0, spec)),
            (dkdv_consumer, (params, 1, spec)),
        ],
        [4, 4],
        [spec.registers - (0 if key_slabs > 1 else 40), spec.registers],  # dV alone needs no registers for dP
    )
