"""Stand-ins for the benchmark's peer libraries: their signatures and conventions, over the plain formula.

Each signature has the library's own parameters in its own order, up to the last that the benchmark passes.
"""

import itertools
import math
from types import ModuleType

import torch


def one_sequence(q, k, v, causal=False, left=-1, softcap=0.0, sinks=None, dropout=0.0):
    """Attention over (L, H, D) tensors, with the band aligned to the last key."""
    assert q.dtype == k.dtype == v.dtype != torch.float32
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.float(), k.float()) / math.sqrt(q.shape[2])
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    if causal:
        scores = scores.masked_fill(behind < 0, -math.inf)
    if left not in (None, -1):
        scores = scores.masked_fill(behind > left, -math.inf)
    total = scores.exp().sum(2, keepdim=True) + (0 if sinks is None else sinks.float().exp()[:, None, None])
    weights = torch.nn.functional.dropout(scores.exp() / total, dropout)
    return torch.einsum("hij,jhd->ihd", weights, v.float()).to(q.dtype)


def spans(offsets):
    assert offsets.dtype == torch.int32
    return [slice(*pair) for pair in itertools.pairwise(offsets.tolist())]


def on_batches(q, k, v, lengths, table, *options):
    assert all(x is None or x.dtype == torch.int32 for x in (lengths, table))
    if table is not None:
        k, v = (x[table].flatten(1, 2) for x in (k, v))
    ends = [None] * len(q) if lengths is None else lengths
    return torch.stack([one_sequence(a, b[:n], c[:n], *options) for a, b, c, n in zip(q, k, v, ends, strict=True)])


def on_packing(q, k, v, q_offsets, k_offsets, longest, *options):
    pairs = list(zip(spans(q_offsets), spans(k_offsets), strict=True))
    assert longest in (None, tuple(max(span.stop - span.start for span in side) for side in zip(*pairs, strict=True)))
    return torch.cat([one_sequence(q[rows], k[keys], v[keys], *options) for rows, keys in pairs])


def module_of(name, *members):
    module = ModuleType(name)
    module.__file__ = __file__
    vars(module).update({member.__name__: member for member in members})
    return module


# fmt: off
def flash_attn_2():
    def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
        return on_batches(q, k, v, None, None, causal, window_size[0], softcap, None, dropout_p)

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0,
    ):
        options = causal, window_size[0], softcap, None, dropout_p
        return on_packing(q, k, v, cu_seqlens_q, cu_seqlens_k, (max_seqlen_q, max_seqlen_k), *options)

    def flash_attn_with_kvcache(
        q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
        cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
        window_size=(-1, -1), softcap=0.0,
    ):
        assert block_table is None or k_cache.shape[1] % 256 == 0
        return on_batches(q, k_cache, v_cache, cache_seqlens, block_table, causal, window_size[0], softcap).detach()

    functions = flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
    return module_of("flash_attn.flash_attn_interface", *functions)


def flash_attn_3():
    def flash_attn_func(
        q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
        window_size=(-1, -1), attention_chunk=0, softcap=0.0,
    ):
        return on_batches(q, k, v, None, None, causal, window_size[0], softcap)

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
        softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
        window_size=(-1, -1), attention_chunk=0, softcap=0.0,
    ):
        options = causal, window_size[0], softcap
        return on_packing(q, k, v, cu_seqlens_q, cu_seqlens_k, (max_seqlen_q, max_seqlen_k), *options)

    def flash_attn_with_kvcache(
        q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
        cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, cu_seqlens_k_new=None,
        max_seqlen_q=None, rotary_seqlens=None, q_descale=None, k_descale=None, v_descale=None, softmax_scale=None,
        causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0,
    ):
        return on_batches(q, k_cache, v_cache, cache_seqlens, page_table, causal, window_size[0], softcap).detach()

    return module_of("flash_attn_interface", flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache)


def flash_attn_4():
    def flash_attn_func(
        q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False, window_size=(None, None),
        learnable_sink=None, softcap=0.0, num_splits=1,
    ):
        return on_batches(q, k, v, None, None, causal, window_size[0], softcap, learnable_sink), None

    def flash_attn_varlen_func(
        q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
        min_seqlen_k=None, seqused_q=None, seqused_k=None, gather_kv_indices=None, page_table=None,
        softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None, softcap=0.0, num_splits=1,
    ):
        options = causal, window_size[0], softcap, learnable_sink
        if cu_seqlens_q is None:
            return on_batches(q, k, v, seqused_k, page_table, *options), None
        return on_packing(q, k, v, cu_seqlens_q, cu_seqlens_k, (max_seqlen_q, max_seqlen_k), *options), None

    return module_of("flash_attn.cute", flash_attn_func, flash_attn_varlen_func)


class Wrapper:
    plans = 0

    def __init__(self, float_workspace_buffer, kv_layout="NHD", use_cuda_graph=False):
        assert (float_workspace_buffer.dtype, kv_layout) == (torch.uint8, "NHD")

    def remember(self, heads, dtype, *options):
        Wrapper.plans += 1
        self.heads, self.dtype, self.options = heads, dtype, options

    def check(self, q, k):
        assert (q.shape[1], *k.shape[-2:], q.dtype) == (*self.heads, self.dtype)
        assert not q.requires_grad


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    def plan(
        self, qo_indptr, kv_indptr, num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo=None, custom_mask=None,
        packed_custom_mask=None, causal=False, pos_encoding_mode="NONE", use_fp16_qk_reduction=False, window_left=-1,
        logits_soft_cap=None, sm_scale=None, rope_scale=None, rope_theta=None, q_data_type="float16", kv_data_type=None,
    ):
        self.offsets = qo_indptr, kv_indptr
        self.remember((num_qo_heads, num_kv_heads, head_dim_qk), q_data_type, causal, window_left, logits_soft_cap)

    def run(self, q, k, v):
        self.check(q, k)
        return on_packing(q, k, v, *self.offsets, None, *self.options)


class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads, num_kv_heads,
        head_dim_qk, page_size, head_dim_vo=None, custom_mask=None, packed_custom_mask=None, causal=False,
        pos_encoding_mode="NONE", use_fp16_qk_reduction=False, sm_scale=None, window_left=-1, logits_soft_cap=None,
        rope_scale=None, rope_theta=None, q_data_type="float16", kv_data_type=None,
    ):
        assert paged_kv_indices.dtype == paged_kv_last_page_len.dtype == torch.int32
        assert all(0 < last <= page_size for last in paged_kv_last_page_len)
        pages = [paged_kv_indices[span] for span in spans(paged_kv_indptr)]
        self.sequences = list(zip(spans(qo_indptr), pages, paged_kv_last_page_len - page_size, strict=True))
        self.page_size = page_size
        self.remember((num_qo_heads, num_kv_heads, head_dim_qk), q_data_type, causal, window_left, logits_soft_cap)

    def run(self, q, paged_kv_cache, *sinks):
        self.check(q, paged_kv_cache[0])
        assert isinstance(paged_kv_cache, tuple)
        assert paged_kv_cache[0].shape[1] == self.page_size
        outputs = []
        for rows, pages, end in self.sequences:
            k, v = (x[pages].flatten(0, 1)[: int(end) or None] for x in paged_kv_cache)
            outputs.append(one_sequence(q[rows], k, v, *self.options, *sinks))
        return torch.cat(outputs)


class BatchAttentionWithAttentionSinkWrapper(BatchPrefillWithPagedKVCacheWrapper):
    def __init__(
        self, float_workspace_buffer, kv_layout="NHD", *, q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16,
        head_dim_qk=128, head_dim_vo=128, window_left=-1,
    ):
        self.built_for = q_data_type, kv_data_type, head_dim_qk, head_dim_vo, window_left

    def run(self, q, paged_kv_cache, sink, sm_scale):
        assert self.built_for == (q.dtype, q.dtype, q.shape[2], q.shape[2], self.options[1])
        assert (sink.dtype, sm_scale) == (torch.float32, q.shape[2] ** -0.5)
        return super().run(q, paged_kv_cache, sink)


class BatchDecodeWithPagedKVCacheWrapper(BatchPrefillWithPagedKVCacheWrapper):
    def __init__(self, float_workspace_buffer, kv_layout="NHD", use_cuda_graph=False, use_tensor_cores=False):
        super().__init__(float_workspace_buffer, kv_layout)

    def plan(
        self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size,
        pos_encoding_mode="NONE", window_left=-1, logits_soft_cap=None, q_data_type="float16", kv_data_type=None,
    ):
        super().plan(
            torch.arange(len(indptr)).int(), indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim,
            page_size, window_left=window_left, logits_soft_cap=logits_soft_cap, q_data_type=q_data_type,
        )


def flashinfer():
    return module_of(
        "flashinfer", BatchPrefillWithRaggedKVCacheWrapper, BatchPrefillWithPagedKVCacheWrapper,
        BatchAttentionWithAttentionSinkWrapper, BatchDecodeWithPagedKVCacheWrapper,
    )


def ffpa():
    def ffpa_attn_func(
        query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False,
        backend="triton",
    ):
        assert enable_gqa or query.shape[1] == key.shape[1]
        if query.shape[3] <= 256 or {"triton": key.shape[2] < 512, "cutedsl": False}[backend]:
            return torch._C._nn.scaled_dot_product_attention(
                query, key, value, is_causal=is_causal, enable_gqa=enable_gqa
            )
        return on_batches(*(x.transpose(1, 2) for x in (query, key, value)), None, None, is_causal).transpose(1, 2)

    return module_of("ffpa_attn", ffpa_attn_func)
# fmt: on


def sageattention():
    def sageattn(q, k, v, tensor_layout="HND", is_causal=False):
        assert tensor_layout == "HND"
        k -= k.mean(2, keepdim=True)  # as release 1.0.6 does
        return on_batches(*(x.transpose(1, 2) for x in (q, k, v)), None, None, is_causal).transpose(1, 2)

    return module_of("sageattention", sageattn)


def comfy_kitchen():
    def int8_attention(q, k, v, *, scale=None, attn_mask=None):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q.float() @ k.float().mT / math.sqrt(q.shape[3])
        if attn_mask is not None:
            scores += attn_mask.float().log() if attn_mask.dtype == torch.bool else attn_mask
        return (scores.softmax(3) @ v.float()).to(q.dtype)

    return module_of("comfy_kitchen", int8_attention)


def every_module():
    modules = flash_attn_2(), flash_attn_3(), flash_attn_4(), flashinfer(), ffpa(), sageattention(), comfy_kitchen()
    return {module.__name__: module for module in modules}
