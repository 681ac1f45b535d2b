"""Stall warps at random around the Gluon kernels' barriers, so that a missing wait shows.

`pytest --jitter` turns it on. It needs a Hopper GPU to have any effect.
"""

import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

# A hash of the clock. One time in four it sleeps, for up to 8 µs: several steps of any kernel.
STALL = (
    "{ .reg .pred p; mov.u32 $0, %clock; mul.lo.u32 $0, $0, 2654435761; shr.u32 $0, $0, 17;"
    " setp.lt.u32 p, $0, 8192; @p nanosleep.u32 $0; }"
)


def _then_stall(operation):
    @gl._core.builtin
    def stalling(*args, _semantic=None, **options):
        operation(*args, **options, _semantic=_semantic)
        gl.inline_asm_elementwise(STALL, "=r", [], gl.int32, False, 1, _semantic=_semantic)

    return stalling


def install(cache):
    """`cache` is a folder for these builds alone: Triton's keys do not cover its own functions."""
    triton.knobs.cache.dir = str(cache)
    mbarrier.wait, mbarrier.arrive = _then_stall(mbarrier.wait), _then_stall(mbarrier.arrive)
