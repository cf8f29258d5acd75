"""Work and memory follow the visible area. Work is counted, not timed."""

import pytest
import torch

import snugattn
from snugattn import masks
from snugattn._backends.tiled import passes

from support.memory import peak_bytes
from support.sites import Site, needs_interpreter, operands

HALF = torch.float16

PATTERNS = {
    "window": lambda length: masks.Window(127, 0),
    "padded window": lambda length: masks.Window(127, 0) & (torch.arange(length) < length - 9),
    "packed": lambda length: masks.Packed(range(0, length + 1, 128)),
    "layout": lambda length: masks.BlockSparse(torch.eye(length // 128, dtype=torch.bool, device="cpu").flip(0), 128),
    "lengths": lambda length: masks.KeyLengths([100]),
    "function": lambda length: masks.Function(lambda batch, head, i, j: i // 128 == j // 128) | masks.Window(0, 0),
}


@pytest.mark.parametrize("kind", PATTERNS)
def test_tiled_at_ten_times_the_length(monkeypatch, device, kind):
    scores, products = [], passes.Tiled._products
    monkeypatch.setattr(
        passes.Tiled, "_products", lambda *given: scores.append((found := products(*given)).numel()) or found
    )

    def cost(length):
        with torch.device(device):
            inputs, mask = operands(1, 1, length, length, 16), PATTERNS[kind](length)
        scores.clear()
        return peak_bytes(lambda: Site(device, "tiled").run(*inputs, mask=mask), device), sum(scores)

    shortest = 1024 if device == "cpu" else 16384
    (memory, work), (more_memory, more_work) = cost(shortest), cost(10 * shortest)
    assert 9 * work < more_work < 11.5 * work
    assert more_memory < 11 * memory


@needs_interpreter
@pytest.mark.parametrize("kind", PATTERNS)
def test_the_kernels_visit_only_what_is_visible(monkeypatch, kind):
    from triton.runtime.interpreter import InterpreterBuilder

    products, dot = [], InterpreterBuilder.create_dot
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *rest: products.append(a.data.size * b.data.shape[1]) or dot(self, a, b, *rest),
    )
    length, size = 512, 16
    mask = PATTERNS[kind](length)
    Site("cpu", "triton").run(*operands(1, 1, length, length, size, HALF), mask=mask)
    visible = int(mask.to_dense(length, length).sum())
    assert visible <= sum(products) / (9 * size) < 1.6 * visible  # two products forward and seven backward


@pytest.mark.gpu
@pytest.mark.parametrize("kind", PATTERNS)
def test_the_kernels_memory_at_ten_times_the_length(kind):
    def memory(length):
        with torch.device("cuda"):
            inputs, mask = operands(1, 8, length, length, 64, HALF), PATTERNS[kind](length)
        Site("cuda", "triton").run(*inputs, mask=mask)
        return peak_bytes(lambda: Site("cuda", "triton").run(*inputs, mask=mask), "cuda")

    assert memory(81920) < 10.5 * memory(8192)


def test_two_bool_tensors_are_not_joined_into_one(device):
    with torch.device(device):
        inputs, length = operands(1, 1, 8192, 8192, 4), 8192
        mask = masks.Window(9, 9) & (torch.arange(length) > 5) & (torch.arange(length) > 5)[:, None]
    snugattn.attention(*inputs, mask=mask)
    assert peak_bytes(lambda: snugattn.attention(*inputs, mask=mask), device) < length * length // 4
