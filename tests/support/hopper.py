"""What the tests of the Gluon kernels share."""

import pytest

import snugattn
from snugattn._backends.hopper.roles import HopperRole
from snugattn._backends.triton.variant import Role

from .sites import Site, leaves, needs_hopper

HOPPER = Site("cuda", "hopper")
ON_HOPPER_ALONE = [pytest.mark.gpu, needs_hopper, pytest.mark.usefixtures("served_by_hopper")]


def kernels(*inputs, **options):
    """The roles of the kernels with which `hopper` trains on these inputs."""
    roles = {role.value: role for role in (*Role, *HopperRole)}
    return {roles[kernel.name] for kernel in snugattn.explain(*leaves(*inputs), backend="hopper", **options).kernels}
