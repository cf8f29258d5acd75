"""Compares the accuracy of int8 attention with SageAttention 1's, on pretrained models and on synthetic inputs.

    python tools/int8_accuracy.py capture acts.pt --text prose.txt --image photo.jpg --audio speech.wav
    python tools/int8_accuracy.py measure acts.pt
    python tools/int8_accuracy.py perplexity HuggingFaceTB/SmolLM2-135M-Instruct --text prose.txt

`capture` runs on the CPU and downloads the models. The others need an NVIDIA GPU and `sageattention==1.0.6`. Their exit
status is 1 if any error of ours is larger than SageAttention's, or if ours moves the perplexity by more than 0.5%.
"""

import argparse
import importlib.metadata
import itertools
import math
import statistics
import sys
import warnings
import wave
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import snugattn
from snugattn import masks

LANGUAGE_MODEL, SPEECH_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-base"
IMAGE_SIDES = {"google/vit-base-patch16-224": 224, "facebook/dinov2-small": 518}  # 197 and 1370 tokens
SAMPLE_RATE = 16000
WINDOW = 1024  # in tokens
SYNTHETIC_HEADS, SYNTHETIC_LENGTH = 4, 2048
PERPLEXITY_TOLERANCE = 0.005
DEVICE, SAGE, DTYPES = "cuda", "sage", ("float16", "bfloat16")


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    causal: bool

    def to(self, target: str | torch.dtype) -> "Call":
        return Call(*(x.to(target) for x in self[:3]), self.scale, self.causal)


Method = Callable[[Call], Tensor]


def exact(call: Call) -> Tensor:
    """PyTorch's attention, in the call's own dtype."""
    key, value = (x.repeat_interleave(call.query.shape[1] // x.shape[1], 1) for x in (call.key, call.value))
    return nn.functional.scaled_dot_product_attention(call.query, key, value, scale=call.scale, is_causal=call.causal)


def ours(call: Call, backend: str) -> Tensor:
    mask = masks.Causal() if call.causal else None
    options: dict[str, Any] = {"mask": mask, "scale": call.scale, "backend": backend, "precision": "int8"}
    with warnings.catch_warnings():
        # A kernel that fails its first-use check is replaced by the exact one, which would flatter the result.
        warnings.filterwarnings("error", "snugattn: computing exactly")
        output = snugattn.attention(*call[:3], **options)
    decision = snugattn.explain(*call[:3], **options)
    if (decision.backend, decision.precision) != (backend, "int8"):
        raise AssertionError(f"{backend} did not use int8:\n{decision}")
    return output


def sage(call: Call) -> Tensor:
    import sageattention

    if sageattention.sageattn.__module__ != "sageattention.core":
        raise AssertionError(f"{sageattention} is not the real SageAttention")
    copies = (x.clone() for x in call[:3])  # it subtracts the keys' mean in place
    return sageattention.sageattn(*copies, is_causal=call.causal, sm_scale=call.scale)


def int8_methods() -> dict[str, Method]:
    """Our back ends that have int8 kernels for this card, and then SageAttention."""
    if not torch.cuda.is_available():
        sys.exit("this command needs a GPU")
    try:
        version = importlib.metadata.version("sageattention")
    except importlib.metadata.PackageNotFoundError:
        sys.exit("this command needs SageAttention: pip install sageattention==1.0.6")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, sageattention {version}", flush=True)
    backends = ("triton", "hopper") if torch.cuda.get_device_capability() == (9, 0) else ("triton",)
    return {name: partial(ours, backend=name) for name in backends} | {SAGE: sage}


def run_through(method: Method, model: transformers.PreTrainedModel, **inputs: Any) -> Any:
    """Runs the model with `method` as its attention, and makes sure that every layer called it."""
    served = 0

    def attend(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, None]:
        nonlocal served
        extras = [attention_mask, *map(options.get, ("sliding_window", "softcap", "s_aux"))]
        if any(extra is not None for extra in extras):
            raise ValueError("SageAttention 1 takes no mask, window, soft cap or sinks, and this model needs one")
        served += 1
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        return method(Call(query, key, value, scale, module.is_causal)).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("under_test", attend)
    model.set_attn_implementation("under_test")
    output = model(**inputs)
    if served != model.config.num_hidden_layers:
        raise AssertionError(f"{served} of {model.config.num_hidden_layers} layers called the attention under test")
    return output


def token_windows(model: str, text: Path, count: int) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(text.read_text(encoding="utf-8"), return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < count * WINDOW:
        sys.exit(f"{text} has {len(tokens)} tokens, and {count * WINDOW} are needed")
    return tokens[: count * WINDOW].view(count, WINDOW)


def speech_features(audio: Path) -> Tensor:
    with wave.open(str(audio)) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, SAMPLE_RATE):
            sys.exit(f"{audio} must have one channel of 16-bit samples at {SAMPLE_RATE} Hz")
        samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15
    extractor = transformers.AutoFeatureExtractor.from_pretrained(SPEECH_MODEL)
    return extractor(samples.numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features


def pixels(model: str, image: Path) -> Tensor:
    from PIL import Image, ImageOps

    square = ImageOps.fit(Image.open(image).convert("RGB"), (IMAGE_SIDES[model],) * 2)
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    return processor(square, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values


def layers_of(name: str, **inputs: Tensor) -> list[dict[str, Any]]:
    """The arguments of each attention layer of a model that runs in float32, or of its encoder."""
    model, layers = transformers.AutoModel.from_pretrained(name, dtype=torch.float32), []

    def record(call: Call) -> Tensor:
        layers.append(call.to(torch.float16)._asdict())
        return exact(call)

    run_through(record, model.get_encoder() if model.config.is_encoder_decoder else model, **inputs)
    print(f"{name}: {len(layers)} layers, with queries of {tuple(layers[0]['query'].shape)}", flush=True)
    return layers


def capture(file: Path, text: Path, image: Path, audio: Path) -> bool:
    inputs = {
        LANGUAGE_MODEL: {"input_ids": token_windows(LANGUAGE_MODEL, text, 1)},
        **{name: {"pixel_values": pixels(name, image)} for name in IMAGE_SIDES},
        SPEECH_MODEL: {"input_features": speech_features(audio)},
    }
    torch.save({name: layers_of(name, **x) for name, x in inputs.items()}, file)
    return True


def synthetic_calls(head_size: int, dtype: torch.dtype) -> Iterator[tuple[str, Call]]:
    """Gaussian inputs, and the same with each trait of real activations that makes quantising hard."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, SYNTHETIC_HEADS, SYNTHETIC_LENGTH, head_size, generator=generator)
    offset = torch.randn(SYNTHETIC_HEADS, 1, head_size, generator=generator)

    def outliers(size: int, count: int) -> Tensor:
        return torch.ones(size).index_fill(0, torch.randperm(size, generator=generator)[:count], 10)

    channels = outliers(head_size, 3)
    query_tokens, key_tokens = (outliers(SYNTHETIC_LENGTH, 8)[:, None] for _ in range(2))
    # All queries lean one way, and the first key lies far along it. Its score of about 8 takes 40% of the weight.
    lean = 8 * nn.functional.normalize(offset, dim=-1)
    with_sink = torch.cat([lean[None] * head_size**0.5 / 8, k[:, :, 1:]], 2)
    cases = {
        "Gaussian": (q, k, v),
        "offset in keys": (q, k + 20 * offset, v),
        "offset in queries": (q + 5 * offset, k, v),
        "offset in values": (q, k, v + 20 * offset),
        "outlier channels": (q * channels, k * channels, v),
        "outlier tokens": (q * query_tokens, k * key_tokens, v),
        "sink key": (q + lean, with_sink, v),
        "large values": (q, k, 8000 * v),
        "large scores": (4 * q, 4 * k, v),
    }
    for name, tensors in cases.items():
        yield name, Call(*tensors, head_size**-0.5, False).to(dtype)


def relative_error(found: Tensor, expected: Tensor) -> float:
    error = float((found.double() - expected).norm() / expected.norm())
    return error if math.isfinite(error) else math.inf


def ratio(error: float, theirs: float) -> float:
    """An infinite error of ours is worse than any of theirs."""
    if math.isinf(error) or (error and not theirs):
        return math.inf
    return error / theirs if theirs else 1.0


def compare(title: str, calls: dict[str, Call], methods: dict[str, Method]) -> bool:
    """Prints each call's errors and their summary, and returns whether ours are never larger than SageAttention's.

    The column `rounding` is the error of the right result in the output's dtype, which no method can beat.
    """

    def print_row(label: str, cells: list[str]) -> None:
        print(f"  {label:<18}", *(f"{cell:>9}" for cell in cells), flush=True)

    errors: dict[str, dict[str, float]] = {name: {} for name in ("rounding", *methods)}
    print(f"\n{title}")
    print_row("", list(errors))
    for label, stored in calls.items():
        call = stored.to(DEVICE)
        expected = exact(call.to(torch.float64))
        errors["rounding"][label] = relative_error(expected.to(call.query.dtype), expected)
        for name, method in methods.items():
            errors[name][label] = relative_error(method(call), expected)
        print_row(label, [f"{column[label]:.3e}" for column in errors.values()])
    for label, summary in (("mean", statistics.fmean), ("worst", max)):
        print_row(label, [f"{summary(column.values()):.3e}" for column in errors.values()])
    passed = True
    for name in (name for name in methods if name != SAGE):
        ratios = {label: ratio(errors[name][label], errors[SAGE][label]) for label in calls}
        worst, worse = max(ratios, key=ratios.__getitem__), sum(x > 1 for x in ratios.values())
        print(f"  {name} / {SAGE}: at most {ratios[worst]:.4f} ({worst}), worse in {worse} of {len(calls)}", flush=True)
        passed &= not worse
    return passed


def measure(file: Path) -> bool:
    methods, passed = int8_methods(), True
    print("Errors are relative L2 errors against float64. Layers count from 0.")
    for model, layers in torch.load(file, weights_only=True).items():
        passed &= compare(model, {f"layer {number}": Call(**x) for number, x in enumerate(layers)}, methods)
    for head_size, dtype in itertools.product((64, 128), DTYPES):
        calls = dict(synthetic_calls(head_size, getattr(torch, dtype)))
        passed &= compare(f"synthetic, head {head_size}, {dtype}", calls, methods)
    return passed


def perplexity(model: str, text: Path, dtype: str, windows: int) -> bool:
    methods, tokens = {"exact": exact} | int8_methods(), token_windows(model, text, windows).to(DEVICE)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).to(DEVICE)
    print(f"Perplexity of {model} in {dtype}, over {windows} windows of {WINDOW} tokens")
    found, passed = {}, True
    for name, method in methods.items():
        losses = [run_through(method, network, input_ids=x, labels=x, use_cache=False).loss for x in tokens.split(1)]
        found[name] = float(torch.stack(losses).double().mean().exp())
        change = found[name] / found["exact"] - 1
        print(f"  {name:<8} {found[name]:9.4f} {change:+8.3%}", flush=True)
        passed &= name == SAGE or abs(change) <= PERPLEXITY_TOLERANCE
    return passed


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)

    def add(run: Callable[..., bool], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(run.__name__, help=summary)
        command.set_defaults(run=run)
        return command

    command = add(capture, "save the arguments of every attention layer of four pretrained models")
    command.add_argument("file", type=Path, help="where to save them")
    command.add_argument("--text", type=Path, required=True, help=f"prose of at least {WINDOW} tokens")
    command.add_argument("--image", type=Path, required=True, help="a photo")
    command.add_argument("--audio", type=Path, required=True, help="up to 30 s of speech, as 16-bit mono WAV at 16 kHz")
    command = add(measure, "compare the errors on captured layers and on synthetic inputs")
    command.add_argument("file", type=Path, help="a file from `capture`")
    command = add(perplexity, "compare the perplexities of a causal language model")
    command.add_argument("model", help="a name on the hub, or a folder")
    command.add_argument("--text", type=Path, required=True, help="prose that fills the windows")
    command.add_argument("--dtype", choices=DTYPES, default="float16", help="the model's (default: float16)")
    command.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens each (default: 8)")
    options = vars(parser.parse_args())
    if options.get("windows", 1) < 1:
        parser.error(f"--windows must be at least 1, got {options['windows']}")
    transformers.logging.disable_progress_bar()
    return int(not options.pop("run")(**options))


if __name__ == "__main__":
    sys.exit(main())
