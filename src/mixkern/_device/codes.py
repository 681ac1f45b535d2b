"""Device functions between float32 and the codes of FP8, FP4 and E8M0."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.gpu import Gpu

NAN = tl.constexpr(0x7FFFFFFF)
NVFP4_UNIT = tl.constexpr(1 / 2688)  # the largest E4M3 scale times the largest payload is the amax

_FOUR_CODES = """{
    .reg .b16 low, high;
    cvt.rn.satfinite.FORMATx2.f32 low, $2, $1;
    cvt.rn.satfinite.FORMATx2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}"""
_FOUR_E4M3 = tl.constexpr(_FOUR_CODES.replace("FORMAT", "e4m3"))
_FOUR_E5M2 = tl.constexpr(_FOUR_CODES.replace("FORMAT", "e5m2"))


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.bfloat16:  # the interpreter's cast gets subnormals wrong
        return as_float(x.to(tl.uint16, bitcast=True).to(tl.int32) << 16)
    else:
        return x.to(tl.float32)


@triton.jit
def encode_fp8(x: tl.tensor, ELEMENT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Round to nearest even and saturate; a NaN gives 0x7F.

    NATIVE needs sm_89 or newer, and an x that is no broadcast: where both casts of a word have the
    same operands, the ptxas of Triton 3.6 drops one and leaves half of the word undefined.
    """
    if NATIVE:
        # Triton's own cast spends three more instructions an element on packing the bytes.
        return tl.inline_asm_elementwise(
            _FOUR_E4M3 if ELEMENT == "e4m3" else _FOUR_E5M2, "=r,r,r,r,r", [x], tl.uint8, True, 4
        )
    else:
        MANTISSA: tl.constexpr = 3 if ELEMENT == "e4m3" else 2
        LEAST: tl.constexpr = 121 if ELEMENT == "e4m3" else 113  # the least normal's float32 field
        size = tl.minimum(tl.abs(x), 448.0 if ELEMENT == "e4m3" else 57344.0)
        field = tl.maximum(as_bits(size) >> 23, LEAST)
        # Adding a number whose last bit is worth one step rounds to steps, and counts them.
        magic = (field + (23 - MANTISSA)) << 23
        code = as_bits(size + as_float(magic)) - magic + ((field - LEAST) << MANTISSA)
        return tl.where(x == x, code | (as_bits(x) >> 24 & 0x80), 0x7F).to(tl.uint8)


@triton.jit
def encode_e4m3_words(four: tl.tuple, NATIVE: tl.constexpr) -> tl.tensor:
    """The codes of four tiles as one tile of uint32, with the first one's in the low byte."""
    if NATIVE:
        return tl.inline_asm_elementwise(
            _FOUR_E4M3, "=r,r,r,r,r", [four[0], four[1], four[2], four[3]], tl.uint32, True, 1
        )
    else:
        words = tl.zeros(four[0].shape, tl.uint32)
        for i in tl.static_range(4):
            words |= encode_fp8(four[i], "e4m3", False).to(tl.uint32) << 8 * i
        return words


@triton.jit
def decode_fp8(codes: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """By way of float16, whose subnormals line up with those of both formats."""
    if ELEMENT == "e5m2":
        return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        return _e4m3_over_256(codes).to(tl.float32) * 256.0


@triton.jit
def _e4m3_over_256(codes: tl.tensor) -> tl.tensor:
    bits = codes.to(tl.uint16)
    size = bits & 0x7F
    half = tl.where(size == 0x7F, 0x7FFF, (bits & 0x80) << 8 | size << 7).to(tl.uint16)
    return half.to(tl.float16, bitcast=True)


def readable(x: Tensor, gpu: Gpu) -> Tensor:
    """x, as bytes if it is E4M3 and the GPU has no such type. `decode_bytes` takes either."""
    return x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn and not gpu.fp8 else x


@triton.jit
def decode_bytes(x: tl.tensor) -> tl.tensor:
    """Turn E4M3's bytes into float16. Anything else passes through."""
    if x.dtype == tl.uint8:
        return (_e4m3_over_256(x) * 256).to(tl.float16)
    else:
        return x


@triton.jit
def decode_fp4(pairs: tl.tensor) -> tl.tensor:
    """Twice as many values along the last axis."""
    codes = tl.interleave(pairs & 15, pairs >> 4).to(tl.uint16)
    half = (codes & 8) << 12 | (codes & 7) << 9
    return half.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def decode_e8m0(codes: tl.tensor) -> tl.tensor:
    # 2^-127, which byte 0 stands for, is a subnormal.
    return as_float(tl.where(codes == 255, NAN, tl.maximum(codes.to(tl.int32) << 23, 0x400000)))
