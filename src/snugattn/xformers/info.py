"""`python -m xformers.info`. Its imports are absolute, since it may run under either package's name."""

import torch

from snugattn import _version
from snugattn._hardware import devices as _devices
from snugattn.xformers import __version__, _is_triton_available
from snugattn.xformers.ops import fmha


def print_info() -> None:
    facts: dict[str, object] = {
        f"memory_efficient_attention.{operator.NAME}": "available" for operator in (*fmha.ALL_FW_OPS, *fmha.ALL_BW_OPS)
    }
    facts |= {
        "is_triton_available": _is_triton_available(),
        "pytorch.version": torch.__version__,
        "pytorch.cuda": "available" if torch.cuda.is_available() else "not available",
    }
    if torch.cuda.is_available():
        card = _devices.describe(torch.device("cuda"))
        facts["gpu.compute_capability"] = f"{card.capability / 10:.1f}" if card.is_nvidia else card.target
        facts["gpu.name"] = card.name
    facts["build.info"] = f"snugattn {_version.__version__}, which has no compiled code"
    print(f"xFormers {__version__}")
    for name, fact in facts.items():
        print(f"{name + ':':<50} {fact}")


if __name__ == "__main__":
    print_info()
