"""Marks for the tests that some supported releases of torch or Triton cannot run."""

from importlib.metadata import distributions

import pytest
import torch

from snugattn._hardware.releases import GLUON_TRITONS, release

TRITON = next(
    (release(found.version) for name in ("triton", "triton-windows") for found in distributions(name=name)), ()
)
HAS_KERNELS = TRITON >= (3, 4)

NO_AND = "cannot compile & between masks"

needs_triton = pytest.mark.skipif(not HAS_KERNELS, reason="needs Triton 3.4")
needs_gluon = pytest.mark.skipif(not GLUON_TRITONS[0] <= TRITON <= GLUON_TRITONS[1], reason="needs a known Gluon")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def after_torch_2_6(lack, *values):
    """With values, a parameter that has the mark."""
    if values:
        return pytest.param(*values, marks=after_torch_2_6(lack))
    return pytest.mark.skipif(release(torch.__version__) <= (2, 6), reason=f"torch 2.6 {lack}")
