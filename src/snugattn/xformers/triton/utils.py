import torch

from ..._hardware import devices as _devices

__all__ = ["gpu_capabilities_older_than_70"]


def gpu_capabilities_older_than_70() -> bool:
    """Whether one of this machine's cards is older than Volta. Attention works on those too."""
    cards = [_devices.describe(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    return any(card.is_nvidia and card.capability < 70 for card in cards)
