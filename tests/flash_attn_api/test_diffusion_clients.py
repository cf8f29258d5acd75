"""The ways in which Wan, HunyuanVideo, kohya's trainers and diffusers call flash-attn."""

import pytest
import torch

import snugattn
from snugattn import flash_attn
from snugattn.flash_attn import bert_padding, flash_attn_interface

from support.accuracy import Definition, assert_accurate
from support.children import finish, start
from support.sites import served

BATCH, HEADS, SIZE = 3, 2, 128


def below(lengths, count, device):
    return torch.arange(count, device=device) < torch.tensor(lengths, device=device)[:, None]


def offsets(lengths, device):
    return torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32).to(device, non_blocking=True)


def check(attend, device, queries, keys, visible, *, key_heads=HEADS, calls=1):
    """Holds `attend(q, k, v)`, on (B, L, H, D), to the accuracy rule. `visible` is (B, queries or 1, keys)."""
    shapes = [(BATCH, queries, HEADS, SIZE), *[(BATCH, keys, key_heads, SIZE)] * 2]
    operands = [torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in shapes]
    with served() as made, torch.autocast(device, torch.bfloat16):
        output = attend(*operands)
    assert made.total() == calls
    d_output = torch.randn_like(output)
    results = output.detach(), *torch.autograd.grad(output, operands, d_output)
    given = (x.detach().transpose(1, 2) for x in (*operands, d_output))
    names = "output", "query", "key", "value"
    assert_accurate(
        Definition(*given, visible[:, None].expand(-1, -1, queries, -1)),
        {name: x.transpose(1, 2) for name, x in zip(names, results, strict=True)},
    )


@pytest.mark.parametrize(
    ("keys", "lengths", "window"),
    [(150, [147, 60, 1], (-1, -1)), (40, [40, 40, 40], (-1, -1)), (150, [147, 60, 100], (20, 20))],
    ids=["self", "cross", "window"],
)
def test_wan_packs_only_the_keys_and_gives_a_bound_for_their_length(device, keys, lengths, window):
    queries, used = 150, below(lengths, keys, device)

    def attend(q, k, v):
        return flash_attn.flash_attn_varlen_func(
            q=q.flatten(0, 1),
            k=k[used],
            v=v[used],
            cu_seqlens_q=offsets([queries] * BATCH, device),
            cu_seqlens_k=offsets(lengths, device),
            max_seqlen_q=queries,
            max_seqlen_k=keys,
            dropout_p=0.0,
            softmax_scale=None,
            causal=False,
            window_size=window,
            deterministic=False,
        ).unflatten(0, (BATCH, queries))

    visible = used[:, None]
    if window != (-1, -1):
        diagonal = torch.arange(queries) + torch.tensor(lengths)[:, None] - queries
        visible = visible & ((torch.arange(keys) - diagonal[..., None]).abs() <= window[0]).to(device)
    check(attend, device, queries, keys, visible)


@pytest.mark.parametrize("dropout", [(), (0.0,)], ids=["hunyuan_video", "kohya"])
def test_padding_as_sequences_of_its_own_that_may_be_empty(device, dropout):
    tokens, lengths = 150, [150, 131, 149]
    cu_seqlens = offsets([part for length in lengths for part in (length, tokens - length)], device)

    def attend(*operands):
        rows = [x.view(BATCH * tokens, HEADS, SIZE) for x in operands]
        output = flash_attn_interface.flash_attn_varlen_func(*rows, cu_seqlens, cu_seqlens, tokens, tokens, *dropout)
        return output.view(BATCH, tokens, HEADS, SIZE)

    used = below(lengths, tokens, device)
    check(attend, device, tokens, tokens, used[:, :, None] == used[:, None])


@pytest.mark.parametrize("padding", [20, 0])
def test_hunyuan_videos_sequence_parallelism_gives_the_padding_to_the_private_forward(device, padding):
    q, k, v = torch.randn(3, 1, 100, HEADS, SIZE, device=device).bfloat16()[:, :, 100 - padding :]
    unused = {"window_size_left": -1, "window_size_right": -1, "softcap": 0.0, "alibi_slopes": None}
    assert flash_attn.__version__ >= "2.7.0"
    output, *_ = flash_attn_interface._flash_attn_forward(
        q, k, v, dropout_p=0.0, softmax_scale=SIZE**-0.5, causal=False, return_softmax=False, **unused
    )
    assert torch.equal(output, flash_attn.flash_attn_func(q, k, v))
    assert output.shape == q.shape


def test_kohya_splits_a_batch_into_slices(device):
    tokens, lengths = 150, [150, 131, 2]

    def attend(*operands):
        output = torch.zeros_like(operands[0])
        for row, length in enumerate(lengths):
            output[row, :length] = flash_attn.flash_attn_func(*(x[row, None, :length] for x in operands), 0.0)[0]
        return output

    used = below(lengths, tokens, device)
    check(attend, device, tokens, tokens, used[:, :, None] & used[:, None], calls=BATCH)


def test_kohyas_lumina_unpads_grouped_heads(device):
    tokens, lengths = 150, [150, 131, 2]
    used, cu_seqlens = below(lengths, tokens, device), offsets(lengths, device)
    indices = used.flatten().nonzero().flatten()

    def attend(*operands):
        rows = [bert_padding.index_first_axis(x.flatten(0, 1), indices) for x in operands]
        sizes = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens, "max_seqlen_q": tokens, "max_seqlen_k": tokens}
        output = flash_attn.flash_attn_varlen_func(*rows, **sizes, softmax_scale=SIZE**-0.5)
        return bert_padding.pad_input(output, indices, BATCH, tokens)

    check(attend, device, tokens, tokens, used[:, :, None] & used[:, None], key_heads=1)


def _attend(q, k, v):
    return flash_attn.flash_attn_func(q, k, v)


class FlashBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.qkv, self.out = 2, torch.nn.Linear(8, 48), torch.nn.Linear(16, 8)

    def forward(self, x):
        return self.out(_attend(*self.qkv(x).unflatten(-1, (3, 2, 8)).unbind(2)).flatten(2))


def test_preflight_counts_a_layer_that_calls_the_drop_in():
    report = snugattn.preflight(FlashBlock())
    assert report.ok
    assert str(report).splitlines()[-1].split()[:4] == ["FlashBlock", "1", "2", "8"]


DIFFUSERS = """
import sys

if sys.argv[2] == "install":
    import snugattn.flash_attn

    snugattn.flash_attn.install()

import pytest, torch, snugattn
from support import diffusion
from support.sites import served

device = sys.argv[1]
torch.backends.cudnn.allow_tf32 = False
padding = {"attention_mask": (torch.arange(23) < torch.tensor([[23], [15]]))[:, None, None].to(device)}
for family, backend, masks in [
    (diffusion.wan, "flash", {}),
    (diffusion.wan, "flash_varlen", {}),
    (diffusion.flux, "flash_varlen", padding),
    (diffusion.flux, "flash", padding),
]:
    torch.manual_seed(0)
    tiny = family()
    inputs = {name: x.to(device) for name, x in tiny.inputs.items()}
    tiny = tiny._replace(inputs=inputs | ({"joint_attention_kwargs": masks} if masks else {}))
    tiny.model.to(device).set_attention_backend("_native_math")
    expected = tiny.run()
    tiny.model.set_attention_backend(backend)
    for enabled in (False, True):
        if enabled:
            snugattn.enable(tiny.model)
        elif masks and backend == "flash":
            with pytest.raises(ValueError, match="attn_mask"):  # diffusers' own refusal
                tiny.run()
            continue
        with served() as calls:
            diffusion.assert_same(tiny.run(), expected)
        print(backend, calls.total() == tiny.calls)
"""


@pytest.mark.parametrize(
    ("way", "launcher"), [("install", ()), ("run", ("-m", "snugattn", "run", "--provide", "flash_attn"))]
)
def test_diffusers_flash_back_ends(tmp_path, device, way, launcher):
    pytest.importorskip("diffusers")
    (script := tmp_path / "train.py").write_text(DIFFUSERS)
    output, _ = finish(start(*launcher, str(script), device, way))
    assert output.splitlines() == [*["flash True"] * 2, *["flash_varlen True"] * 4, "flash True"]
