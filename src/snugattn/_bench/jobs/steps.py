"""A job's random inputs, and the step that it repeats."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from . import models
from .catalog import Job

Step = Callable[[], Tensor]

_NEW_TOKENS = 16
_CLIP_TOKENS, _T5_TOKENS = 77, 512
_FLOAT16_LOSS_SCALE = 1024.0

_unseen_lengths = itertools.count(1)  # one count for the process, as the caches that remember lengths are


class Built(NamedTuple):
    """A job that is ready to run."""

    job: Job  # with the dtype that it runs in
    device: torch.device
    model: Any
    step: Step  # returns the loss, the output or the tokens, and does not wait for the GPU
    renew: Callable[[], None] = lambda: None  # readies the inputs of the next pair of steps
    # Runs a transformers model once, briefly: its first forward after a switch works out which masks it takes.
    settle: Callable[[], object] = lambda: None


class _Inputs:
    """Random inputs for one job."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device, self.dtype = job, device, getattr(torch, job.dtype)
        self.batch, *self.sides = job.shape

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(self.batch, *shape, device=self.device, dtype=self.dtype)

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, (self.batch, *shape), device=self.device)

    def present(self, length: int) -> Tensor:
        """True at the tokens that are not padding. A padded batch's rows run evenly from half the length to all."""
        lengths = torch.linspace(length, length // 2 if self.job.padded else length, self.batch, device=self.device)
        return torch.arange(length, device=self.device) < lengths[:, None]


def _unet(model: Any, inputs: _Inputs) -> Step:
    latents, timesteps = inputs.normal(4, *inputs.sides), inputs.below(1000)
    prompt = inputs.normal(_CLIP_TOKENS, model.config.cross_attention_dim)
    added = {"text_embeds": inputs.normal(1280), "time_ids": inputs.normal(6)}  # SDXL alone reads them
    return lambda: model(latents, timesteps, prompt, added_cond_kwargs=added).sample


def _flux(model: Any, inputs: _Inputs) -> Step:
    places = torch.cartesian_prod(*(torch.arange(side, device=inputs.device) for side in (1, *inputs.sides)))
    given = {
        "hidden_states": inputs.normal(len(places), model.config.in_channels),
        "encoder_hidden_states": inputs.normal(_T5_TOKENS, model.config.joint_attention_dim),
        "pooled_projections": inputs.normal(model.config.pooled_projection_dim),
        "timestep": inputs.normal().sigmoid(),
        "img_ids": places.to(inputs.dtype),
        "txt_ids": places.new_zeros((_T5_TOKENS, 3), dtype=inputs.dtype),
    }
    return lambda: model(**given).sample


def _wan(model: Any, inputs: _Inputs) -> Step:
    latents, timesteps = inputs.normal(model.config.in_channels, *inputs.sides), inputs.below(1000)
    prompt = inputs.normal(_T5_TOKENS, model.config.text_dim)
    return lambda: model(latents, timesteps, prompt).sample


def _llama(model: Any, inputs: _Inputs) -> Step:
    tokens = inputs.below(model.config.vocab_size, *inputs.sides)
    return lambda: model(tokens, labels=tokens, use_cache=False).loss


def _labels(model: Any, inputs: _Inputs) -> dict[str, Tensor]:
    """The keyword with which a classifier in training returns its loss first."""
    return {"labels": inputs.below(model.config.num_labels)} if model.training else {}


def _encoder(model: Any, inputs: _Inputs) -> Step:
    tokens, labels = inputs.below(model.config.vocab_size, *inputs.sides), _labels(model, inputs)
    mask = inputs.present(*inputs.sides).long()
    return lambda: model(tokens, attention_mask=mask, **labels)[0]


def _vit(model: Any, inputs: _Inputs) -> Step:
    images, labels = inputs.normal(3, *inputs.sides), _labels(model, inputs)
    return lambda: model(images, **labels)[0]


def _transformer(model: Any, inputs: _Inputs) -> Step:
    (length,) = inputs.sides
    source, target = (inputs.normal(length, model.d_model) for _ in range(2))
    padding = ~inputs.present(length)
    causal = model.generate_square_subsequent_mask(length, inputs.device, inputs.dtype)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding, "tgt_mask": causal}
    return lambda: model(source, target, **masks, tgt_is_causal=True)


_FORWARDS = {
    "sd15": _unet,
    "sdxl": _unet,
    "flux": _flux,
    "wan": _wan,
    "llama": _llama,
    "bert": _encoder,
    "minilm": _encoder,
    "vit": _vit,
    "transformer": _transformer,
}


def _training(model: Any, forward: Step, dtype: torch.dtype) -> Step:
    """Forward, backward and AdamW. A forward that returns no loss is trained towards a random target."""
    # The usual epsilon is 0 in float16, and so are most gradients of an unscaled loss. Adam's step ignores the scale.
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-5, eps=1e-4)
    scale = _FLOAT16_LOSS_SCALE if dtype == torch.float16 else 1.0
    target = functools.cache(lambda shape, device: torch.randn(shape, device=device))

    def step() -> Tensor:
        output = forward()
        loss = mse_loss(output.float(), target(output.shape, output.device)) if output.ndim else output
        (loss * scale).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _generation(model: Any, inputs: _Inputs) -> Built:
    """Greedy generation after left-padded prompts."""
    prompts: dict[str, Tensor] = {}

    def renew() -> None:
        (length,) = inputs.sides
        if inputs.job.task == "generate-anew":  # past all that the last generation reached, and odd and even in turn
            length += (_NEW_TOKENS + 1) * next(_unseen_lengths)
        prompts["input_ids"] = inputs.below(model.config.vocab_size, length)
        prompts["attention_mask"] = inputs.present(length).flip(1).long()

    def generate(given: dict[str, Tensor], count: int) -> Any:
        return model.generate(**given, min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0)

    renew()
    step, settle = functools.partial(generate, prompts, _NEW_TOKENS), functools.partial(generate, dict(prompts), 2)
    return Built(inputs.job, inputs.device, model, step, renew, settle)


def build(job: Job, device: torch.device) -> Built:
    """Builds the job's model and inputs, and runs nothing. A card with no bfloat16 gets float16."""
    if job.dtype == "bfloat16" and device.type == "cuda" and not torch.cuda.is_bf16_supported(False):
        job = job._replace(dtype="float16")
    torch.manual_seed(0)
    inputs = _Inputs(job, device)
    model = models.make(job, device, inputs.dtype)
    if job.task.startswith("generate"):
        return _generation(model, inputs)
    forward = _FORWARDS[job.model](model, inputs)
    step = _training(model, forward, inputs.dtype) if model.training else torch.no_grad()(forward)
    built = Built(job, device, model, step)
    return built._replace(settle=step) if models.ARCHITECTURES[job.model].library == "transformers" else built
