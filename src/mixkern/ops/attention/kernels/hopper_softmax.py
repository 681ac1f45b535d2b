"""The steps of the Hopper forward kernels' softmax that have to be kept to few instructions."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixkern._device.hopper import mma_layout
from mixkern.ops.attention.kernels.hopper_shared import ROWS

HIDDEN = gl.constexpr(-float("inf"))


@gluon.jit
def partial_sums(weights: gl.tensor) -> gl.tensor:
    """Sum each row down to 8 columns, which takes no exchange between threads."""
    sums = gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 8]), 1)
    return gl.convert_layout(sums, mma_layout(8), assert_trivial=True)


@gluon.jit
def pack_pairs(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round x to 16 bits, a pair to a register, to carry it around a loop.

    LLVM would carry a 16-bit tensor as halves, and spend an instruction on joining each pair.
    """
    KIND: gl.constexpr = "bf16x2" if dtype == gl.bfloat16 else "f16x2"
    PTX: gl.constexpr = "cvt.rn." + KIND + ".f32 $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(PTX, "=r,=r,r,r", [x], gl.int32, is_pure=True, pack=2)


@gluon.jit
def as_operand(pairs: gl.tensor, dtype: gl.constexpr, acc: gl.tensor) -> gl.tensor:
    """What `pack_pairs` made, as the left side of a product into `acc`. No data moves."""
    bits = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], gl.int16, False, 2)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    return gl.convert_layout(bits.to(dtype, bitcast=True), LEFT, assert_trivial=True)


@gluon.jit
def finish_first(total: gl.tensor) -> None:
    """Loop while a sum of weights is negative, which is never.

    Without a loop that needs the softmax's result, ptxas waits for PV before the softmax.
    """
    PTX: gl.constexpr = (
        "{ .reg .pred p; .reg .f32 x; add.f32 x, $4, $6; AGAIN: setp.lt.f32 p, x, 0.0;"
        "@p nanosleep.u32 0; @p bra.uni AGAIN; }"
    )
    gl.inline_asm_elementwise(PTX, "=f,=f,=f,=f,f,f,f,f", [total], gl.float32, False, 4)
