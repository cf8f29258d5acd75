"""The benchmark's jobs. This module imports no torch."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

_TINY_BATCH, _TINY_LENGTH = 2, 8


class Way(str, Enum):
    """A way in: `patch_torch()`, `enable`, or transformers' `attn_implementation="snugattn"`."""

    PATCH = "patch"
    ENABLE = "enable"
    NAME = "name"


class LeftOut(Exception):
    """The reason why a job or a row cannot run here."""


class Job(NamedTuple):
    name: str
    model: str  # a key of `models.ARCHITECTURES`
    task: str  # "lora", "train", "infer", "generate", or "generate-anew" for lengths that change with each pair
    shape: tuple[int, ...]  # the batch, then its tokens, or the sides of its images or latents
    dtype: str
    padded: bool = False
    tiny: bool = False

    @property
    def in_mean(self) -> bool:
        return not self.name.startswith("more-")

    @property
    def trains(self) -> bool:
        return self.task in ("lora", "train")

    def shrunk(self) -> Job:
        """The same job with a few narrow layers and short inputs, in float32, which a CPU runs in milliseconds."""
        batch, *lengths = self.shape
        shape = min(batch, _TINY_BATCH), *(min(length, _TINY_LENGTH) for length in lengths)
        return self._replace(shape=shape, dtype="float32", tiny=True)


MAIN = (
    Job("job-sd15-lora", "sd15", "lora", (1, 64, 64), "float16"),
    Job("job-sd15-lora-8", "sd15", "lora", (8, 64, 64), "float16"),
    Job("job-sd15-sample", "sd15", "infer", (2, 64, 64), "float16"),
    Job("job-sdxl-lora", "sdxl", "lora", (1, 128, 128), "bfloat16"),
    Job("job-flux-sample", "flux", "infer", (1, 64, 64), "bfloat16"),
    Job("job-wan-sample", "wan", "infer", (1, 21, 60, 104), "bfloat16"),
    Job("job-llama-lora", "llama", "lora", (1, 4096), "bfloat16"),
    Job("job-llama-generate", "llama", "generate", (8, 512), "bfloat16", padded=True),
    Job("job-bert-train", "bert", "train", (16, 256), "bfloat16", padded=True),
)

# These run only when asked for by name. The first one's lengths start above every other generation's.
MORE = (
    Job("more-job-new-lengths", "llama", "generate-anew", (8, 512), "bfloat16", padded=True),
    Job("more-job-chat", "llama", "generate", (1, 256), "bfloat16"),
    Job("more-job-vit-train", "vit", "train", (64, 224, 224), "bfloat16"),
    Job("more-job-vit-infer", "vit", "infer", (32, 224, 224), "float16"),
    Job("more-job-minilm", "minilm", "infer", (32, 128), "float16", padded=True),
    Job("more-job-transformer", "transformer", "train", (32, 128), "bfloat16", padded=True),
)

BY_NAME = {job.name: job for job in (*MAIN, *MORE)}
