"""The fused forward for heads of 264 to 512, and the backward by blocks that follows it."""

import pytest
import torch

import snugattn
from snugattn._backends.hopper.roles import HopperRole
from snugattn._backends.triton.variant import LARGE_HEAD_BACKWARD

from support.hopper import HOPPER, ON_HOPPER_ALONE, kernels
from support.memory import peak_bytes
from support.patterns import Pattern, causal
from support.sites import leaves, operands

pytestmark = ON_HOPPER_ALONE

HALF, BRAIN = torch.float16, torch.bfloat16


@pytest.mark.parametrize(
    ("size", "value_size"), [(264, 264), (320, 320), (384, 384), (392, 392), (512, 512), (512, 288), (272, 504)]
)
@pytest.mark.parametrize("align", [None, "bottom_right"])
def test_every_width(size, value_size, align):
    """With several work tiles for each CTA, ragged ends, and under the causal mask rows that see nothing."""
    inputs = operands(2, 18, 333, 270, size, BRAIN if align else HALF, key_heads=3, value_size=value_size)
    assert kernels(*inputs) == {HopperRole.WIDE_FORWARD, *LARGE_HEAD_BACKWARD}
    HOPPER.check(*inputs, causal=align, d_lse=torch.randn(2, 18, 333))


@pytest.mark.parametrize("size", [384, 512])
def test_the_options_of_inference(size):
    inputs, options = operands(1, 8, 900, 900, size, BRAIN, key_heads=2), {"softcap": 20.0, "sinks": torch.randn(8)}
    packing = ([0, 10, 10, 400, 890], None, [10, 0, 333, 490])
    for pattern in (Pattern([(200, 0, "top_left")], lengths=[700]), Pattern([causal()], packings=[packing])):
        HOPPER.check(*inputs, mask=pattern, needs=[], **options)


@pytest.mark.parametrize("slope", [-1.0, -0.1, 0.1], ids=str)
def test_the_follower_rescales_its_columns_as_the_lead_does(slope):
    query, key, value = operands(1, 2, 200, 700, 512, BRAIN)
    query[..., 0], key[..., 0] = 512**0.5, torch.arange(700) * slope
    query[:, :, 70:90, 0] = 0  # so that the warps differ
    HOPPER.check(query, key, value, needs=[])


def test_forward_takes_no_memory_but_its_output_and_training_less_than_fused_kernels():
    """PyTorch's memory-efficient kernel takes 146 MiB to train on this shape."""
    inputs = leaves(*operands(1, 1, 16384, 16384, 512, BRAIN))

    def train():
        torch.autograd.grad(snugattn.attention(*inputs), inputs, inputs[0].detach())

    def infer():
        snugattn.attention(*(x.detach() for x in inputs))

    for call, most in ((infer, inputs[0].nbytes), (train, 146 << 20)):
        call()
        torch.cuda.empty_cache()
        assert peak_bytes(call, "cuda") <= most
