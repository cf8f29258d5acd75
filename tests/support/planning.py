"""Plans calls for cards that are not here. It compiles, so it runs in a child process, away from the interpreter."""

import json
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch

import snugattn
from snugattn import _dispatch, masks
from snugattn._backends.triton.variant import Role
from snugattn._core.kv_cache import CacheInputs
from snugattn._core.problem import Direction, Options, Problem
from snugattn._core.visibility import Band
from snugattn._hardware import devices
from snugattn._hardware.cards import ARCHITECTURES

from .children import run_code
from .recording import RecordingKernel


def blocks(size):
    return masks.BlockSparse(torch.ones(-(-4096 // size), -(-4096 // size), dtype=torch.bool), size)


def padding(*names):
    dtypes = {"mask": torch.bool, "bias": torch.float16}
    return {name: torch.empty(2, 1, 1, 4096, dtype=dtypes[name], device="meta") for name in names}


def dense_mask():
    return torch.empty(4096, 4096, dtype=torch.bool, device="meta")


def every_option(dtype=torch.bfloat16):
    def trained(*shape):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    mask = masks.Window(99, 0) & masks.Packed([0, 9, 4096]) & blocks(200) & dense_mask()
    options = {"mask": mask, "bias": trained(8, 4096, 4096), "dropout": 0.1, "return_lse": True, "softcap": 9.0}
    return options | {"alibi": trained(8).detach(), "sinks": trained(8), "batches": 1}


def functions():
    """A mask function and a score function with every kind of load, and every way to sum a learnt tensor's gradient."""
    table = torch.empty(8, 8191, dtype=torch.float16, device="meta", requires_grad=True)
    documents = torch.empty(4096, dtype=torch.int64, device="meta")

    def score(s, b, h, i, j):
        return torch.tanh(s.clamp(max=9.0) * table[h, 0]) + table[h, i - j] + table[i % 8, j]

    return {"mask": masks.Function(lambda b, h, i, j: (documents[i] == documents[j]) & (i - j < 99)), "score": score}


@contextmanager
def _with_tangents():
    of = Problem.of
    with patch.object(Problem, "of", lambda inputs, *rest: of(inputs, *rest).along([Direction(*inputs[:3])])):
        yield


def limit_sm_86(shared_bytes):
    ARCHITECTURES["sm_86"] = ARCHITECTURES["sm_86"]._replace(shared_bytes=shared_bytes)


def compile_only(is_wanted):
    """Gives each other build a kernel that fits anywhere. It is for those that another test compiles."""
    from snugattn._backends.compiler import compile

    own = compile.kernel_for
    compile.kernel_for = lambda build, *rest: own(build, *rest) if is_wanted(build) else RecordingKernel(build, None)


def compile_helpers_once():
    """Leaves out all but the first variant of the two small kernels that nearly every backward has."""
    first, helpers = {}, (Role.PREPROCESS, Role.COMBINE_DKDV)
    compile_only(lambda build: build.role not in helpers or first.setdefault(build.role, build) == build)


def plan(gpu, size, dtype, queries=4096, keys=4096, *, batches=2, key_heads=8, training=True, jvp=False, **options):
    """The decision, and what this call added to the compiled kernels."""
    from snugattn._backends.base import Reason
    from snugattn._backends.compiler import compile

    from .machine_code import absent_arguments_in_use

    settings = {"dtype": getattr(torch, dtype), "device": "meta", "requires_grad": training}
    lengths = (8, queries), (key_heads, keys), (key_heads, keys)
    inputs, earlier = [torch.empty(batches, *axes, size, **settings) for axes in lengths], set(compile._compiled)
    with _with_tangents() if jvp else nullcontext():
        decision = snugattn.explain(*inputs, gpu=gpu, backend="triton" if gpu == "sm_90" else None, **options)
    assert not absent_arguments_in_use(), absent_arguments_in_use()
    new = [(key[0], kernel) for key, kernel in compile._compiled.items() if key not in earlier]
    return {
        "backend": decision.backend,
        "shared_bytes": {kernel.name: kernel.shared_bytes for kernel in decision.kernels},
        "text": str(decision),
        "passed_over": [build.role.value for build, kernel in new if isinstance(kernel, Reason) or kernel.excess()],
        "mask_accesses": sorted({kind.access.name for build, _ in new for kind in build.variant.masks}),
    }


def matrix_instructions_on(gpu):
    """By role, the tensor-core instructions of the kernels that this process has compiled for the target."""
    from snugattn._backends.compiler import compile

    from .machine_code import matrix_instructions

    found = {build.role.value: kernel for (build, device), kernel in compile._compiled.items() if device.target == gpu}
    return {role: sorted(matrix_instructions(kernel)) for role, kernel in found.items()}


def main_loops(every=False):
    """For each kernel that this process has compiled, its role and its first loop with matmuls, or every one."""
    from snugattn._backends.compiler import compile

    from .machine_code import instructions_of, matmul_loops

    found = []
    for (build, _), kernel in compile._compiled.items():
        names, loops = instructions_of(kernel) if "mma" in kernel._kernel.asm["ptx"] else ([], [])
        with_matmuls = [names[loop] for loop in matmul_loops(names, loops)]
        found += [(build.role.name, loop) for loop in with_matmuls[: None if every else 1]]
    return found


def plan_with_cache(gpu, queries, page_size, packed, dtype=torch.bfloat16):
    """The shared memory of each kernel of a call that appends to a cache."""
    from .machine_code import absent_arguments_in_use

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    query, new = (empty(1 if packed else 4, heads, queries, 128) for heads in (8, 2))
    cache, pages = empty(4, 2, page_size or 4096, 128), empty(4, 256, dtype=torch.int32) if page_size else None
    tables = pages, empty(5, dtype=torch.int32) if packed else None
    inputs = CacheInputs(query, cache, cache, empty(4, dtype=torch.int64), new, new, *tables)
    problem = inputs.problem(Options(0.1, band=Band(end_right=0)))
    decision = _dispatch.explain(problem, devices.named(gpu), "triton")
    assert not absent_arguments_in_use(), absent_arguments_in_use()
    return {kernel.name: kernel.shared_bytes for kernel in decision.kernels}


def planned(expression, setup="", **variables):
    """Evaluates the expression in a child, with this module's names. Line information only slows its compiles."""
    source = f"from support.planning import *\n{setup}\nprint(json.dumps({expression}))"
    return json.loads(run_code(source, TRITON_DISABLE_LINE_INFO=1, **variables))
