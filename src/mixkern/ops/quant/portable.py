"""The torch backend, one matrix at a time, in bands of rows.

Payloads are coded by integer arithmetic, because some devices have no FP8 dtypes. Every quotient
is of two tensors: PyTorch turns one with a Python number into a reciprocal and a product.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern.ops.quant.recipe import ELEMENTS, FLOAT32_MAX, Recipe

BAND_ELEMENTS = 1 << 22


def quantize(
    x: Tensor,
    recipe: Recipe,
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    scale: Tensor | None,
    generator: torch.Generator | None,
) -> None:
    """Write x's payloads, scales and amax. `scale` is the stored one of delayed scaling."""
    if amax is not None:
        if recipe.scaling != "delayed":
            amax.zero_()
        for rows, _ in _bands(x, recipe):
            band = _float32(x[rows], recipe.signs if recipe.amax_after else None)
            torch.maximum(amax, band.abs().nan_to_num(0, 0).max(), out=amax)
        if recipe.scaling == "current":
            scale = _float_scale(amax, recipe, FLOAT32_MAX)
    if scale is not None:
        scale_inv.copy_(_divide(1, scale))

    for rows, scale_rows in _bands(x, recipe):
        band = _float32(x[rows], recipe.signs)
        if scale is not None:
            data[rows] = _encode(band * scale, recipe.element).masked_fill_(~band.isfinite(), 0x7F)
            continue
        blocks = _blocks(band, recipe.block)
        codes, scales = _quantize_blocks(blocks, recipe, amax, x.dtype, generator)
        codes = _matrix(codes, band)
        data[rows] = codes[:, ::2] | codes[:, 1::2] << 4 if recipe.element == "e2m1" else codes
        if recipe.scaling == "nvfp4":
            scales = scales.expand(-1, blocks.shape[1], -1, -1)
        scale_inv[scale_rows] = _matrix(scales, scale_inv[scale_rows])


def dequantize(
    out: Tensor, recipe: Recipe, data: Tensor, scale_inv: Tensor, amax: Tensor | None
) -> None:
    limit = min(torch.finfo(out.dtype).max, FLOAT32_MAX)
    for rows, scale_rows in _bands(out, recipe):
        codes = data[rows]
        if recipe.element == "e2m1":
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        payload = decode(codes, recipe.element)
        if recipe.per_tensor:
            value = payload * scale_inv
        else:
            scales = _decode_scales(scale_inv[scale_rows], recipe, amax)
            value = _matrix(
                _blocks(payload, recipe.stored_block) * scales[:, None, :, None], payload
            )
        out[rows] = torch.where(payload.isinf(), value, value.clamp(-limit, limit))


def _quantize_blocks(
    x: Tensor,
    recipe: Recipe,
    tensor_amax: Tensor | None,
    dtype: torch.dtype,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """The codes and the stored scales of the result of `_blocks`."""
    if recipe.scaling == "block":
        amax = x.abs().nan_to_num(0, 0).amax((1, 3), keepdim=True)
        scale = _float_scale(amax, recipe, min(torch.finfo(dtype).max, FLOAT32_MAX))
        codes = _encode(x * scale, recipe.element).masked_fill_(~x.isfinite(), 0x7F)
        return codes, _divide(1, scale)

    amax = x.abs().amax((1, 3), keepdim=True)
    spoiled = ~amax.isfinite()
    if recipe.scaling == "mx":
        element = ELEMENTS[recipe.element]
        if recipe.round_up:
            bits = (amax.masked_fill(spoiled, 0) * (1 / element.largest)).view(torch.int32)
            # 2^-127, which byte 0 stands for, is a subnormal.
            exponent = ((bits + 0x7FFFFF) >> 23).masked_fill_(bits <= 0x400000, 0)
        else:
            exponent = ((amax.view(torch.int32) >> 23) - element.largest_exponent).clamp_(min=0)
        scale = ((254 - exponent) << 23).view(torch.float32)
        stored = exponent.masked_fill(spoiled, 255).byte()
    else:
        assert tensor_amax is not None
        gain = _divide(2688, tensor_amax).clamp_(max=FLOAT32_MAX).masked_fill_(tensor_amax == 0, 1)
        stored = _encode(amax * (gain * (1 / 6)), "e4m3").masked_fill_(spoiled, 0x7F)
        scale = _divide(1, decode(stored, "e4m3") * _divide(1, gain)).clamp_(max=FLOAT32_MAX)
    codes = _encode(x * scale, recipe.element) if generator is None else _draw(x * scale, generator)
    return codes.masked_fill_(spoiled, 0), stored


def _float_scale(amax: Tensor, recipe: Recipe, on_overflow: float) -> Tensor:
    amax = amax.clamp(min=recipe.amax_epsilon)
    scale = _divide(ELEMENTS[recipe.element].largest, amax)
    scale = scale.nan_to_num_(posinf=on_overflow).masked_fill_(amax == 0, 1)
    if recipe.power_of_2:
        return (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return scale


def _decode_scales(stored: Tensor, recipe: Recipe, amax: Tensor | None) -> Tensor:
    if recipe.scaling == "mx":
        return decode_e8m0(stored)
    if recipe.scaling == "nvfp4":
        assert amax is not None
        scales = decode(stored, "e4m3")
        product = scales * amax
        return torch.where(product.isinf(), scales * (amax * (1 / 2688)), product * (1 / 2688))
    return stored


def decode_e8m0(codes: Tensor) -> Tensor:
    powers = (codes.int() << 23).clamp_(min=0x400000).view(torch.float32)
    return powers.masked_fill_(codes == 255, torch.nan)


def _encode(x: Tensor, name: str) -> Tensor:
    """Round float32 to codes, to nearest even, saturating. A NaN's code is arbitrary."""
    element = ELEMENTS[name]
    size = x.abs().clamp_(max=element.largest)
    least = 128 - element.bias
    field = (size.view(torch.int32) >> 23).clamp_(min=least)
    # Adding a number whose last bit is worth one step rounds to steps, and counts them.
    magic = (field + (23 - element.mantissa_bits)) << 23
    steps = size.add_(magic.view(torch.float32)).view(torch.int32).sub_(magic)
    codes = steps.add_(field.sub_(least) << element.mantissa_bits).byte()
    return codes | x.signbit().byte() << (element.bits - 1)


def _draw(x: Tensor, generator: torch.Generator) -> Tensor:
    """E2M1 codes by stochastic rounding."""
    size = x.abs()
    # The code that each magnitude would have, were there codes between the whole ones.
    exact = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).clamp_(max=7)
    draw = torch.rand(x.shape, generator=generator, dtype=x.dtype, device=x.device)
    return (exact.byte() + (draw < exact.frac())) | x.signbit().byte() << 3


def decode(codes: Tensor, name: str) -> Tensor:
    element = ELEMENTS[name]
    every = torch.arange(1 << (element.bits - 1), dtype=torch.int32, device=codes.device)
    field = (every >> element.mantissa_bits).clamp_(min=1)
    steps = every - ((field - 1) << element.mantissa_bits)
    step = ((field + (127 - element.bias - element.mantissa_bits)) << 23).view(torch.float32)
    table = steps * step
    table.masked_fill_(table > element.largest, torch.nan)
    if name == "e5m2":
        table[0x7C:0x7D].fill_(torch.inf)
    return torch.cat([table, -table])[codes.int()]


def _divide(number: float, x: Tensor) -> Tensor:
    return torch.full_like(x, number).div_(x)


def _float32(x: Tensor, signs: int | None) -> Tensor:
    """The values to quantize: x, after the Hadamard transform with these signs if there are any."""
    if x.dtype == torch.float64:
        x = torch.where(x.isinf(), x, x.clamp(-FLOAT32_MAX, FLOAT32_MAX))
    if signs is None:
        return x.float()
    limit = min(torch.finfo(x.dtype).max, FLOAT32_MAX)
    return _hadamard(_flip(x.float(), signs), limit).to(x.dtype).float()


def undo_hadamard(x: Tensor, signs: int) -> Tensor:
    return _flip(_hadamard(x, FLOAT32_MAX), signs)


def _flip(x: Tensor, signs: int) -> Tensor:
    column = torch.arange(x.shape[1], device=x.device)
    return torch.where(torch.full_like(column, signs) >> column % 16 & 1 == 1, -x, x)


def _hadamard(x: Tensor, limit: float) -> Tensor:
    """Each run of 16 times H16 / 4, saturating at `limit`."""
    runs = x.reshape(x.numel() // 16, 16) / 16  # so that no sum overflows
    for _ in range(4):
        even, odd = runs[:, ::2], runs[:, 1::2]
        runs = torch.cat([even + odd, even - odd], 1)
    saturated = (4 * runs).clamp(-limit, limit)
    return torch.where(runs.isinf(), runs, saturated).view(x.shape)


def _bands(x: Tensor, recipe: Recipe) -> Iterator[tuple[slice, slice]]:
    """Runs of whole blocks' rows, each with its rows of scale_inv."""
    if x.numel() == 0:
        return
    block_rows = recipe.block[0]
    height = max(BAND_ELEMENTS // (x.shape[1] * block_rows), 1) * block_rows
    shrink = recipe.stored_block[0]
    for top in range(0, x.shape[0], height):
        yield slice(top, top + height), slice(top // shrink, (top + height) // shrink)


def _blocks(x: Tensor, block: tuple[int, int]) -> Tensor:
    """x, padded with zeros, as (blocks down, block rows, blocks across, block columns).

    A block is cut down to a thinner x, so that padding at most doubles each side.
    """
    rows, columns = map(min, block, x.shape)
    x = F.pad(x, (0, -x.shape[1] % columns, 0, -x.shape[0] % rows))
    return x.reshape(-1, rows, x.shape[1] // columns, columns)


def _matrix(blocks: Tensor, like: Tensor) -> Tensor:
    """The inverse of `_blocks`."""
    return blocks.flatten(2).flatten(0, 1)[: like.shape[0], : like.shape[1]]
