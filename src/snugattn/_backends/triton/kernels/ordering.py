"""On Hopper a kernel is set up while the one before it drains, which saves a quarter of a microsecond (H200)."""

import triton
import triton.language as tl

from .spec import Spec


@triton.jit
def wait_for_inputs(spec: Spec) -> None:
    """Every kernel calls this before it touches memory. It returns when a plain launch would have started."""
    if spec.early_launch:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
