"""Dropout: one pattern in forward and backward, drawn from PyTorch's generator, and without structure."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import snugattn
from snugattn import masks
from snugattn._backends import dropout
from snugattn._front import seeds

from support.accuracy import Definition, assert_accurate
from support.sites import Site, kept, leaves, operands, tokens

HALF = torch.float16


def test_backward_drops_what_forward_dropped(site):
    zeros, identity = torch.zeros(1, 2, 128, 128, dtype=HALF), torch.eye(128, dtype=HALF).expand(1, 2, 128, 128)
    d_output = torch.randn_like(zeros)
    results = site.run(zeros, zeros, identity, d_output=d_output, mask=masks.Causal(), dropout=0.25)
    assert 0.72 < (results["output"] != 0).sum() / (128 * 129) < 0.78
    torch.testing.assert_close(
        results["value"].float(), results["output"].float().mT @ d_output.float(), atol=4e-3, rtol=0
    )


@pytest.mark.parametrize(("size", "dtype"), [(16, HALF), (16, torch.float32), (264, HALF)])
def test_every_result_under_dropout(site, size, dtype):
    torch.manual_seed(1)
    factors = kept(Site(site.device, "tiled"), 2, 2, 70, 72, 0.3) / torch.tensor(0.7, dtype=torch.float64)
    inputs = operands(2, 2, 70, 72, size, dtype, key_heads=1)
    given = {"d_output": tokens(2, 2, 70, size, dtype), "bias": torch.randn(70, 72), "d_lse": torch.randn(2, 2, 70)}
    torch.manual_seed(1)
    results = site.run(*inputs, dropout=0.3, **given)
    assert_accurate(Definition(*inputs, dropout_factors=factors, **given), results)


def test_dropping_everything(site):
    results = site.run(*operands(1, 2, 70, 70, 8, HALF), dropout=1.0)
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_pattern(site, reentrant):
    inputs = operands(1, 2, 70, 70, 8, HALF)

    def gradients(wrap):
        torch.manual_seed(5)
        fresh = leaves(*inputs)
        wrap(lambda *tensors: site.attention(*tensors, dropout=0.3), *fresh).sum().backward()
        return [tensor.grad for tensor in fresh]

    direct = gradients(lambda function, *tensors: function(*tensors))
    # Checkpointing stops a recomputation early with an exception, which would skip the site's own assertions.
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        repeated = gradients(lambda *arguments: checkpoint(*arguments, use_reentrant=reentrant))
    assert all(map(torch.equal, direct, repeated))


def test_each_call_has_a_new_pattern_and_a_seed_repeats_them(site):
    def two_patterns():
        torch.manual_seed(3)
        return [kept(site, 1, 1, 16, 16, 0.5) for _ in range(2)]

    first, second = two_patterns()
    assert not torch.equal(first, second)
    assert all(map(torch.equal, (first, second), two_patterns()))


def test_a_refused_call_draws_nothing():
    inputs, state = operands(1, 1, 4, 4, 8), torch.get_rng_state()
    with pytest.raises(snugattn.Unsupported):
        snugattn.attention(*inputs, dropout=0.5, backend="torch")
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("key", [0, 5, 0xFEDCBA9876543210])
@pytest.mark.parametrize("counter", [0, 77, 0x123456789A])
def test_philox_in_one_integer_is_philox(key, counter):
    def block(words, keys):
        for _ in range(10):
            (high, low), (other_high, other_low) = (
                divmod(0xD2511F53 * words[0], 2**32),
                divmod(0xCD9E8D57 * words[2], 2**32),
            )
            words = other_high ^ words[1] ^ keys[0], other_low, high ^ words[3] ^ keys[1], low
            keys = (keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32
        return words[0] << 32 | words[1]

    assert block((0, 0, 0, 0), (0, 0)) == 0x6627E8D5E169C58D  # Random123's known answer
    threads = [(counter % 2**32, counter >> 32, thread, 0) for thread in (0, 1)]
    assert seeds.philox(key, counter) == tuple(block(words, (key % 2**32, key >> 32)) for words in threads)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 1234, 2**63 + 99])
def test_the_host_draws_the_seeds_that_the_gpu_would(seed):
    def stream(draw):
        torch.manual_seed(seed)
        return [(draw(torch.device("cuda", 0)).tolist(), torch.rand(9999, device="cuda")[-1].item()) for _ in range(5)]

    assert seeds.draw_on_host(torch.device("cuda", 0)).is_cpu
    assert stream(seeds.draw_on_host) == stream(dropout.draw_seed)


def test_the_pattern_has_no_structure():
    """Shifted copies, and the corners of rectangles, are uncorrelated to within five standard errors."""
    pattern = kept(Site("cpu", "tiled"), 2, 4, 512, 512, 0.5).double() * 2 - 1
    products = [pattern]
    for axis in range(4):
        products += [pattern * pattern.roll(step, axis) for step in (1, 2, 3, 16, 64) if step < pattern.shape[axis]]
    for down, across in ((1, 1), (1, -1), (2, 7), (64, 64)):
        products += [pattern * pattern.roll((down, across), (2, 3))]
        products += [products[-1] * pattern.roll(down, 2) * pattern.roll(across, 3)]
    # A roll by half of an axis counts each pair twice.
    assert max(abs(product.mean()) for product in products) < 5 * (2 / pattern.numel()) ** 0.5
    for axis in (2, 3):
        assert 0.9 < pattern.mean(axis).std() * 512**0.5 < 1.1


@pytest.mark.gpu
def test_heads_differ_where_a_32_bit_counter_would_wrap():
    zeros = torch.zeros(1, 2, 65536, 16, dtype=HALF, device="cuda")
    value = torch.randn_like(zeros[:, :1]).expand_as(zeros)
    output = Site("cuda", None).attention(zeros, zeros, value, dropout=0.5)[0].float()
    assert abs(torch.corrcoef((output - output.mean(1, keepdim=True)).flatten(1))[0, 1]) < 0.01
