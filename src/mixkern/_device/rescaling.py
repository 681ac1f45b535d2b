"""Rescaling a running softmax's sums on Hopper, in as few steps as possible."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixkern._device.hopper import per_row

# A row's peak moves only when a weight would pass 2⁸, so that most steps rescale nothing.
SLACK = gl.constexpr(8.0)


@gluon.jit
def raised(peak: gl.tensor, highest: gl.tensor) -> gl.tensor:
    """The next peak, in base 2."""
    return gl.where(highest > peak + SLACK, highest, peak)


@gluon.jit
def rescale(acc: gl.tensor, decay: gl.tensor) -> gl.tensor:
    """acc × decay, skipped by a warp whose rows all have a decay of 1."""
    N: gl.constexpr = acc.shape[1] // 2  # a thread's entries
    PTX: gl.constexpr = _rescaling(N)
    return gl.inline_asm_elementwise(
        PTX[0], PTX[1], [acc, per_row(decay, acc)], gl.float32, False, N
    )


@gluon.constexpr_function
def _rescaling(n: int) -> tuple[str, str]:
    # Entries 0 and 2 lie in the thread's two rows.
    moved = f"setp.neu.f32 p, ${2 * n}, 1.0; setp.neu.or.f32 p, ${2 * n + 2}, 1.0, p;"
    products = "".join(f"mul.f32 ${i}, ${i}, ${2 * n + i};" for i in range(n))
    skip = "vote.sync.any.pred p, p, -1; @!p bra.uni DONE;"
    ptx = f"{{ .reg .pred p; {moved} {skip} {products} DONE: }}"
    return ptx, ",".join(["=f"] * n + [str(i) for i in range(n)] + ["f"] * n)
