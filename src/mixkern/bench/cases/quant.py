"""Quantizing a group of matrices in place."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import mixkern
from mixkern._core.backends import Backend
from mixkern.bench.case import Call, Case, Error, Peer, Setup, Work, plain_pytorch
from mixkern.bench.checking import mismatch, spread

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP4_MAX = 6.0
DELAYED_SCALE = 64.0

# Payloads and scales, then the amaxes where the recipe keeps them, each with the members in order.
Parts = tuple[Tensor, ...]


def quantize(
    setup: Setup,
    members: int,
    M: int,
    K: int,
    *,
    quantizer: Callable[[torch.device, Backend], Any],
    bits: float,
    plain: Callable[[Tensor], Parts],
    torchao: Callable[[], Callable[[Tensor], Parts]] | None = None,
    keeps_amax: bool = False,
) -> Work:
    """`bits` is what an element takes once quantized, with its share of the scales."""
    x = setup.randn(members, M, K)
    tensors = list(x.unbind())
    group = mixkern.GroupedTensor.make_grouped_tensor_with_shapes(
        members, [(M, K)] * members, quantizer(setup.device, setup.backend), setup.device, x.dtype
    )
    sample = spread(members, 3)

    def parts(quantized: Any) -> Parts:
        return quantized.data, quantized.scale_inv, *([quantized.amax] if keeps_amax else [])

    def call() -> Parts:
        group.quantize(tensors)
        return parts(group)

    @functools.cache
    def expected() -> Tensor:
        exact = [quantizer(setup.device, "reference")(tensors[i]) for i in sample]
        return torch.cat([_bytes(part) for member in exact for part in parts(member)])

    def check(call: Call) -> list[Error]:
        whole = [_bytes(part).view(members, -1) for part in call()]
        out = torch.cat([part[i] for i in sample for part in whole])
        return [Error("bytes", mismatch(out, expected()), 0)]

    peers = [plain_pytorch(setup, plain, x)]
    if torchao:
        ready = functools.cache(lambda: plain_pytorch(setup, torchao(), x).call)
        peers.append(Peer("torchao", lambda: ready()()))
    return Work(call, check, bytes=x.nbytes + int(x.numel() * bits / 8), peers=peers)


def _bytes(x: Tensor) -> Tensor:
    return x.flatten().view(torch.uint8)


def _to_fp8(x: Tensor, scale: Tensor | float) -> Tensor:
    return (x.float() * scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def _over(numerator: float, x: Tensor) -> Tensor:
    """`number / tensor` would be a reciprocal and a product, which rounds twice."""
    return torch.full_like(x, numerator) / x


def _runs(x: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """x cut into runs, and the amax of each."""
    runs = x.float().view(len(x), -1, length)
    return runs, runs.abs().amax(-1, keepdim=True)


def _plain_delayed(x: Tensor) -> Parts:
    amax = x.abs().amax((1, 2)).float()
    return _to_fp8(x, DELAYED_SCALE), torch.full_like(amax, 1 / DELAYED_SCALE), amax


def _plain_current(x: Tensor) -> Parts:
    scale = _over(FP8_MAX, x.abs().amax((1, 2), keepdim=True).float())
    return _to_fp8(x, scale), scale.reciprocal()


def _plain_block(x: Tensor) -> Parts:
    runs, amax = _runs(x, 128)
    scale = (_over(FP8_MAX, amax).view(torch.int32) & 0x7F800000).view(torch.float32)
    return _to_fp8(runs, scale), scale.reciprocal()


def _plain_mxfp8(x: Tensor) -> Parts:
    runs, amax = _runs(x, 32)
    exponent = ((amax * (1 / FP8_MAX)).view(torch.int32) + 0x7FFFFF) >> 23
    return _to_fp8(runs, ((254 - exponent) << 23).view(torch.float32)), exponent.to(torch.uint8)


def _plain_nvfp4(x: Tensor) -> Parts:
    runs, amax = _runs(x, 16)
    whole = amax.amax(1, keepdim=True)
    gain = _over(FP8_MAX * FP4_MAX, whole)
    scale = _to_fp8(amax, gain * (1 / FP4_MAX))
    y = runs * (scale.float() * gain.reciprocal()).reciprocal()
    # E2M1 steps by 1/2 up to 2, by 1 up to 4, then by 2; `round` sends ties to the even code.
    size = y.abs()
    coarse = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    steps = torch.where(size < 2, (2 * size).round(), coarse)
    code = steps.clamp(max=7).to(torch.uint8) | (y.signbit().to(torch.uint8) * 8)
    return code[..., ::2] | (code[..., 1::2] * 16), scale, whole


def _torchao_mxfp8() -> Callable[[Tensor], Parts]:
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    def run(x: Tensor) -> Parts:
        scale, data = to_mx(x.flatten(0, 1), FP8, 32, ScaleCalculationMode.RCEIL)
        return data, scale

    return run


def _torchao_nvfp4() -> Callable[[Tensor], Parts]:
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    def run(x: Tensor) -> Parts:
        amax = x.abs().amax((1, 2), keepdim=True).float()
        scale, data = nvfp4_quantize(x, 16, per_tensor_amax_to_scale(amax))
        return data, scale, amax

    return run


def _delayed(device: torch.device, backend: Backend) -> Any:
    scale = torch.full((1,), DELAYED_SCALE, device=device)
    return mixkern.Float8Quantizer(scale, torch.zeros_like(scale), backend=backend)


def _case(name: str, about: str, **recipe: Any) -> Case:
    sizes, small = {"members": 32, "M": 1024, "K": 4096}, {"members": 8, "M": 256, "K": 1024}
    return Case(name, functools.partial(quantize, **recipe), sizes, about, small)


CASES = [
    _case(
        "quant-delayed",
        "FP8, delayed scaling",
        quantizer=_delayed,
        bits=8,
        plain=_plain_delayed,
        keeps_amax=True,
    ),
    _case(
        "quant-current",
        "FP8, current scaling",
        quantizer=lambda device, backend: mixkern.Float8CurrentScalingQuantizer(
            device=device, backend=backend
        ),
        bits=8,
        plain=_plain_current,
    ),
    _case(
        "quant-block",
        "FP8, blocks of 1 x 128",
        quantizer=lambda _, backend: mixkern.Float8BlockQuantizer(
            block_scaling_dim=1, backend=backend
        ),
        bits=8 + 32 / 128,
        plain=_plain_block,
    ),
    _case(
        "quant-mxfp8",
        "MXFP8",
        quantizer=lambda _, backend: mixkern.MXFP8Quantizer(backend=backend),
        bits=8 + 8 / 32,
        plain=_plain_mxfp8,
        torchao=_torchao_mxfp8,
    ),
    _case(
        "quant-nvfp4",
        "NVFP4",
        quantizer=lambda _, backend: mixkern.NVFP4Quantizer(backend=backend),
        bits=4 + 8 / 16,
        plain=_plain_nvfp4,
        torchao=_torchao_nvfp4,
        keeps_amax=True,
    ),
]
