"""The Hopper kernels, by role: all in Gluon, but for backward's pre- and postprocess in plain Triton."""

from ..runtime.kernel_set import KernelRole


class HopperRole(KernelRole):
    QUERY_TABLE = "forward table of tiles"
    FORWARD = "forward for Hopper"
    WIDE_FORWARD = "forward for a wide head"
    KEY_TABLE = "backward table of tiles"
    PREPROCESS = "backward terms for Hopper"
    BACKWARD = "backward in one pass"
    POSTPROCESS = "backward dQ from its sums"


FORWARDS = (HopperRole.FORWARD, HopperRole.WIDE_FORWARD)  # a problem has one of these at most
