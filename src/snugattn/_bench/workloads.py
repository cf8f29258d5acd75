"""The benchmark's rows, which are the attention shapes of real models. This module imports no torch."""

from typing import NamedTuple

MODES = ("forward", "training")


class Workload(NamedTuple):
    name: str
    batches: int
    heads: int
    queries: int
    keys: int
    head_size: int
    dtype: str
    key_heads: int | None = None  # under GQA
    causal: bool = False
    trained_bias: bool = False  # a bias that needs a gradient, (1, heads, queries, keys)
    padding: bool = False  # a bool mask (batches, 1, 1, keys), with lengths spread evenly from an eighth to all
    added_padding: bool = False  # the same lengths, as a bias (batches, heads, 1, keys)
    prompt: tuple[int, int] | None = None  # the used and all keys of a leading prompt, as a bias (1, 1, 1, keys)
    dropout: float = 0.0
    softcap: float | None = None
    sinks: bool = False  # a trained logit for each head
    forward_only: bool = False
    window: int | None = None  # a causal sliding window of this many keys
    block_size: int | None = None  # of a block-sparse layout: a random tenth of the blocks, and the diagonal ones
    documents: tuple[int, int] | None = None  # the shortest and the longest of causal packed (varlen) documents
    page_size: int | None = None  # the padded keys are in a KV cache, with shuffled pages of this size, or 0 for none
    derivative: str | None = None  # "jvp", or "second" for double backward
    tf32: bool = False  # whether float32 matmuls may be TF32
    function: str | None = None  # the name of a score or mask function, in functions.py

    @property
    def shape(self) -> str:
        grouped = f" ({self.key_heads})" if self.key_heads else ""
        return f"{self.batches}, {self.heads}{grouped}, {self.queries}, {self.keys}, {self.head_size}"

    @property
    def is_vae(self) -> bool:
        return self.name.startswith("vae")

    @property
    def has_large_head(self) -> bool:
        """Whether the head is one on which PyTorch's fused kernels are so slow as to inflate a mean."""
        return self.head_size > 256

    @property
    def is_beyond_stock(self) -> bool:
        """Whether it has an option that `scaled_dot_product_attention` lacks."""
        return bool(self.softcap or self.sinks or self.function)

    @property
    def is_sparse(self) -> bool:
        return bool(self.window or self.block_size or self.documents)

    @property
    def in_means(self) -> bool:
        cached, more = self.page_size is not None, self.name.startswith("more-")
        return not (self.has_large_head or self.is_sparse or self.derivative or self.function or cached or more)

    @property
    def modes(self) -> tuple[str, ...]:
        return MODES[:1] if self.forward_only else MODES[1:] if self.derivative == "second" else MODES


DENSE = (
    Workload("sd15-self-4096", 4, 8, 4096, 4096, 40, "float16"),
    Workload("sd15-self-1024", 4, 8, 1024, 1024, 80, "float16"),
    Workload("sd15-self-256", 4, 8, 256, 256, 160, "float16"),
    Workload("sd15-cross-4096", 4, 8, 4096, 77, 40, "float16"),
    Workload("sd15-cross-1024", 4, 8, 1024, 77, 80, "float16"),
    Workload("sd15-cross-256", 4, 8, 256, 77, 160, "float16"),
    Workload("one-head-cross", 64, 1, 256, 77, 128, "float16"),
    Workload("sd15-self-fp32", 1, 8, 4096, 4096, 40, "float32"),
    Workload("sd15-mid-fp32", 4, 8, 1024, 1024, 80, "float32"),
    Workload("vae-512px", 4, 1, 4096, 4096, 512, "bfloat16"),
    Workload("vae-1024px", 1, 1, 16384, 16384, 512, "bfloat16"),
    Workload("vae-fp32", 1, 1, 16384, 16384, 512, "float32"),
    Workload("wide-8-heads", 1, 8, 8192, 8192, 512, "bfloat16"),
    Workload("sdxl-self-4096", 2, 10, 4096, 4096, 64, "bfloat16"),
    Workload("sdxl-self-1024", 2, 20, 1024, 1024, 64, "bfloat16"),
    Workload("sdxl-cross-1024", 2, 20, 1024, 77, 64, "bfloat16"),
    Workload("pixart-self", 2, 16, 4096, 4096, 72, "bfloat16"),
    Workload("flux", 1, 24, 4608, 4608, 128, "bfloat16"),
    Workload("flux-padded", 1, 24, 4608, 4608, 128, "bfloat16", prompt=(77, 512)),
    Workload("wan-480p", 1, 12, 32760, 32760, 128, "bfloat16"),
    Workload("llama-causal", 2, 32, 4096, 4096, 128, "bfloat16", key_heads=8, causal=True),
    Workload("gemma-causal", 2, 8, 4096, 4096, 256, "bfloat16", key_heads=4, causal=True),
    Workload("t5-bias-grad", 16, 12, 512, 512, 64, "bfloat16", trained_bias=True),
    Workload("bert-padding", 32, 12, 512, 512, 64, "bfloat16", padding=True),
    Workload("bert-dropout", 32, 12, 512, 512, 64, "bfloat16", dropout=0.1),
    Workload("decode", 8, 32, 1, 8192, 128, "bfloat16", key_heads=8, forward_only=True),
)

SPARSE = (
    Workload("window", 2, 16, 8192, 8192, 64, "bfloat16", window=1024),
    Workload("window-128", 2, 16, 8192, 8192, 128, "bfloat16", window=1024),
    Workload("blocks-128", 2, 16, 8192, 8192, 64, "bfloat16", block_size=128),
    Workload("blocks-32", 2, 16, 8192, 8192, 64, "bfloat16", block_size=32),
    Workload("packed", 1, 16, 16384, 16384, 64, "bfloat16", documents=(64, 4096)),
    Workload("packed-128", 1, 16, 16384, 16384, 128, "bfloat16", documents=(208, 4096)),  # 13 documents
)

_FUNCTIONS = (
    Workload("function-prefix", 4, 16, 4096, 4096, 64, "bfloat16", function="prefix"),
    Workload("function-sinks", 2, 16, 8192, 8192, 64, "bfloat16", function="sinks"),
    Workload("function-neighbourhood", 2, 16, 9216, 9216, 64, "bfloat16", function="neighbourhood"),
    Workload("function-relative", 2, 16, 4096, 4096, 64, "bfloat16", function="relative"),
    Workload("function-cap", 2, 16, 4096, 4096, 64, "bfloat16", causal=True, function="cap"),
)
FUNCTIONS = (*_FUNCTIONS, *(row._replace(name=f"{row.name}-128", head_size=128) for row in _FUNCTIONS))

DERIVATIVES = (
    Workload("jvp", 2, 16, 4096, 4096, 64, "bfloat16", derivative="jvp"),
    Workload("second", 2, 16, 4096, 4096, 64, "bfloat16", derivative="second"),
    Workload("jvp-65536", 1, 4, 65536, 65536, 64, "bfloat16", derivative="jvp"),
    Workload("second-65536", 1, 4, 65536, 65536, 64, "bfloat16", derivative="second"),
)

_RAGGED = Workload("decode-ragged", 64, 32, 1, 4096, 128, "bfloat16", key_heads=8, padding=True, forward_only=True)
CACHED = (_RAGGED._replace(page_size=0), _RAGGED._replace(name="decode-paged", page_size=16))

ON_GPU = (*DENSE, *SPARSE, *FUNCTIONS, *CACHED, *DERIVATIVES)

# Other models, batches, resolutions and prompts, then TF32 and other JVPs. They run only when asked for by name.
MORE = (
    Workload("more-animatediff-40", 8192, 8, 16, 16, 40, "float16"),
    Workload("more-animatediff-160", 512, 8, 16, 16, 160, "float16"),
    Workload("more-svd-temporal", 4608, 10, 25, 25, 64, "float16"),
    Workload("more-swin", 4096, 3, 49, 49, 32, "bfloat16", trained_bias=True),
    Workload("more-hiera", 2048, 2, 64, 64, 72, "bfloat16"),
    Workload("more-clip-text", 256, 12, 77, 77, 64, "bfloat16", causal=True),
    Workload("more-vit", 128, 12, 197, 197, 64, "bfloat16"),
    Workload("more-vit-fp32", 32, 12, 197, 197, 64, "float32"),
    Workload("more-clip-vision", 64, 16, 257, 257, 64, "float16"),
    Workload("more-dit", 32, 16, 256, 256, 72, "bfloat16"),
    Workload("more-dit-base", 64, 12, 256, 256, 64, "bfloat16"),
    Workload("more-siglip", 8, 16, 729, 729, 72, "bfloat16"),
    Workload("more-whisper", 4, 20, 1500, 1500, 64, "float16"),
    Workload("more-whisper-cross", 8, 20, 100, 1500, 64, "float16"),
    Workload("more-minilm", 128, 12, 128, 128, 32, "float16", padding=True),
    Workload("more-sd15-768px", 2, 8, 9216, 9216, 40, "float16"),
    Workload("more-sd15-mid", 2, 8, 64, 64, 160, "float16"),
    Workload("more-ip-adapter", 2, 8, 4096, 4, 40, "float16"),
    Workload("more-sdxl-portrait", 1, 20, 988, 988, 64, "float16"),
    Workload("more-sdxl-long-prompt", 2, 10, 4096, 231, 64, "float16"),
    Workload("more-sd3", 2, 24, 4429, 4429, 64, "float16"),
    Workload("more-pixart-cross", 2, 16, 4096, 300, 72, "float16", added_padding=True),
    Workload("more-flux-512px", 1, 24, 1536, 1536, 128, "bfloat16"),
    Workload("more-wan-cross", 1, 12, 32760, 512, 128, "bfloat16"),
    Workload("more-gpt2", 16, 12, 1024, 1024, 64, "bfloat16", causal=True),
    Workload("more-qwen-short", 8, 28, 512, 512, 128, "bfloat16", key_heads=4, causal=True),
    Workload("more-llama-short", 16, 32, 256, 256, 128, "bfloat16", key_heads=8, causal=True),
    Workload("more-llama-padded", 4, 32, 2048, 2048, 128, "bfloat16", key_heads=8, causal=True, padding=True),
    Workload("more-gemma-softcap", 2, 16, 4096, 4096, 256, "bfloat16", key_heads=8, causal=True, softcap=50.0),
    Workload("more-gpt-oss", 1, 64, 8192, 8192, 64, "bfloat16", key_heads=8, window=128, sinks=True),
    Workload("more-mistral-window", 1, 32, 8192, 8192, 128, "bfloat16", key_heads=8, window=4096),
    Workload("more-packed-short", 1, 16, 16384, 16384, 128, "bfloat16", documents=(32, 1024)),
    Workload("more-wide-causal", 1, 16, 4096, 4096, 512, "bfloat16", key_heads=4, causal=True),
    Workload("more-wide-384", 1, 8, 8192, 8192, 384, "bfloat16"),
    Workload("more-decode-one", 1, 32, 1, 2000, 128, "bfloat16", key_heads=8, forward_only=True),
    Workload("more-decode-qwen", 20, 28, 1, 4000, 128, "bfloat16", key_heads=4, forward_only=True),
    Workload("more-decode-early", 64, 32, 1, 100, 128, "bfloat16", key_heads=8, forward_only=True),
    Workload("more-decode-padded", 16, 32, 1, 4000, 128, "bfloat16", key_heads=8, padding=True, forward_only=True),
    Workload("more-tf32-sd15-self", 1, 8, 4096, 4096, 40, "float32", tf32=True),
    Workload("more-tf32-sd15-mid", 4, 8, 1024, 1024, 80, "float32", tf32=True),
    Workload("more-tf32-vae", 1, 1, 16384, 16384, 512, "float32", tf32=True),
    Workload("more-jvp-128", 1, 24, 4096, 4096, 128, "bfloat16", derivative="jvp"),
    Workload("more-jvp-40", 3, 8, 3969, 3969, 40, "float16", derivative="jvp"),
    Workload("more-jvp-cross", 4, 8, 4096, 77, 40, "float16", derivative="jvp"),
    Workload("more-jvp-fp32", 2, 8, 4096, 4096, 64, "float32", derivative="jvp"),
)

# Without a GPU: SD 1.5's rows, and a smaller row for each kind of mask and option.
_FEW_RAGGED = _RAGGED._replace(batches=8, keys=1024, dtype="float32")
ON_CPU = (
    *(workload._replace(dtype="float32") for workload in DENSE[:6]),
    Workload("gpt2-causal", 2, 12, 1024, 1024, 64, "float32", causal=True),
    Workload("llama-causal", 1, 16, 1024, 1024, 128, "float32", key_heads=4, causal=True),
    Workload("t5-bias-grad", 4, 12, 256, 256, 64, "float32", trained_bias=True),
    Workload("pixart-cross", 2, 16, 1024, 120, 72, "float32", added_padding=True),
    Workload("bert-padding", 8, 12, 256, 256, 64, "float32", padding=True),
    Workload("bert-dropout", 8, 12, 256, 256, 64, "float32", dropout=0.1),
    Workload("decode", 2, 32, 1, 2048, 128, "float32", key_heads=8, forward_only=True),
    _FEW_RAGGED._replace(name="decode-padded"),
    Workload("window", 1, 8, 2048, 2048, 64, "float32", window=256),
    Workload("blocks-128", 1, 8, 2048, 2048, 64, "float32", block_size=128),
    Workload("blocks-32", 1, 8, 2048, 2048, 64, "float32", block_size=32),
    Workload("packed", 1, 8, 2048, 2048, 64, "float32", documents=(16, 512)),
    Workload("packed-short", 1, 8, 2048, 2048, 64, "float32", documents=(2, 16)),
    _FEW_RAGGED._replace(page_size=0),
    _FEW_RAGGED._replace(name="decode-paged", page_size=16),
)
