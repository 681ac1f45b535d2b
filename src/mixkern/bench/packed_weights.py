"""Random packed weights, made without ever holding their values."""

import functools
from collections.abc import Sequence

import torch

from mixkern.ops.quant import PackedWeight

FORMATS = "fp8", "block_fp8", "mxfp4", "nvfp4", "int4"
_FP8 = torch.float8_e4m3fn
_SPREAD = 0.02  # of transformers' own random weights
_E2M1_SPREAD, _INT4_SPREAD = 2.93, 4.64  # of random codes


def random_weight(format: str, shape: Sequence[int], device: torch.device) -> PackedWeight:
    *E, N, K = shape
    draw = functools.partial(torch.randint, dtype=torch.uint8, device=device)

    def near(value: float, *shape: int) -> torch.Tensor:
        return torch.rand(*E, *shape, device=device).add_(0.5).mul_(value)

    if format in ("fp8", "block_fp8"):
        codes = torch.randn(*shape, device=device).mul_(64).clamp_(-448, 448).to(_FP8)
        if format == "fp8":
            return PackedWeight(format, codes, None, near(_SPREAD / 64, N))
        return PackedWeight(format, codes, near(_SPREAD / 64, -(-N // 128), -(-K // 128)))
    codes = draw(256, (*E, N, K // 2))
    if format == "mxfp4":  # 2^-8 and 2^-7
        return PackedWeight(format, codes, draw(119, 121, (*E, N, K // 32)))
    if format == "int4":
        return PackedWeight(format, codes, near(_SPREAD / _INT4_SPREAD, N, K // 32).bfloat16())
    factors = torch.full((*E, 1), _SPREAD / _E2M1_SPREAD / 128, device=device)
    return PackedWeight(format, codes, near(128, N, K // 16).to(_FP8), factors)
