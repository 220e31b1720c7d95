import torch
from torch import nn

from ..models.kernels import ATTENTION, fuse_kernels
from ..run import cpu


def use_fast_kernels(model: nn.Module, device: torch.device) -> None:
    fuse_kernels(model)
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        torch.backends.cuda.enable_cudnn_sdp(False)
    cpu.tune_kernels(model, device)
