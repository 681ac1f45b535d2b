"""Calls that reach the rotation's kernels, for tests/builds.py."""

import mixkern
from tests.ops.blanks import BF16, F32, backward, empty, labelled


def rotary(heads, D, R, norms, interleaved=False, dtype=BF16):
    q, k = (empty(2, 64, H, D, dtype=dtype) for H in heads)
    cos, sin = (empty(1, 64, R, dtype=dtype)[..., : R // 2] for _ in range(2))
    weights = {f"{name}_weight": empty(D, dtype=dtype) for name in norms}
    backward(*mixkern.rotary(q, k, cos, sin, interleaved=interleaved, **weights, backend="triton"))


def once():
    return labelled((rotary, (32, 8), 128, 128, "qk"))


def every():
    return once() + labelled(
        (rotary, (32, 8), 128, 128, ""),
        (rotary, (28, 4), 128, 128, ""),
        (rotary, (9, 3), 64, 64, ""),
        (rotary, (16, 1), 64, 64, "", True),
        (rotary, (16, 2), 256, 64, "qk"),
        (rotary, (32, 4), 128, 64, "qk", True),
        (rotary, (2, 1), 2048, 2048, "k", False, F32),
    )
