"""The six quantizers."""

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import (
    FLOATS,
    Arguments,
    DtypeError,
    check_choice,
    check_flag,
    check_float,
    check_int,
)
from mixkern.ops.quant import delayed, dispatch
from mixkern.ops.quant.recipe import FLOAT32_MAX, Recipe, size
from mixkern.ops.quant.tensor import QuantizedTensor

Device = torch.device | str | int


class Quantizer:
    """What the quantizers share. Call one on a matrix, or give it to a `GroupedTensor`.

    Attributes:
        recipe: the format, and the rule for its scales.
        device: where its groups are made unless they are told otherwise.
    """

    def __init__(self, recipe: Recipe, backend: Backend, device: Device | None = None) -> None:
        check_backend(backend)
        self.recipe = recipe
        self.backend = backend
        self.device = None if device is None else torch.device(device)

    def __call__(self, x: Tensor) -> QuantizedTensor:
        """Quantize x (M, K), in any strides. Autocast leaves x alone, and no gradient flows."""
        Arguments().tensor("x", x, "M K", FLOATS)
        self.recipe.check_columns("x", x.shape)
        return self._quantize(x)

    def _quantize(self, x: Tensor, scale: Tensor | None = None) -> QuantizedTensor:
        recipe = self.recipe
        data_shape, scale_shape = recipe.data_shape(x.shape), recipe.scale_shape(x.shape)
        data = x.new_empty(size(data_shape), dtype=torch.uint8)
        scale_inv = x.new_empty(size(scale_shape), dtype=recipe.scale_dtype)
        amax = x.new_zeros(1, dtype=torch.float32) if recipe.has_amax else None
        dispatch.quantize([x], recipe, self.backend, data, scale_inv, amax, scale)
        return QuantizedTensor(
            data.view(data_shape), scale_inv.view(scale_shape), amax, recipe, self.backend
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.recipe}, backend={self.backend!r})"


class Float8Quantizer(Quantizer):
    """FP8 with delayed scaling: one pass, at a scale chosen from earlier tensors.

    `scale` (positive) and `amax` are float32 tensors of one element, kept and changed in place:
    each call raises `amax` to its input's, and `update_scale` sets `scale` from it. A group starts
    every member at `scale`, and from then on keeps scales and amaxes of its own.
    """

    def __init__(
        self,
        scale: Tensor,
        amax: Tensor,
        fp8_dtype: torch.dtype = torch.float8_e4m3fn,
        *,
        backend: Backend = "auto",
    ) -> None:
        args = Arguments()
        for name, value in (("scale", scale), ("amax", amax)):
            args.tensor(name, value, None, (torch.float32,))
            if value.numel() != 1:
                raise ValueError(f"{name} has shape {tuple(value.shape)}; it needs one element")
        # Reading it anywhere else would stall the device.
        if scale.is_cpu and not torch.compiler.is_compiling() and not 0 < scale.item() < torch.inf:
            raise ValueError(f"scale is {scale.item()}; it needs to be positive and finite")
        super().__init__(Recipe("delayed", _element(fp8_dtype)), backend, scale.device)
        self.scale = scale
        self.amax = amax
        self.amax_history: Tensor | None = None

    def _quantize(self, x: Tensor, scale: Tensor | None = None) -> QuantizedTensor:
        if x.device != self.scale.device:
            raise ValueError(
                f"x is on {x.device}; it needs to be on {self.scale.device}, as scale is"
            )
        result = super()._quantize(x, self.scale.view(1))
        assert result.amax is not None
        self.amax.detach().clamp_(min=result.amax.view_as(self.amax))
        return result

    def update_scale(self, margin: float = 0, history_len: int = 1024, algo: str = "max") -> None:
        """Move `amax` into the history, and set `scale` to the format's largest · 2^−margin / a.

        a is the largest of the last `history_len` amaxes, or with "most_recent" the latest.
        The scale is kept if a is 0.
        """
        self.amax_history = delayed.update_scale(
            self.scale, self.amax, self.amax_history, self.recipe, margin, history_len, algo
        )


class Float8CurrentScalingQuantizer(Quantizer):
    """FP8 with one float32 scale, from the tensor's own amax (at least `amax_epsilon`)."""

    def __init__(
        self,
        fp8_dtype: torch.dtype = torch.float8_e4m3fn,
        device: Device | None = None,
        *,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
        backend: Backend = "auto",
    ) -> None:
        recipe = _float_scaled("current", fp8_dtype, False, force_pow_2_scales, amax_epsilon)
        super().__init__(recipe, backend, device)


class Float8BlockQuantizer(Quantizer):
    """FP8 with a float32 scale per 128 × 128 block, or per 1 × 128 if `block_scaling_dim` is 1."""

    def __init__(
        self,
        fp8_dtype: torch.dtype = torch.float8_e4m3fn,
        *,
        block_scaling_dim: int = 2,
        force_pow_2_scales: bool = True,
        amax_epsilon: float = 0.0,
        backend: Backend = "auto",
    ) -> None:
        dim = check_int("block_scaling_dim", block_scaling_dim)
        check_choice("block_scaling_dim", dim, (1, 2))
        recipe = _float_scaled("block", fp8_dtype, dim == 2, force_pow_2_scales, amax_epsilon)
        super().__init__(recipe, backend)


class MXFP8Quantizer(Quantizer):
    """FP8 with a power-of-two scale (E8M0) per 1 × 32 block.

    `scale_rounding` is "up", under which no value saturates, or "floor", the OCP rule.
    """

    def __init__(
        self,
        fp8_dtype: torch.dtype = torch.float8_e4m3fn,
        *,
        scale_rounding: str = "up",
        backend: Backend = "auto",
    ) -> None:
        super().__init__(_microscaled(_element(fp8_dtype), scale_rounding), backend)


class MXFP4Quantizer(Quantizer):
    """FP4 (E2M1) with a power-of-two scale per 1 × 32 block, rounded as in `MXFP8Quantizer`."""

    def __init__(self, *, scale_rounding: str = "floor", backend: Backend = "auto") -> None:
        super().__init__(_microscaled("e2m1", scale_rounding), backend)


class NVFP4Quantizer(Quantizer):
    """FP4 (E2M1) with an E4M3 scale per 1 × 16 block, relative to the tensor's amax.

    `with_2d_quantization` gives the 16 rows of each 16 × 16 tile the same scale.
    """

    def __init__(self, *, with_2d_quantization: bool = False, backend: Backend = "auto") -> None:
        check_flag("with_2d_quantization", with_2d_quantization)
        super().__init__(Recipe("nvfp4", "e2m1", square=with_2d_quantization), backend)


def _element(fp8_dtype: torch.dtype) -> str:
    if fp8_dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        raise DtypeError(
            f"fp8_dtype is {fp8_dtype!r}; it needs to be torch.float8_e4m3fn or torch.float8_e5m2"
        )
    return "e4m3" if fp8_dtype == torch.float8_e4m3fn else "e5m2"


def _float_scaled(
    scaling: str, fp8_dtype: torch.dtype, square: bool, power_of_2: bool, epsilon: float
) -> Recipe:
    check_flag("force_pow_2_scales", power_of_2)
    epsilon = check_float("amax_epsilon", epsilon, 0)
    if epsilon > FLOAT32_MAX:
        raise ValueError(f"amax_epsilon is {epsilon}; it needs to be finite in float32")
    return Recipe(scaling, _element(fp8_dtype), square, power_of_2, amax_epsilon=epsilon)


def _microscaled(element: str, scale_rounding: str) -> Recipe:
    check_choice("scale_rounding", scale_rounding, ("up", "floor"))
    return Recipe("mx", element, round_up=scale_rounding == "up")
