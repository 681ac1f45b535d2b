"""How the kernels address tensors, and the arithmetic that they share."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixkern._core.jit import INTERPRETED, LOG2E, dot, narrow


class Strided(NamedTuple):
    pointer: Tensor
    strides: tuple[int, ...]


def strided(x: Tensor | None) -> Any:
    return None if x is None else Strided(x, x.stride())


@triton.jit
def at(x: tl.tuple, index: tl.tuple) -> tl.tensor:
    """Pointers to x[index], whose entries broadcast. Offsets have 64 bits."""
    # Scalars apart from tiles, so that a loop over a scalar keeps the tile's offsets.
    pointer, offsets = x.pointer, 0
    for axis in tl.static_range(len(index)):
        offset = tl.cast(index[axis], tl.int64) * x.strides[axis]
        if len(offset.shape) == 0:
            pointer += offset
        else:
            offsets += offset
    return pointer + offsets


@triton.jit
def _boolean(mask: tl.tensor) -> tl.tensor:
    return mask != 0 if INTERPRETED else mask  # it broadcasts a scalar condition as integers


@triton.jit
def load(x: tl.tuple, index: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """x[index], and 0 outside the mask."""
    return tl.load(at(x, index), _boolean(mask), 0.0)


@triton.jit
def read(x: tl.tuple, index: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """`load`, in float32."""
    return load(x, index, mask).to(tl.float32)


@triton.jit
def write(x: tl.tuple, index: tl.tuple, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(at(x, index), narrow(value, x.pointer.dtype.element_ty), _boolean(mask))


def operand_dtype(main: torch.dtype) -> torch.dtype:
    """The dtype that `operand` gives."""
    return torch.float32 if main == torch.float32 else torch.bfloat16


@triton.jit
def operand(x: tl.tensor, main: tl.constexpr) -> tl.tensor:
    """x as a factor of a product. States and their sums outgrow float16, so it uses bfloat16."""
    if main == tl.float32 or x.dtype == tl.bfloat16:
        return x
    else:
        return narrow(x.to(tl.float32), tl.bfloat16)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, main: tl.constexpr, acc: tl.tensor = None) -> tl.tensor:
    """acc + a @ b, where a factor is computed. `main` is the dtype of the main inputs."""
    return dot(operand(a, main), operand(b, main), acc)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    divisor = 1.0 + tl.exp2(x * -LOG2E)
    if INTERPRETED:
        return 1.0 / divisor
    else:  # one instruction, good to one ulp
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], tl.float32, is_pure=True, pack=1
        )


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    s = sigmoid(x)
    return s + x * s * (1.0 - s)


def skip_of(D: Tensor | None) -> Any:
    """D as (H, P), whichever shape it has."""
    return None if D is None else Strided(D, D.stride() if D.ndim == 2 else (D.stride(0), 0))


@triton.jit
def slab_at(slab: tl.tensor, P: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A slab is ROWS of one head's P channels. Returns that head, and the channels as a row."""
    count: tl.constexpr = (P + ROWS - 1) // ROWS
    if count == 1:
        return slab, tl.arange(0, ROWS)[None, :]
    else:
        return slab // count, slab % count * ROWS + tl.arange(0, ROWS)[None, :]


@triton.jit
def scores(
    left: tl.tuple,
    right: tl.tuple,
    piece: tl.tuple,
    group: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """left[down] · right[across]ᵀ, for B and C in either order."""
    i, j = down[:, None], across[:, None]
    out = tl.zeros((down.shape[0], across.shape[0]), tl.float32)
    for block in tl.range(0, N, COLUMNS, num_stages=1):
        n = block + tl.arange(0, COLUMNS)[None, :]
        a = load(left, (piece.row, i, group, n), (i < piece.stop) & (n < N))
        b = load(right, (piece.row, j, group, n), (j < piece.stop) & (n < N))
        out = dot(a, tl.trans(b), out)
    return out
