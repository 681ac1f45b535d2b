"""The product of an operand in blocks of 1 × 128 and one in blocks of 128 × 128."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.checks import FP8
from mixkern._device.gpu import gpu_of
from mixkern.ops.fp8_linear.kernels import configs
from mixkern.ops.moe.kernels import matmul
from mixkern.ops.quant.copies import Copy
from mixkern.ops.quant.operands import Operand, format_of
from mixkern.ops.quant.recipe import SQUARES, STRIPS


def multiply(left: Copy, right: Copy, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """left · rightᵀ + bias."""
    (M, K), N = left.data.shape, len(right.data)
    if configs.choose(M, N, K, dtype, bias is not None, gpu_of(left.data)) == "cublas":
        return _with_cublas(left, right, dtype)
    sizes = left.data.new_full((1,), M, dtype=torch.int32)
    w = Operand(right.data[None], right.scales[None], None, format_of(SQUARES))
    x = Operand(left.data, left.scales.contiguous(), None, format_of(STRIPS))
    return matmul(x, w, sizes, None if bias is None else bias[None], dtype)


def _with_cublas(left: Copy, right: Copy, dtype: torch.dtype) -> Tensor:
    """It reads the left scales by columns, and the right ones in rows of a multiple of four."""
    padding = -right.scales.shape[1] % 4
    return F.scaled_mm(
        left.data.view(FP8),
        right.data.view(FP8).T,
        left.scales,
        F.ScalingType.BlockWise1x128,
        (F.pad(right.scales, (0, padding)) if padding else right.scales).T,
        F.ScalingType.BlockWise128x128,
        output_dtype=dtype,
    )
