"""The producer-consumer pipeline, a ring of stages in shared memory, and the consumers' ping-pong barriers.

Steps count from 0, and step s uses stage s % stages. A stage's "full" barrier is an mbarrier, which TMA can signal. Its
"empty" barrier is one of the SM's named barriers, at which a warp arrives without waiting for the rest of its
warpgroup.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .gluon_compat import warpgroup_sync
from .spec import HopperSpec
from .tile_ops import load_scalar, vector_layout

_WARPGROUP_THREADS = gl.constexpr(128)
_BARRIERS = gl.constexpr(16)  # Triton takes the lowest numbers: two of its own, and one for each consumer
EXCHANGE_BARRIERS = gl.constexpr(4)
NEVER = gl.constexpr((1 << 31) - 1)  # a step that is never reached


class Pipeline(NamedTuple):
    full: gl.shared_memory_descriptor  # an mbarrier for each stage
    empty: gl.tensor  # the id of the first stage's named barrier
    threads: gl.tensor  # how many threads meet at an empty barrier


class PipelineState(NamedTuple):
    stage: gl.tensor
    phase: gl.tensor  # the parity of the number of times round the ring


@gluon.jit
def _arrive(barrier: gl.tensor, threads: gl.tensor) -> None:
    gl.inline_asm_elementwise("bar.arrive $1, $2;", "=r,r,r", [barrier, threads], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _wait(barrier: gl.tensor, threads: gl.tensor) -> None:
    gl.inline_asm_elementwise("bar.sync $1, $2;", "=r,r,r", [barrier, threads], gl.int32, is_pure=False, pack=1)


@gluon.jit
def pingpong_wait(warpgroup: gl.constexpr) -> None:
    """Waits for this consumer's turn. Turns go round the consumers, on the named barriers with the highest ids."""
    _wait(_BARRIERS - 1 - warpgroup, 2 * _WARPGROUP_THREADS)


@gluon.jit
def pingpong_signal(warpgroup: gl.constexpr, spec: HopperSpec) -> None:
    """Passes the turn to the next consumer."""
    _arrive(_BARRIERS - 1 - (warpgroup + 1) % spec.warpgroups, 2 * _WARPGROUP_THREADS)


@gluon.jit
def _exchange_barrier(warpgroup: gl.constexpr, step: gl.tensor) -> gl.tensor:
    return _BARRIERS - 1 - 2 * warpgroup - (step & 1)


@gluon.jit
def exchange_signal(warpgroup: gl.constexpr, step: gl.tensor) -> None:
    """Tells the other of two consumers that this one has written a step's data. It may be up to two steps ahead."""
    _arrive(_exchange_barrier(1 - warpgroup, step), 2 * _WARPGROUP_THREADS)


@gluon.jit
def exchange_wait(warpgroup: gl.constexpr, step: gl.tensor) -> None:
    """Waits until both consumers have written a step's data. A kernel has this or the ping-pong, not both."""
    _wait(_exchange_barrier(warpgroup, step), 2 * _WARPGROUP_THREADS)


@gluon.jit
def new_mbarriers(count: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(barriers.index(index), count=1)
    return barriers


@gluon.jit
def new_pipeline(stages: gl.constexpr, taken: gl.constexpr, spec: HopperSpec) -> Pipeline:
    """Makes a pipeline's barriers. `taken` counts the named barriers already in use, from the highest id down."""
    gl.static_assert(_BARRIERS - taken - stages >= spec.warpgroups + 2, "too few named barriers")
    return Pipeline(new_mbarriers(stages), _BARRIERS - taken - stages, (spec.warpgroups + 1) * _WARPGROUP_THREADS)


@gluon.jit
def stage_of(pipeline: Pipeline, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) % pipeline.full.shape[0]).to(gl.int32)


@gluon.jit
def state_at(pipeline: Pipeline, step: gl.tensor) -> PipelineState:
    return PipelineState(stage_of(pipeline, step), (step.to(gl.uint32) // pipeline.full.shape[0] & 1).to(gl.int32))


@gluon.jit
def advanced(pipeline: Pipeline, state: PipelineState, steps: gl.tensor) -> PipelineState:
    """The state `steps` later, for at most once round the ring. It is cheaper than `state_at`."""
    stage = state.stage + steps
    wraps = stage >= pipeline.full.shape[0]
    return PipelineState(gl.where(wraps, stage - pipeline.full.shape[0], stage), state.phase ^ wraps.to(gl.int32))


@gluon.jit
def consumer_wait(pipeline: Pipeline, state: PipelineState) -> gl.tensor:
    """Waits until the stage is full, and returns its index."""
    mbarrier.wait(pipeline.full.index(state.stage), state.phase)
    return state.stage


@gluon.jit
def consumer_release(pipeline: Pipeline, state: PipelineState) -> None:
    _arrive(pipeline.empty + state.stage, pipeline.threads)


@gluon.jit
def wait_empty(pipeline: Pipeline, step: gl.tensor) -> None:
    _wait(pipeline.empty + stage_of(pipeline, step), pipeline.threads)


@gluon.jit
def expect_bytes(pipeline: Pipeline, step: gl.tensor, size: gl.constexpr) -> gl.shared_memory_descriptor:
    """Returns the stage's full barrier, set to complete once TMA has loaded `size` bytes under it."""
    barrier = pipeline.full.index(stage_of(pipeline, step))
    mbarrier.expect(barrier, size)
    return barrier


@gluon.jit
def for_one_consumer(pipeline: Pipeline, single: gl.tensor) -> Pipeline:
    """If `single`, the pipeline for a step that one consumer takes alone, so its empty barrier awaits only that one."""
    return Pipeline(pipeline.full, pipeline.empty, gl.where(single, 2 * _WARPGROUP_THREADS, pipeline.threads))


@gluon.jit
def producer_wait(pipeline: Pipeline, step: gl.tensor, first_single: gl.tensor) -> None:
    """Waits until the stage is empty. Steps from `first_single` on have one consumer each."""
    if step >= pipeline.full.shape[0]:
        wait_empty(for_one_consumer(pipeline, step - pipeline.full.shape[0] >= first_single), step)


@gluon.jit
def producer_acquire(
    pipeline: Pipeline, step: gl.tensor, size: gl.constexpr, first_single: gl.tensor
) -> gl.shared_memory_descriptor:
    """`producer_wait`, and then `expect_bytes`."""
    producer_wait(pipeline, step, first_single)
    return expect_bytes(pipeline, step, size)


@gluon.jit
def producer_send(
    pipeline: Pipeline, wave: gl.tensor, size: gl.constexpr, mailbox: gl.shared_memory_descriptor, message: gl.tuple
) -> gl.shared_memory_descriptor:
    """`producer_acquire` for a pipeline of one stage, whose barrier also delivers some int32s to the consumers."""
    producer_wait(pipeline, wave, NEVER)
    places = gl.arange(0, mailbox.shape[0], vector_layout())
    values = gl.zeros_like(places)
    for index in gl.static_range(len(message)):
        values = gl.where(places == index, message[index], values)
    mailbox.store(values)
    warpgroup_sync()
    return expect_bytes(pipeline, wave, size)


@gluon.jit
def consumer_receive(pipeline: Pipeline, wave: gl.tensor, mailbox: gl.shared_memory_descriptor) -> gl.tuple:
    """Waits until the stage is full, and returns all of the mailbox's int32s."""
    consumer_wait(pipeline, state_at(pipeline, wave))
    message = ()
    count: gl.constexpr = mailbox.shape[0]
    for index in gl.static_range(count):
        message = message + (load_scalar(mailbox.slice(index, 1)),)
    return message


@gluon.jit
def producer_tail(pipeline: Pipeline, steps: gl.tensor, first_single: gl.tensor) -> None:
    """Waits for the last stages to be released, so that the CTA leaves no barrier half passed."""
    for step in range(gl.maximum(steps - pipeline.full.shape[0], 0), steps):
        wait_empty(for_one_consumer(pipeline, step >= first_single), step)
