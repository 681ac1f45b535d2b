"""Random weights in the published formats."""

import torch

from mixkern import PackedWeight
from tests.support import DEVICE

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
KINDS = [
    "fp8-rows",
    "fp8-halves",
    "block_fp8",
    "block_fp8-e8m0",
    "mxfp4",
    "nvfp4-halves",
    "nvfp4-divided",
    "int4",
]


def gains(*shape):
    """Spread over three octaves, so that a scale read from the wrong place shows."""
    return torch.rand(shape).mul(3).sub(2).exp2()


def packed(kind, *shape, device=DEVICE):
    """A weight of this shape, whose product with standard normal rows is of order 1."""
    (format, _, variant), (*E, N, K) = kind.partition("-"), shape
    unit, scales, factors = max(K, 1) ** -0.5, None, None
    parts = {"rows": max(N, 1), "halves": 2 - N % 2}.get(variant, 1)
    if format.endswith("fp8"):
        codes, unit = (torch.randn(shape) * 64).clamp(-448, 448).to(FP8), unit / 64
    else:
        codes, unit = torch.randint(256, (*E, N, K // 2), dtype=torch.uint8), unit / 4
    if format == "fp8":
        factors = (gains(*E, parts) * unit).to(
            torch.bfloat16 if variant == "rows" else torch.float32
        )
    elif format == "block_fp8":
        scales = (gains(*E, -(-N // 128), -(-K // 128)) * unit).to(
            E8M0 if variant else torch.float32
        )
    elif format == "nvfp4":
        scales, factors = (gains(*E, N, -(-K // 16)) * 128).to(FP8), gains(*E, parts) * unit / 128
        factors = 1 / factors if variant == "divided" else factors
    else:
        scales = (gains(*E, N, -(-K // 32)) * unit).to(
            E8M0 if format == "mxfp4" else torch.bfloat16
        )
        codes = codes.view(torch.int32) if format == "int4" and K and K % 8 == 0 else codes
    tensors = (None if x is None else x.to(device) for x in (codes, scales, factors))
    return PackedWeight(format, *tensors, variant == "divided")
