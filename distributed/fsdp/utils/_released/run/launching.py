import torch

from ...run.launching import USUAL_ADVICE, choose_device, use_device


def memory_advice() -> str:
    return USUAL_ADVICE


def select_device(name: str) -> torch.device:
    device = choose_device(name)
    use_device(device)
    return device
