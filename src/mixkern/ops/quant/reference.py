"""The formats' definitions, one matrix at a time.

They are stated in float32 arithmetic. A float64 product or quotient, rounded by `fl`, is exactly
the float32 one, and a cast is a search for the nearest entry in a list of the format's values.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from mixkern.ops.quant.recipe import Recipe

BIG = torch.finfo(torch.float32).max


def fl(x: Tensor) -> Tensor:
    return x.float().double()


def values(element: str, device: torch.device) -> Tensor:
    """What each code stands for."""
    if element == "e2m1":
        half = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
        return torch.cat([half, -half]).to(device)
    dtype = torch.float8_e4m3fn if element == "e4m3" else torch.float8_e5m2
    return torch.arange(256).byte().view(dtype).double().to(device)


def cast(x: Tensor, element: str) -> Tensor:
    """The nearest finite value's code; of two, the even one."""
    table = values(element, x.device)
    steps = table[table.isfinite() & ~table.signbit()]
    halfway = (steps[:-1] + steps[1:]) / 2
    size = x.abs().contiguous()
    below, above = torch.bucketize(size, halfway), torch.bucketize(size, halfway, right=True)
    return torch.where(below % 2 == 0, below, above) + x.signbit() * (len(table) // 2)


def block_max(x: Tensor, block: tuple[int, int]) -> Tensor:
    """At each element, the largest entry of its block."""
    m, k = x.shape
    rows, columns = min(block[0], max(m, 1)), min(block[1], max(k, 1))
    x = torch.nn.functional.pad(x, (0, -k % columns, 0, -m % rows))
    x = x.reshape(x.shape[0] // rows, rows, x.shape[1] // columns, columns).amax((1, 3))
    return spread(x, block, (m, k))


def spread(x: Tensor, block: tuple[int, int], shape: tuple[int, ...]) -> Tensor:
    row, column = (torch.arange(n, device=x.device) for n in shape)
    return x[row // block[0]][:, column // block[1]]


def cast_at_random(x: Tensor, element: str, generator: torch.Generator) -> Tensor:
    """The code of one of the two neighbouring values, the nearer one the likelier."""
    table = values(element, x.device)
    steps = table[: len(table) // 2]
    size = x.abs().clamp(max=steps[-1]).contiguous()
    low = torch.bucketize(size, steps[1:-1], right=True)
    chance = (size - steps[low]) / (steps[low + 1] - steps[low])
    draw = torch.rand(x.shape, generator=generator, dtype=x.dtype, device=x.device)
    return low + (draw < chance) + x.signbit() * len(steps)


def hadamard(x: Tensor, mask: int, dtype: torch.dtype) -> Tensor:
    """Each run of 16 times diag(signs) · H16 / 4, summed in pairs 1, 2, 4 and then 8 apart."""
    column = torch.arange(x.shape[1], device=x.device)
    x = fl(x * (1 - 2 * (mask >> column % 16 & 1)) / 16)
    for apart in (1, 2, 4, 8):
        other = x[:, column ^ apart]
        x = fl(torch.where(column & apart == 0, x + other, other - x))
    return saturate(4 * x, min(torch.finfo(dtype).max, BIG)).to(dtype).double()


def saturate(x: Tensor, limit: float = BIG) -> Tensor:
    return fl(torch.where(x.isinf(), x, x.clamp(-limit, limit)))


def finite_max(x: Tensor) -> Tensor:
    return torch.cat([x[x.isfinite()].abs(), x.new_zeros(1)]).max()


def quantize(
    x: Tensor,
    recipe: "Recipe",
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    scale: Tensor | None,
    generator: torch.Generator | None,
) -> None:
    input_max = min(torch.finfo(x.dtype).max, BIG)
    given = saturate(x.double())
    x = given if recipe.signs is None else hadamard(given, recipe.signs, x.dtype)
    whole, finite = finite_max(x if recipe.amax_after else given), x.isfinite()
    x = torch.where(finite, x, 0)
    top = values(recipe.element, x.device).nan_to_num(0, 0, 0).max()
    one = torch.ones_like(top)
    a = whole if recipe.per_tensor else block_max(x.abs(), recipe.block)
    spoiled = block_max((~finite).double(), recipe.block) > 0

    if recipe.scaling == "mx":
        powers = torch.tensor([2.0**e for e in range(-127, 128)], dtype=x.dtype, device=x.device)
        if recipe.round_up:
            e = torch.bucketize(fl(a * fl(one / top)).contiguous(), powers)
        else:
            field = torch.bucketize(a.contiguous(), powers[1:], right=True)
            e = (field - top.log2().long()).clamp(min=0)
        codes = cast(fl(x / powers[e]), recipe.element).masked_fill(spoiled, 0)
        stored = e.masked_fill(spoiled, 255)
    elif recipe.scaling == "nvfp4":
        g = torch.where(whole == 0, 1, fl(2688 * one / whole).clamp(max=BIG))
        b = cast(fl(a * fl(g * fl(one / 6))), "e4m3")
        s = fl(one / fl(values("e4m3", x.device)[b] * fl(one / g))).clamp(max=BIG)
        y = fl(x * s)
        codes = cast(y, "e2m1") if generator is None else cast_at_random(y, "e2m1", generator)
        codes = codes.masked_fill(spoiled, 0)
        stored = b.masked_fill(spoiled, 0x7F)
    else:
        if scale is not None:
            s = scale.double()
        else:
            a = torch.maximum(a, fl(one * recipe.amax_epsilon))
            s = torch.where(a == 0, 1, fl(top / a))
            s = torch.where(s.isinf(), BIG if recipe.per_tensor else input_max, s)
            if recipe.power_of_2:
                s = s / (2 * s.frexp().mantissa)
        codes = cast(fl(x * s), recipe.element).masked_fill(~finite, 0x7F)
        stored = fl(one / s)

    data.copy_(codes[:, ::2] + 16 * codes[:, 1::2] if recipe.element == "e2m1" else codes)
    rows, columns = _stored_block(recipe)
    scale_inv.copy_(stored if recipe.per_tensor else stored[::rows, ::columns])
    if amax is not None:
        amax.copy_(torch.maximum(amax, whole) if recipe.scaling == "delayed" else whole)


def dequantize(
    out: Tensor, recipe: "Recipe", data: Tensor, scale_inv: Tensor, amax: Tensor | None
) -> None:
    codes = data.long()
    if recipe.element == "e2m1":
        codes = torch.stack([codes % 16, codes // 16], -1).flatten(1)
    payload = values(recipe.element, data.device)[codes]
    s = scale_inv.double()
    if recipe.scaling == "mx":
        s = torch.where(s == 255, torch.nan, fl(torch.exp2(s - 127)))
    elif recipe.scaling == "nvfp4":
        assert amax is not None
        b, a = values("e4m3", data.device)[scale_inv.long()], amax.double()
        unit = fl(torch.full_like(a, 1 / 2688))
        s = torch.where(fl(b * a).isinf(), fl(b * fl(a * unit)), fl(fl(b * a) * unit))
    if not recipe.per_tensor:
        s = spread(s, _stored_block(recipe), out.shape)
    limit = min(torch.finfo(out.dtype).max, BIG)
    value = fl(payload * s)
    out.copy_(torch.where(payload.isinf(), value, value.clamp(-limit, limit)))


def _stored_block(recipe: "Recipe") -> tuple[int, int]:
    return (1, 16) if recipe.scaling == "nvfp4" else recipe.block


def expand(
    data: Tensor,
    scales: Tensor | None,
    factors: Tensor | None,
    scaling: str,
    element: str,
    factor: str,
) -> Tensor:
    """A packed weight's values, in float64."""
    if element == "e4m3":
        values = data.view(torch.float8_e4m3fn).double()
    else:
        codes = torch.stack([data % 16, data // 16], -1).flatten(-2).long()
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device=data.device)
        values = (codes - 8).double() if element == "int4" else torch.cat([sizes, -sizes])[codes]
    rows, columns = (torch.arange(size, device=data.device) for size in values.shape[-2:])
    if scales is not None:
        if scales.dtype == torch.uint8:
            scales = scales.view(
                torch.float8_e4m3fn if scaling == "nvfp4" else torch.float8_e8m0fnu
            )
        tall, wide = {"square": (128, 128), "nvfp4": (1, 16)}.get(scaling, (1, 32))
        values = values * scales.double()[..., rows[:, None] // tall, columns // wide]
    if factors is not None:
        own = factors.double()[..., rows * factors.shape[-1] // max(len(rows), 1), None]
        values = values / own if factor == "divisor" else values * own
    return values
