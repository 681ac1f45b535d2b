"""Calls that reach the gate's kernels, for tests/builds.py."""

import mixkern
from tests.ops.blanks import BF16, F32, backward, empty, labelled


def glu(width, activation, projects, dtype=BF16):
    gate, up = empty(2, 32, 2 * width, dtype=dtype).chunk(2, -1)
    weight = empty(16, width, dtype=dtype) if projects else None
    backward(mixkern.glu(gate, up, activation=activation, weight=weight, backend="triton"))


def once():
    return labelled((glu, 12288, "silu", True))


def every():
    return once() + labelled((glu, 768, "gelu", True), (glu, 40, "gelu_tanh", False, F32))
