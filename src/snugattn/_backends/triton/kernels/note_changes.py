"""The kernel that compares a tensor with its copy, so that block lists are built again only after it has changed."""

import triton
import triton.language as tl

from .common.pdl import wait_for_inputs
from .common.spec import Spec


@triton.jit
def note_changes(now: tl.tensor, before: tl.tensor, byte_count: tl.tensor, version: tl.tensor, spec: Spec) -> None:
    """Each CTA takes some of the bytes. If any differs, it brings their copy up to date, and raises the version."""
    wait_for_inputs(spec)
    places = tl.program_id(0) * spec.block_k + tl.arange(0, spec.block_k)
    exists = places < byte_count
    found = tl.load(now + places, mask=exists, other=0)
    if tl.max((found != tl.load(before + places, mask=exists, other=0)).to(tl.int32), 0) != 0:
        tl.store(before + places, found, mask=exists)
        tl.atomic_add(version, 1, sem="relaxed")
