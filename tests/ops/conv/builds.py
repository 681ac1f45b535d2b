"""Calls that reach the convolution's kernels, for tests/builds.py."""

from functools import partial

import mixkern
from tests.ops.blanks import BF16, F32, backward, empty


def convolution(W, dtype=BF16):
    x, weight, state = empty(1, 64, 256, dtype=dtype), empty(256, W), empty(1, W - 1, 256)
    options = {"activation": "silu", "backend": "triton"}
    backward(mixkern.causal_conv1d(x, weight, **options))
    mixkern.causal_conv1d_step(state.detach(), x[:, 0], weight, **options)


def once():
    yield "convolution", partial(convolution, 4)


def every():
    yield from once()
    yield "widest convolution", partial(convolution, 8, F32)
