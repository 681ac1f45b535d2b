"""Choosing who multiplies: cuBLAS, or the grouped product's kernels on one group."""

from typing import Literal

import torch

from mixkern._device.gpu import Gpu, chooser
from mixkern._versions.torch import HAS_BLOCKWISE_CUBLAS


@chooser
def choose(
    M: int, N: int, K: int, dtype: torch.dtype, biased: bool, gpu: Gpu
) -> Literal["cublas", "grouped"]:
    """For (M, K) · (N, K)ᵀ. cuBLAS is a tenth faster, and gets only whole blocks."""
    whole = M % 128 == N % 128 == K % 128 == 0
    if HAS_BLOCKWISE_CUBLAS and gpu.hopper and whole and dtype == torch.bfloat16 and not biased:
        return "cublas"
    return "grouped"
