"""One LoRA training step of the Stable Diffusion 1.5 UNet, with PyTorch's attention and then with snugattn's.

The UNet is diffusers' own, at full size, with random weights, so nothing is downloaded. It needs the `examples` extra.

    python examples/lora_step.py                 # 512 px, float16 on a GPU
    python examples/lora_step.py --pixels 128    # small enough for a CPU
    python examples/lora_step.py --turns 15      # also time both, in turns
"""

import argparse
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext

import torch
from diffusers import DDPMScheduler, UNet2DConditionModel
from peft import LoraConfig

import snugattn

# How far the two runs' gradients may differ. Both round, in every layer, and neither is the truth.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


def build_unet(device: torch.device) -> UNet2DConditionModel:
    with device:
        unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)  # the other defaults are SD 1.5's
    unet.requires_grad_(False)
    # Both LoRA factors start at random, as in mid-training. With the usual zeros, half of the gradients are zero.
    unet.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"], init_lora_weights=False))
    return unet


def loss_and_gradients(
    unet: UNet2DConditionModel, batch: dict[str, torch.Tensor], dtype: torch.dtype
) -> tuple[float, torch.Tensor]:
    unet.zero_grad()
    with torch.autocast(unet.device.type, dtype, enabled=dtype != torch.float32):
        prediction = unet(batch["latents"], batch["timesteps"], batch["prompt"]).sample
    loss = torch.nn.functional.mse_loss(prediction.float(), batch["noise"])
    loss_scale = 2.0**16 if dtype == torch.float16 else 1.0  # where torch.amp.GradScaler starts
    (loss * loss_scale).backward()
    gradients = [weight.grad.div_(loss_scale).flatten() for weight in unet.parameters() if weight.requires_grad]
    return loss.item(), torch.cat(gradients)


def report_times(step: Callable[[], object], turns: int) -> None:
    """A step's wall time, and on a GPU the time of its kernels alone."""
    settings = {"snugattn": snugattn.patch_torch, "PyTorch": nullcontext}
    times: dict[str, list[float]] = {name: [] for name in settings}
    for _ in range(turns):
        for name, setting in settings.items():
            with setting():
                start = time.perf_counter()
                step()  # it reads the loss, and so waits for the GPU
                times[name].append(time.perf_counter() - start)
    for name, setting in settings.items():
        line = f"{name}: {statistics.median(times[name]) * 1e3:.1f} ms"
        if torch.cuda.is_available():
            with setting(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                step()
            line += f", {sum(event.self_device_time_total for event in profile.key_averages()) / 1e3:.1f} ms on the GPU"
        print(line)


def main() -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pixels", type=int, default=512)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--dtype", choices=TOLERANCES, default="float16" if device.type == "cuda" else "float32")
    parser.add_argument("--turns", type=int, default=0, help="timed steps with each attention")
    arguments = parser.parse_args()
    dtype = getattr(torch, arguments.dtype)

    torch.manual_seed(0)
    unet = build_unet(device)
    clean, noise = torch.randn(2, arguments.batch, 4, arguments.pixels // 8, arguments.pixels // 8, device=device)
    timesteps = torch.randint(1000, (arguments.batch,), device=device)
    batch = {
        "latents": DDPMScheduler().add_noise(clean, noise, timesteps),
        "noise": noise,
        "timesteps": timesteps,
        "prompt": torch.randn(arguments.batch, 77, 768, device=device),
    }

    stock_loss, stock_gradients = loss_and_gradients(unet, batch, dtype)
    before = Counter(snugattn.stats())
    with snugattn.patch_torch():
        loss, gradients = loss_and_gradients(unet, batch, dtype)
    torch.optim.AdamW([weight for weight in unet.parameters() if weight.requires_grad], lr=1e-4).step()

    difference = float((gradients - stock_gradients).norm() / stock_gradients.norm())
    print(f"loss: {loss:.6f} with snugattn, {stock_loss:.6f} with PyTorch")
    print(f"relative difference of the {len(gradients):,} LoRA gradients: {difference:.1e}")
    print(f"attention calls served: {dict(Counter(snugattn.stats()) - before)}")
    if arguments.turns:
        report_times(lambda: loss_and_gradients(unet, batch, dtype), arguments.turns)
    tolerance = TOLERANCES[arguments.dtype]
    return 0 if difference < tolerance and abs(loss / stock_loss - 1) < tolerance / 10 else 1


if __name__ == "__main__":
    sys.exit(main())
