"""Calls that reach the draw's kernels, for tests/builds.py."""

import mixkern
from tests.ops.blanks import BF16, F16, F32, empty, labelled, zero_indices


def draw(V, dtype, tensors):
    settings = {"temperature": empty(), "top_k": zero_indices(2), "top_p": empty(2)}
    settings = settings if tensors else {"top_k": 20, "top_p": 0.9}
    mixkern.sample(empty(2, V, dtype=dtype), **settings, backend="triton")


def once():
    return labelled((draw, 151936, BF16, False))


def every():
    return once() + labelled((draw, 151936, F32, True), (draw, 300001, F16, False))
