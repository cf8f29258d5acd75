"""What only the Gluon kernels have: their head sizes, schedules, lazy row max and dQ accumulator."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import snugattn
from snugattn import masks
from snugattn._backends.hopper.heuristics import schedules
from snugattn._backends.hopper.roles import HopperRole
from snugattn._backends.triton.variant import Role

from support.caches import forget_plans
from support.hopper import HOPPER, ON_HOPPER_ALONE, kernels
from support.memory import peak_bytes
from support.patterns import Pattern, random_layout
from support.sites import leaves, operands

pytestmark = ON_HOPPER_ALONE

HALF, BRAIN = torch.float16, torch.bfloat16
with_two_warpgroups_and_three = pytest.mark.parametrize("warpgroups", [2, 3], indirect=True)
HEADS = [*((n, n) for n in range(40, 257, 8)), (192, 128), (96, 64), (40, 256), (192, 56)]


@pytest.mark.parametrize(
    ("size", "value_size", "warpgroups"),
    [*((*head, 2) for head in HEADS), *((size, other, 3) for size, other in HEADS if size <= 96 and other <= 64)],
    indirect=["warpgroups"],
)
def test_every_head_with_every_option(size, value_size, warpgroups):
    inputs = operands(3, 4, 601, 733, size, BRAIN if size % 16 else HALF, key_heads=2, value_size=value_size)
    pattern = Pattern([(None, 0, "bottom_right")], lengths=[733, 390, 0], home="cuda")
    assert HopperRole.POSTPROCESS in kernels(*inputs, mask=pattern.mask(), return_lse=True)
    HOPPER.check(*inputs, mask=pattern, d_lse=torch.randn(3, 4, 601))


@pytest.mark.parametrize(("size", "value_size"), HEADS)
def test_every_head_in_short_main_loops(size, value_size):
    """Each CTA has several work tiles, of no step up to more steps than there are stages."""
    inputs = operands(4, 36, 290, 301, size, BRAIN if size % 16 else HALF, key_heads=4, value_size=value_size)
    windows = [(None, 0, "bottom_right")] * (size % 24 != 16)
    pattern = Pattern(windows, lengths=[301, 0, 130, 7], home="cuda")
    HOPPER.check(*inputs, mask=pattern, needs=[])


@pytest.mark.parametrize("size", [40, 80, 128, 160, 256])
@pytest.mark.parametrize("keys", [50, 777])
def test_few_ctas_split_the_queries(size, keys):
    inputs = operands(1, 2, 2100, keys, size, HALF)
    assert (HopperRole.POSTPROCESS in kernels(*inputs)) == (keys > 128)
    HOPPER.check(*inputs)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_only_the_last_heads_split_their_queries(monkeypatch, size):
    """They start in one batch and end in the next, and some of their splits are empty."""
    monkeypatch.setattr(schedules, "_last_wave_splits", lambda *_: 4)
    forget_plans(monkeypatch)
    HOPPER.check(*operands(25, 4, 330, 301, size, HALF, key_heads=2))


@pytest.mark.parametrize(("size", "warpgroups"), [(64, 3), (64, 2), (128, 2)], indirect=["warpgroups"])
@pytest.mark.parametrize("causal", [None, "top_left"])
def test_every_kind_of_wave(size, warpgroups, causal):
    """From a last wave that is split, to paired waves that end in the middle of a head."""
    for heads, queries in ((9, 700), (27, 900), (47, 650), (61, 1000), (151, 1200), (801, 100)):
        HOPPER.check(*operands(1, heads, queries, min(queries, 600), size, HALF), causal=causal)


@pytest.mark.parametrize(("size", "heads"), [(40, 5), (64, 70), (80, 50), (128, 3)])
def test_warpgroups_that_split_the_keys(size, heads):
    """After whole tiles or none, for one wave or two, with lengths that leave some warpgroups nothing to see."""
    query, key, value = operands(3, heads, 150, 2700, size, BRAIN)
    key[:, :, 1000] *= 8
    HOPPER.check(query, key, value, mask=Pattern(lengths=[2700, 129, 0], home="cuda"), d_lse=torch.randn(3, heads, 150))


@pytest.mark.parametrize(("size", "block"), [(40, 128), (64, 256), (128, 128), (256, 384)])
def test_a_layout_of_large_blocks(size, block):
    """One for each head or for all, with ragged ends, rows that see nothing, and enough tiles for paired waves."""
    for heads, queries, keys, outer in ((4, 901, 1111, (2, 4)), (38, 1280, 1024, ()), (2, 100, 50, (2, 1))):
        layout, _ = random_layout(queries, keys, block, *outer)
        layout[..., 1:2, :] = False
        inputs = operands(2, heads, queries, keys, size, HALF, key_heads=2)
        HOPPER.check(*inputs, mask=Pattern(layouts=[(layout, block)]))


@with_two_warpgroups_and_three
@pytest.mark.parametrize("reach", [1, 130, 1000])
def test_a_band_that_reaches_right(warpgroups, reach):
    HOPPER.check(*operands(1, 2, 400, 500, 64, HALF), mask=Pattern([(None, reach, "top_left")]))


@with_two_warpgroups_and_three
@pytest.mark.parametrize("dtype", [HALF, BRAIN])
@pytest.mark.parametrize("slope", [-1.0, -0.08, -0.03, -0.01, 0.04], ids=str)
@pytest.mark.parametrize(("heads", "keys"), [(70, 300), (2, 1000)])
def test_scores_that_rise_from_tile_to_tile(warpgroups, dtype, slope, heads, keys):
    """The main loop goes backwards. Weights overflow, or pass the limit in every tile, or in some, or never."""
    query, key, value = operands(1, heads, 200, keys, 64, dtype)
    query[..., 0], key[..., 0] = 8, torch.arange(keys) * slope
    query[:, :, 70:90, 0] = 0  # so that one group's warps differ
    HOPPER.check(query, key, value)


@with_two_warpgroups_and_three
@pytest.mark.parametrize("dtype", [HALF, BRAIN])
@pytest.mark.parametrize("keys", [1000, 3000], ids=["whole", "split"])
def test_a_dominant_key_in_a_later_tile_returns_its_value_exactly(warpgroups, dtype, keys):
    """Its weight is far above 1, but too low to raise the row max, and each query rounds it differently."""
    query, key, value = (torch.zeros_like(x) for x in operands(1, 1, 128, keys, 64, dtype))
    query[..., 0], query[..., 1] = 8, torch.linspace(8, 9, 128)
    key[..., 0], key[:, :, -384::128, 0], key[:, :, 100, 0], key[:, :, 100, 1] = -30, 0, 0, 8
    value[:, :, 100] = torch.randn(64)
    value[:, :, -384::128] = value[:, :, 100:101]
    assert torch.equal(HOPPER.attention(query, key, value), value[:, :, 100:101].expand_as(query))


def test_peaked_rows_have_no_larger_errors_than_with_an_exact_row_max():
    inputs = [3 * x for x in operands(4, 16, 1024, 1024, 128, BRAIN)]
    right = scaled_dot_product_attention(*(x.double() for x in inputs), is_causal=True)
    ours, peer = HOPPER.attention(*inputs, mask=masks.Causal()), scaled_dot_product_attention(*inputs, is_causal=True)
    assert (ours - right).abs().max() <= 1.25 * (peer - right).abs().max()
    assert (ours - right).norm() <= 1.03 * (peer - right).norm()


@with_two_warpgroups_and_three
@pytest.mark.parametrize("place", [0, 500, 999])
def test_a_huge_score_in_any_tile_returns_its_value_exactly(warpgroups, place):
    query, key, value = operands(1, 1, 64, 1000, 64, HALF)
    query[...], key[:, :, place] = 30, 30
    assert torch.equal(HOPPER.attention(query, key, value), value[:, :, place : place + 1].expand_as(query))


@with_two_warpgroups_and_three
def test_a_nan_in_a_later_tile_reaches_the_output(warpgroups):
    query, key, value = operands(1, 1, 64, 1000, 64, HALF)
    key[:, :, 3, 3] = torch.nan
    assert HOPPER.attention(query, key, value).isnan().all()


def test_a_launch_follows_its_tensors():
    """Tensor maps are kept from call to call, and must not keep the last call's memory or strides."""
    first, second = (operands(2, 2, 300, 300, 64, HALF) for _ in range(2))
    for inputs, d_output in (
        (first, second[0]),
        (second, first[0].contiguous()),
        (first, first[0][:1].expand(2, -1, -1, -1)),
    ):
        HOPPER.check(*inputs, d_output=d_output)


def test_a_tensor_map_that_failed_is_made_again(monkeypatch, without_native):
    from snugattn._backends.runtime import cuda_driver

    inputs = operands(2, 3, 311, 322, 64, HALF)
    HOPPER.attention(*operands(2, 3, 311, 323, 64, HALF))  # so that the kernel has had its check
    with monkeypatch.context() as patch:
        patch.setattr(cuda_driver, "PROMOTE_128_BYTES", 99)
        with pytest.raises(cuda_driver.DriverError):
            HOPPER.attention(*inputs)
    torch.testing.assert_close(HOPPER.attention(*inputs), scaled_dot_product_attention(*inputs), atol=2e-3, rtol=0)


def test_determinism_takes_the_portable_backward():
    inputs = operands(1, 2, 700, 700, 64, HALF)
    torch.use_deterministic_algorithms(True)
    assert kernels(*inputs) == {HopperRole.FORWARD, Role.PREPROCESS, Role.BACKWARD, Role.COMBINE_DKDV}
    HOPPER.check(*inputs)


def test_determinism_may_be_asked_for_after_forward():
    inputs = leaves(*operands(1, 8, 2048, 2048, 64, BRAIN))
    output = snugattn.attention(*inputs)
    torch.use_deterministic_algorithms(True)
    first, *others = (torch.autograd.grad(output, inputs[0], inputs[1], retain_graph=True)[0] for _ in range(10))
    assert all(torch.equal(first, other) for other in others)


def test_memory_is_the_results_and_one_float32_copy_of_dq():
    inputs = leaves(*operands(4, 8, 4096, 4096, 40, HALF))
    size, statistics = inputs[0].nbytes, 2 * 4 * 4 * 8 * 4096

    def train():
        torch.autograd.grad(snugattn.attention(*inputs), inputs, inputs[0].detach())

    def infer():
        snugattn.attention(*(x.detach() for x in inputs))

    for call, expected in ((infer, size), (train, 6 * size + statistics)):
        call()
        torch.cuda.empty_cache()
        assert peak_bytes(call, "cuda") == expected


@with_two_warpgroups_and_three
def test_ten_thousand_mixed_calls_repeat_their_bits(warpgroups):
    """On two streams, with backward passes in between. A race would show as other bits, or as a hang."""
    draw, cases, causal = random.Random(0), [], masks.Causal()
    kinds = [(40, None), (64, causal), (80, None), (128, causal), (128, None), (256, None), (512, causal)]
    kinds += [(128, masks.Window(200, 0)), (128, "packed")]
    for index in range(120):
        size, mask = kinds[index % len(kinds)]
        shape = draw.randint(1, 4), 2 * draw.randint(1, 12), draw.randint(1, 1500), draw.randint(130, 1500)
        if isinstance(mask, str):
            shape, mask = (1, *shape[1:3], shape[2]), masks.Packed([0, shape[2] // 3, shape[2]]) & causal
        inputs = leaves(*operands(*shape, size, HALF, key_heads=draw.choice([2, None])))
        inputs[1].data[:, :, draw.randrange(shape[3])] *= 6  # some warps raise their peaks
        options = {"mask": mask, "backend": "hopper"}
        cases.append((inputs, options, snugattn.attention(*inputs, **options).detach()))
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    changed = [torch.zeros((), dtype=torch.int64) for _ in streams]
    torch.cuda.synchronize()
    for index in range(10_000):
        inputs, options, expected = draw.choice(cases)
        with torch.cuda.stream(streams[index % 2]):
            inputs = leaves(*inputs)
            output = snugattn.attention(*inputs, **options)
            changed[index % 2] += (output != expected).any()
            if index % 5 == 0:
                changed[index % 2] += ~torch.autograd.grad(output, inputs, expected)[0].isfinite().all()
    torch.cuda.synchronize()
    assert sum(changed) == 0
