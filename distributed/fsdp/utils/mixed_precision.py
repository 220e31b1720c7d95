"""Compute and reduction types over fp32 master weights, and loss scaling for fp16."""

import math
from dataclasses import dataclass

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

from .errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    """Parameters are gathered and used in `compute`; gradients cross ranks in `reduce`."""

    compute: torch.dtype
    reduce: torch.dtype

    def policy(self) -> MixedPrecisionPolicy:
        return MixedPrecisionPolicy(param_dtype=self.compute, reduce_dtype=self.reduce)

    def scaler(self) -> "LossScaler | None":
        """Small gradients vanish in fp16 unless the loss is scaled; bf16 has fp32's range."""
        return LossScaler() if torch.float16 in (self.compute, self.reduce) else None


# Composer's names, then those of pytorch/examples.
FULL = fp32_policy = Precision(torch.float32, torch.float32)
DEFAULT = Precision(torch.bfloat16, torch.float32)
PURE = bfSixteen = Precision(torch.bfloat16, torch.bfloat16)
fpSixteen = Precision(torch.float16, torch.float16)
bfSixteen_working = Precision(torch.float32, torch.bfloat16)


def choose_precision(compute: str, reduce: str, device: torch.device) -> Precision:
    """`compute` may be auto: bf16 on a GPU that has it, else fp32."""
    gpu = device.type == "cuda"
    native_bf16 = gpu  # A plan for a GPU elsewhere takes it to have bf16.
    if gpu and torch.cuda.is_available():
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if compute == "auto":
        compute = "bf16" if native_bf16 else "fp32"
    if gpu and not native_bf16 and "bf16" in (compute, reduce):
        raise UserError("this GPU has no bf16. Use fp16 or fp32.")
    return Precision(DTYPES[compute], DTYPES[reduce])


@dataclass
class LossScaler:
    """GradScaler's rule, driven by the global gradient norm.

    All ranks see the same norm, so they agree under any sharding and FSDP version.
    """

    scale: float = 2.0**16
    good_steps: int = 0

    def accepts(self, norm: torch.Tensor) -> bool:
        """Whether to take this step: not after an overflow. Adjusts the scale for the next."""
        finite = math.isfinite(norm.item())
        self.update(finite)
        return finite

    def update(self, finite: bool) -> None:
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.scale /= 2
        elif self.good_steps % 2000 == 0:
            self.scale *= 2
