"""The tables of `cuts.py` for Gluon kernels, which make each one in registers when they need it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixkern.ops.delta_rule.kernels.cuts import SINCE_START
from mixkern.ops.delta_rule.kernels.hopper_ragged import SIDE
from mixkern.ops.delta_rule.kernels.hopper_tiles import halves


@gluon.jit
def spans(low: gl.tensor, high: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Float16 rows that are 1 from `low` up to `high`, and 0 elsewhere.

    That is half the width less the distance from the centre, clamped: two instructions to a pair.
    """
    s = gl.arange(0, SIDE, gl.SliceLayout(0, LAYOUT))[None, :]
    centre = ((low + high - 1)[:, None] - 2 * (s & 6)).to(gl.float32) * 0.5
    width = ((high - low + 1)[:, None] + 0 * s).to(gl.float32) * 0.5
    return gl.inline_asm_elementwise(
        "{.reg .b32 d; sub.f16x2 d, $1, $2; abs.f16x2 d, d; sub.sat.f16x2 $0, $3, d;}",
        "=r,r,r,r",
        [(s & ~6).to(gl.float16), halves(centre), halves(width)],
        gl.float16,
        is_pure=True,
        pack=2,
    )


@gluon.jit
def _halves_at(level: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """Each token, whether its half is a late one, and where that half starts and stops."""
    t = gl.arange(0, SIDE, gl.SliceLayout(1, LAYOUT))
    start = t >> level << level
    late = ((t >> level) & 1 == 1) | (level == SINCE_START)
    return t, late, start, start + (gl.to_tensor(1) << level)


@gluon.jit
def gates_at(level: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    t, late, start, stop = _halves_at(level, LAYOUT)
    return spans(gl.where(late, start, t + 1), gl.where(late, t + 1, stop), LAYOUT)


@gluon.jit
def tokens_at(level: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    t, late, start, stop = _halves_at(level, LAYOUT)
    return spans(gl.where(late, t, start), gl.where(late, stop, t), LAYOUT)


@gluon.jit
def crossing_at(level: gl.tensor, LAYOUT: gl.constexpr, BELOW: gl.constexpr) -> gl.tensor:
    """If BELOW, only below the diagonal."""
    _, late, start, stop = _halves_at(level, LAYOUT)
    other = start ^ (stop - start)
    return spans(other, gl.where(late | (not BELOW), other + stop - start, other), LAYOUT)
