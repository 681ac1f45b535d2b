"""One quantized matrix."""

import torch
from torch import Tensor

from mixkern._core.checks import FLOATS, DtypeError
from mixkern.ops.quant import dispatch
from mixkern.ops.quant.recipe import Recipe


class QuantizedTensor:
    """A matrix in FP8 or FP4, made by a quantizer or viewed in a `GroupedTensor`.

    Attributes:
        data: uint8 payloads, (M, K), or (M, K/2) for FP4 with the even column in the low nibble.
        scale_inv: the scales, row-major and unpadded; their shape and dtype are the format's.
        amax: float32 (1,), the largest finite magnitude. None for block-scaled FP8 and MX.
        recipe: the format.
    """

    def __init__(
        self, data: Tensor, scale_inv: Tensor, amax: Tensor | None, recipe: Recipe, backend: str
    ) -> None:
        self.data = data
        self.scale_inv = scale_inv
        self.amax = amax
        self.recipe = recipe
        self.backend = backend

    @property
    def shape(self) -> torch.Size:
        rows, width = self.data.shape
        return torch.Size((rows, 2 * width if self.recipe.element == "e2m1" else width))

    @property
    def device(self) -> torch.device:
        return self.data.device

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The (M, K) values, computed in float32 and saturated at the range of `dtype`."""
        check_dtype(dtype)
        buffers = self.data.reshape(-1), self.scale_inv.reshape(-1), self.amax
        return dispatch.dequantize([self.shape], self.recipe, self.backend, *buffers, dtype)[0]

    def __repr__(self) -> str:
        return f"QuantizedTensor({tuple(self.shape)}, {self.recipe}, device='{self.device}')"


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise DtypeError(f"dtype is {dtype!r}; it needs to be one of {FLOATS}")
