"""Backward uses the mask that forward saw, whatever has happened to the program's tensor since."""

import pytest
import torch

import snugattn
from snugattn import masks
from snugattn._core import mask_bits
from snugattn._front import mask_snapshots

from support.patterns import Pattern
from support.sites import leaves, operands

HALF = torch.float16


@pytest.fixture
def always_bits(monkeypatch):
    monkeypatch.setattr(mask_snapshots, "_LARGEST_PLAIN_COPY", 0)


@pytest.fixture(params=["copied", "bits"])
def each_form(request):
    if request.param == "bits":
        request.getfixturevalue("always_bits")


def gradients(site, inputs, mask, between=lambda: None):
    inputs = leaves(*inputs)
    output = site.attention(*inputs, mask=mask)
    between()
    return torch.autograd.grad(output.square().sum(), inputs)


@pytest.mark.parametrize("unseen", [False, True], ids=["in place", "through data"])
@pytest.mark.parametrize("shape", [(2, 1, 40, 40), (2, 1, 1, 40)])
def test_a_mask_may_change_before_backward(own_site, each_form, shape, unseen):
    inputs, mask = operands(2, 2, 40, 40, 16, HALF), torch.rand(shape) < 0.6
    expected = gradients(own_site, inputs, mask.clone())
    found = gradients(own_site, inputs, mask, lambda: (mask.data if unseen else mask).logical_not_())
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_lengths_may_change_before_backward(own_site):
    inputs, lengths = operands(2, 2, 40, 40, 16, HALF), torch.tensor([40, 9])
    expected = gradients(own_site, inputs, masks.KeyLengths([40, 9]))
    torch.testing.assert_close(gradients(own_site, inputs, masks.KeyLengths(lengths), lengths.zero_), expected)


def test_tensors_from_inference_mode_serve_training(own_site, each_form):
    with torch.inference_mode():
        visible, lengths, slopes = torch.rand(40, 40) < 0.6, torch.tensor([40, 9]), torch.rand(2)
    inputs = operands(2, 2, 40, 40, 16, HALF)
    expected = own_site.run(*inputs, mask=masks.KeyLengths([40, 9]) & visible.clone(), alibi=slopes.clone())
    torch.testing.assert_close(own_site.run(*inputs, mask=masks.KeyLengths(lengths) & visible, alibi=slopes), expected)


def test_a_mask_may_change_under_a_transform():
    (query, key, value), mask = operands(1, 2, 9, 9, 4), torch.rand(9, 9) < 0.6
    pull_back = torch.func.vjp(lambda x: snugattn.attention(x, key, value, mask=mask), query)[1]
    expected = pull_back(query)
    mask.logical_not_()
    torch.testing.assert_close(pull_back(query), expected)


@pytest.mark.parametrize("shape", [(1, 1, 2, 33), (2, 3, 7, 64), (3, 1, 50, 100)])
@pytest.mark.parametrize("at_once", [1, 700, 1 << 20])
def test_bits_hold_the_mask_however_it_is_cut_up(device, shape, at_once, monkeypatch):
    monkeypatch.setitem(mask_bits._ELEMENTS_AT_ONCE, device, at_once)
    stored = torch.rand(1 + torch.Size(shape).numel(), device=device) < 0.5
    for mask in (stored[:-1].view(shape), stored[1:].view(shape), stored[1:].view(*shape[:2], *shape[:1:-1]).mT):
        bits = mask_bits.packed(mask)
        assert bits.mT.is_contiguous()
        assert all(bool(bits[-1, -1, -1, j // 32] >> j % 32 & 1) == mask[-1, -1, -1, j] for j in (0, 9, 31, 32))
        for keys in (slice(0, shape[3]), slice(5, 33), slice(32, 33)):
            assert torch.equal(mask_bits.unpacked(bits, keys), mask[..., keys])


@pytest.mark.parametrize(
    ("shape", "size", "extra"),
    [
        ((2, 2, 70, 45), 16, {}),
        ((1, 1, 150, 300), 64, {"causal": "bottom_right"}),
        ((2, 1, 3, 300), 64, {}),
        ((2, 1, 70, 161), 16, {"bias": (70, 161)}),
    ],
)
def test_the_kernels_read_bits(own_site, always_bits, shape, size, extra):
    """The mask has empty tiles, full ones and mixed ones."""
    batches, _, queries, keys = shape
    mask = torch.rand(shape) < 0.5
    mask[0, :, : queries // 2, : keys // 2], mask[-1, :, queries // 2 :, keys // 2 :] = True, False
    extra = extra | {"bias": torch.randn(extra["bias"])} if "bias" in extra else extra
    own_site.check(*operands(batches, 2, queries, keys, size, HALF, key_heads=1), mask=mask, **extra)


def test_bits_beside_packed_sequences_and_another_mask(own_site, always_bits):
    tensors = [torch.rand(150, 150) < 0.8, torch.rand(150) < 0.9]
    pattern = Pattern(packings=[([0, 37, 150], None, None)], tensors=tensors)
    own_site.check(*operands(1, 2, 150, 150, 16, HALF), mask=pattern)


def test_bits_survive_offloading_and_a_second_derivative(own_site, always_bits):
    inputs, mask = operands(1, 2, 40, 70, 16), torch.rand(40, 70) < 0.6
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        own_site.check(*inputs, mask=mask)

    def second(attend):
        given = leaves(*inputs)
        (first,) = torch.autograd.grad(attend(*given).square().sum(), given[0], create_graph=True)
        return torch.autograd.grad(first.square().sum(), given)

    expected = second(lambda q, k, v: (q @ k.mT / 4).masked_fill(~mask, -torch.inf).softmax(-1) @ v)
    torch.testing.assert_close(second(lambda *x: own_site.attention(*x, mask=mask)), expected, atol=1e-3, rtol=1e-3)


def test_a_large_mask_is_kept_in_an_eighth_of_its_size_and_an_expanded_one_is_not_filled_in(device):
    with torch.device(device):
        inputs, dense = leaves(*operands(2, 1, 2080, 2080, 16, HALF)), torch.ones(2080, 2080, dtype=torch.bool)
    for mask, size in ((dense.expand(2, 1, -1, -1), 2080 * 2080 // 8), (dense[0].expand(2, 1, 2080, -1), 2080)):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            snugattn.attention(*inputs, mask=mask)
        assert [x.untyped_storage().nbytes() for x in saved if not x.is_floating_point()] == [size]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [masks.KeyLengths, lambda last: masks.Packed([0, 64], [0, 64], k_lengths=last)])
def test_a_graph_refuses_a_host_tensor_and_follows_one_on_the_gpu(kind):
    with torch.device("cuda"):
        inputs, on_gpu, on_host = operands(1, 2, 64, 64, 16, HALF), torch.tensor([60]), torch.tensor([60], device="cpu")
    made, graph = [kind(lengths) for lengths in (on_host, on_gpu, [60])], torch.cuda.CUDAGraph()
    before = [snugattn.attention(*inputs, mask=mask) for mask in made]
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match="on the host cannot be captured in a CUDA graph"):
            snugattn.attention(*inputs, mask=made[0])
        outputs = [snugattn.attention(*inputs, mask=mask) for mask in made[1:]]
    on_gpu.fill_(9)
    graph.replay()
    torch.testing.assert_close(outputs, [snugattn.attention(*inputs, mask=kind([9])), before[2]])
