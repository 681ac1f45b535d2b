"""One quantized matrix."""

import torch
from torch import Tensor

from mixkern._core.checks import FLOATS, DtypeError
from mixkern.ops.quant import op, portable
from mixkern.ops.quant.recipe import FLOAT32_MAX, Recipe


class QuantizedTensor:
    """A matrix in FP8 or FP4, made by a quantizer or viewed in a `GroupedTensor`.

    Attributes:
        data: uint8 payloads, (M, K), or (M, K/2) for FP4 with the even column in the low nibble.
        scale_inv: the scales, row-major and unpadded; their shape and dtype are the format's.
        amax: float32 (1,), the largest finite magnitude. None for block-scaled FP8 and MX.
        columnwise: the `QuantizedTensor` of the transpose, if the quantizer made one.
        recipe: the format.

    `data` and `scale_inv` are None if the quantizer made only the columnwise copy.
    """

    def __init__(
        self,
        data: Tensor | None,
        scale_inv: Tensor | None,
        amax: Tensor | None,
        recipe: Recipe,
        backend: str,
        columnwise: "QuantizedTensor | None" = None,
    ) -> None:
        self.data = data
        self.scale_inv = scale_inv
        self.amax = amax
        self.recipe = recipe
        self.backend = backend
        self.columnwise = columnwise

    @property
    def shape(self) -> torch.Size:
        """(M, K), counted in values, however many share a byte."""
        if self.data is None:
            columns, rows = self._only_copy().shape
            return torch.Size((rows, columns))
        rows, width = self.data.shape
        return torch.Size((rows, 2 * width if self.recipe.element == "e2m1" else width))

    @property
    def device(self) -> torch.device:
        """Where the payloads and scales are."""
        return self._only_copy().device if self.data is None else self.data.device

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The (M, K) values, computed in float32 and saturated at the range of `dtype`.

        A columnwise copy's values keep their Hadamard transform. A tensor that has nothing but that
        copy undoes it.
        """
        check_dtype(dtype)
        if self.data is None or self.scale_inv is None:
            copy = self._only_copy()
            if copy.recipe.signs is None:
                return copy.dequantize(dtype).T.contiguous()
            values = portable.undo_hadamard(copy.dequantize(), copy.recipe.signs)
            limit = min(torch.finfo(dtype).max, FLOAT32_MAX)
            return values.clamp(-limit, limit).T.to(dtype).contiguous()
        buffers = self.data.reshape(-1), self.scale_inv.reshape(-1), self.amax
        return op.dequantize([self.shape], self.recipe, self.backend, *buffers, dtype)[0]

    def swizzled_scale_inv(self) -> Tensor:
        """A copy of MX or NVFP4 scales as cuBLAS and `torch._scaled_mm` read them: flat uint8."""
        return swizzle(check_swizzle(self.scale_inv, self.recipe)[None])

    def _only_copy(self) -> "QuantizedTensor":
        assert self.columnwise is not None
        return self.columnwise

    def __repr__(self) -> str:
        return f"QuantizedTensor({tuple(self.shape)}, {self.recipe}, device='{self.device}')"


def swizzle(scales: Tensor) -> Tensor:
    """(members, M, blocks) as zero-padded tiles of 128 × 4, each laid out (row % 32, row // 32)."""
    members, rows, blocks = scales.shape
    padded = torch.nn.functional.pad(scales, (0, -blocks % 4, 0, -rows % 128))
    tiles = padded.view(members, (rows + 127) // 128, 4, 32, (blocks + 3) // 4, 4)
    return tiles.transpose(2, 4).flatten()


def check_swizzle(scale_inv: Tensor | None, recipe: Recipe | None) -> Tensor:
    if recipe is None or recipe.scale_dtype != torch.uint8:
        raise ValueError(f"the format is {recipe}; swizzled scales need MX or NVFP4")
    if scale_inv is None:
        raise ValueError("there are no rowwise scales to swizzle; ask `.columnwise` for its own")
    return scale_inv


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise DtypeError(f"dtype is {dtype!r}; it needs to be one of {FLOATS}")
