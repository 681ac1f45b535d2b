"""Calls that reach the norm's kernels, for tests/builds.py."""

from functools import partial

import mixkern
from tests.ops.blanks import BF16, F32, backward, empty


def norm(size, dtype=BF16):
    x = empty(64, size, dtype=dtype)
    backward(mixkern.gated_rms_norm(x, empty(size), x, backend="triton"))


def once():
    yield "norm", partial(norm, 5120)


def every():
    yield from once()
    for size in (128, 8192, 32768):
        yield f"norm of {size}", partial(norm, size, F32)
