"""Calls that reach the norm's kernels, for tests/builds.py."""

from functools import partial

import mixkern
from tests.ops.blanks import BF16, F32, backward, empty, labelled


def norm(size, dtype=BF16):
    x = empty(64, size, dtype=dtype)
    backward(mixkern.gated_rms_norm(x, empty(size), x, backend="triton"))


def of_a_sum(width, learns, dtype=BF16):
    x, residual = (empty(2, 32, width, dtype=dtype) for _ in range(2))
    weight = empty(width, dtype=dtype).requires_grad_(learns)
    backward(*mixkern.rms_norm(x, weight, offset=1.0, residual=residual, backend="triton"))


def of_heads(D):
    x = empty(2, 32, 12, D, dtype=BF16)[:, :, :8].transpose(1, 2)
    backward(mixkern.rms_norm(x, empty(D, dtype=BF16), backend="triton"))


def of_gated_heads(activation):
    x, z = (empty(64, 4, 128, dtype=BF16) for _ in range(2))
    options = dict(norm_before_gate=True, activation=activation, backend="triton")
    backward(mixkern.gated_rms_norm(x, empty(128, dtype=BF16), z, **options))


def once():
    yield "norm", partial(norm, 5120)


def every():
    yield from once()
    for size in (128, 8192, 32768):
        yield f"norm of {size}", partial(norm, size, F32)
    yield from labelled((of_a_sum, 4096, True), (of_a_sum, 1024, False), (of_heads, 64))
    yield from labelled((of_a_sum, 8192, True, F32))
    yield from labelled((of_gated_heads, "silu"), (of_gated_heads, "sigmoid"))
