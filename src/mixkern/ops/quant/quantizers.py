"""The six quantizers."""

from collections.abc import Sequence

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
from mixkern.ops.quant import delayed, op
from mixkern.ops.quant.recipe import FLOAT32_MAX, HADAMARD_SIGNS, Recipe, size
from mixkern.ops.quant.tensor import QuantizedTensor

Device = torch.device | str | int


class Quantizer:
    """What the quantizers share. Call one on a matrix, or give it to a `GroupedTensor`.

    Attributes:
        recipe: the format, and the rule for its scales.
        columnwise_recipe: the same for the columnwise copy.
        rowwise, columnwise: which copies it makes; see `set_usage`.
        device: where its groups are made unless they are told otherwise.
    """

    def __init__(
        self,
        recipe: Recipe,
        rowwise: bool,
        columnwise: bool,
        backend: Backend,
        device: Device | None = None,
    ) -> None:
        check_backend(backend)
        _check_usage(rowwise, columnwise)
        self.recipe = self.columnwise_recipe = recipe
        self.rowwise, self.columnwise = rowwise, columnwise
        self.backend = backend
        self.device = None if device is None else torch.device(device)
        self.generator: torch.Generator | None = None

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        """Choose whether to quantize x, xᵀ or both. Existing groups keep the copies they have."""
        rowwise = self.rowwise if rowwise is None else rowwise
        columnwise = self.columnwise if columnwise is None else columnwise
        _check_usage(rowwise, columnwise)
        self.rowwise, self.columnwise = rowwise, columnwise

    def __call__(self, x: Tensor) -> QuantizedTensor:
        """Quantize x (M, K), in any strides. Autocast leaves x alone, and no gradient flows."""
        Arguments().tensor("x", x, "M K", FLOATS)
        self.check_shape("x", x.shape)
        columnwise = self._quantize(x.T, self.columnwise_recipe) if self.columnwise else None
        if self.rowwise:
            result = self._quantize(x, self.recipe)
        else:
            assert columnwise is not None
            amax = None if self.columnwise_recipe.amax_after else columnwise.amax
            result = QuantizedTensor(None, None, amax, self.recipe, self.backend)
        result.columnwise = columnwise
        return result

    def check_shape(self, name: str, shape: Sequence[int]) -> None:
        """Raise unless the copies in use can be made of a matrix of this shape."""
        if self.rowwise and shape[1] % self.recipe.column_multiple:
            needs = "FP4 needs an even number of columns"
        elif self.columnwise and shape[0] % (multiple := self.columnwise_recipe.column_multiple):
            needs = f"its columnwise copy needs the rows to be a multiple of {multiple}"
        else:
            return
        raise ValueError(f"{name} has shape {tuple(shape)}; {needs}")

    def draw_seed(self, device: torch.device) -> Tensor | None:
        """The seed of one stochastic rounding. As a tensor, it is new in each replay of a graph."""
        if not self.recipe.stochastic:
            return None
        if self.generator is None:
            return torch.randint(1 << 62, (1,), device=device)
        seed = torch.randint(1 << 62, (1,), generator=self.generator, device=self.generator.device)
        return seed.to(device, non_blocking=device.type == "cuda")

    def _quantize(self, x: Tensor, recipe: Recipe, scale: Tensor | None = None) -> QuantizedTensor:
        data_shape, scale_shape = recipe.data_shape(x.shape), recipe.scale_shape(x.shape)
        data = x.new_empty(size(data_shape), dtype=torch.uint8)
        scale_inv = x.new_empty(size(scale_shape), dtype=recipe.scale_dtype)
        amax = x.new_zeros(1, dtype=torch.float32) if recipe.has_amax else None
        seed = self.draw_seed(x.device)
        op.quantize([x], recipe, self.backend, data, scale_inv, amax, scale, seed)
        return QuantizedTensor(
            data.view(data_shape), scale_inv.view(scale_shape), amax, recipe, self.backend
        )

    def __repr__(self) -> str:
        recipe = self.columnwise_recipe
        usage = f"rowwise={self.rowwise}, columnwise={self.columnwise}"
        return f"{type(self).__name__}({recipe}, {usage}, backend={self.backend!r})"


class Float8Quantizer(Quantizer):
    """FP8 with delayed scaling: one pass, at a scale chosen from earlier tensors.

    `scale` (positive) and `amax` are float32 tensors of one element, kept and changed in place:
    each call raises `amax` to its input's, and `update_scale` sets `scale` from it. A group starts
    every member at `scale`, and from then on keeps scales and amaxes of its own. `from_rows`, which
    makes a new group at each step, also counts as a call.
    """

    def __init__(
        self,
        scale: Tensor,
        amax: Tensor,
        fp8_dtype: torch.dtype = torch.float8_e4m3fn,
        *,
        rowwise: bool = True,
        columnwise: bool = False,
        backend: Backend = "auto",
    ) -> None:
        args = Arguments()
        for name, value in (("scale", scale), ("amax", amax)):
            args.tensor(name, value, None, (torch.float32,))
            if value.numel() != 1:
                raise ValueError(f"{name} has shape {tuple(value.shape)}; it needs one element")
        if amax is scale:
            raise ValueError("amax is the same tensor as scale; it needs to be one of its own")
        # Reading it anywhere else would stall the device.
        if scale.is_cpu and not torch.compiler.is_compiling() and not 0 < scale.item() < torch.inf:
            raise ValueError(f"scale is {scale.item()}; it needs to be positive and finite")
        super().__init__(
            Recipe("delayed", _element(fp8_dtype)), rowwise, columnwise, backend, scale.device
        )
        self.scale = scale
        self.amax = amax
        self.amax_history: Tensor | None = None

    def _quantize(self, x: Tensor, recipe: Recipe, scale: Tensor | None = None) -> QuantizedTensor:
        if x.device != self.scale.device:
            raise ValueError(
                f"x is on {x.device}; it needs to be on {self.scale.device}, as scale is"
            )
        result = super()._quantize(x, recipe, self.scale.view(1))
        assert result.amax is not None
        self.record_amax(result.amax)
        return result

    def record_amax(self, amax: Tensor) -> None:
        """Raise `amax` to this one element."""
        self.amax.detach().clamp_(min=amax.to(self.amax.device).view_as(self.amax))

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
        rowwise: bool = True,
        columnwise: bool = False,
        backend: Backend = "auto",
    ) -> None:
        recipe = _float_scaled("current", fp8_dtype, False, force_pow_2_scales, amax_epsilon)
        super().__init__(recipe, rowwise, columnwise, backend, device)


class Float8BlockQuantizer(Quantizer):
    """FP8 with a float32 scale per 128 × 128 block, or per 1 × 128 if `block_scaling_dim` is 1."""

    def __init__(
        self,
        fp8_dtype: torch.dtype = torch.float8_e4m3fn,
        *,
        block_scaling_dim: int = 2,
        force_pow_2_scales: bool = True,
        amax_epsilon: float = 0.0,
        rowwise: bool = True,
        columnwise: bool = False,
        backend: Backend = "auto",
    ) -> None:
        dim = check_int("block_scaling_dim", block_scaling_dim)
        check_choice("block_scaling_dim", dim, (1, 2))
        recipe = _float_scaled("block", fp8_dtype, dim == 2, force_pow_2_scales, amax_epsilon)
        super().__init__(recipe, rowwise, columnwise, backend)


class MXFP8Quantizer(Quantizer):
    """FP8 with a power-of-two scale (E8M0) per 1 × 32 block.

    `scale_rounding` is "up", under which no value saturates, or "floor", the OCP rule.
    """

    def __init__(
        self,
        fp8_dtype: torch.dtype = torch.float8_e4m3fn,
        *,
        scale_rounding: str = "up",
        rowwise: bool = True,
        columnwise: bool = False,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(
            _microscaled(_element(fp8_dtype), scale_rounding), rowwise, columnwise, backend
        )


class MXFP4Quantizer(Quantizer):
    """FP4 (E2M1) with a power-of-two scale per 1 × 32 block, rounded as in `MXFP8Quantizer`."""

    def __init__(
        self,
        *,
        scale_rounding: str = "floor",
        rowwise: bool = True,
        columnwise: bool = False,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(_microscaled("e2m1", scale_rounding), rowwise, columnwise, backend)


class NVFP4Quantizer(Quantizer):
    """FP4 (E2M1) with an E4M3 scale per 1 × 16 block, relative to the tensor's amax.

    Args:
        with_2d_quantization: give the 16 rows of each 16 × 16 tile the same scale.
        with_rht: pass the columnwise copy through a Hadamard transform of each 16 values.
        with_post_rht_amax: take that copy's amax after the transform.
        with_random_sign_mask: flip a fixed choice of the 16 signs before the transform.
        stochastic_rounding: round payloads up or down at random, so that their mean is right.
        generator: what seeds that rounding; by default, the generator of the tensor's device.
    """

    def __init__(
        self,
        *,
        with_2d_quantization: bool = False,
        with_rht: bool = False,
        with_post_rht_amax: bool = False,
        with_random_sign_mask: bool = True,
        stochastic_rounding: bool = False,
        generator: torch.Generator | None = None,
        rowwise: bool = True,
        columnwise: bool = False,
        backend: Backend = "auto",
    ) -> None:
        check_flag("with_2d_quantization", with_2d_quantization)
        check_flag("with_rht", with_rht)
        check_flag("with_post_rht_amax", with_post_rht_amax)
        check_flag("with_random_sign_mask", with_random_sign_mask)
        check_flag("stochastic_rounding", stochastic_rounding)
        if with_post_rht_amax and not with_rht:
            raise ValueError("with_post_rht_amax is True; it needs with_rht=True")
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator is {generator!r}; it needs to be a torch.Generator or None")
        recipe = Recipe("nvfp4", "e2m1", with_2d_quantization, stochastic=stochastic_rounding)
        super().__init__(recipe, rowwise, columnwise, backend)
        self.generator = generator
        if with_rht:
            signs = HADAMARD_SIGNS if with_random_sign_mask else 0
            self.columnwise_recipe = Recipe(*recipe[:-2], signs, with_post_rht_amax)


def _check_usage(rowwise: bool, columnwise: bool) -> None:
    check_flag("rowwise", rowwise)
    check_flag("columnwise", columnwise)
    if not (rowwise or columnwise):
        raise ValueError("rowwise and columnwise are both False; one needs to be True")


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
