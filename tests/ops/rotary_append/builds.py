"""Calls that reach the kernel that turns and appends, for tests/builds.py."""

import torch

import mixkern
from tests.ops.blanks import BF16, F32, FP8, empty, labelled, zero_indices


def append(D, half, norms, stored, interleaved=False, dtype=BF16):
    q, k, v = empty(2, 1, 12, D, dtype=dtype).split([8, 2, 2], 2)
    caches = [torch.empty(4, 16, 2, D, dtype=stored) for _ in range(2)]
    mixkern.rotary_append(
        *(q, k, v, empty(2, 1, half, dtype=dtype), empty(2, 1, half, dtype=dtype)),
        *(*caches, zero_indices(2, 2), zero_indices(2)),
        interleaved=interleaved,
        q_weight=empty(D, dtype=dtype) if norms else None,
        k_weight=empty(D, dtype=dtype) if norms else None,
        k_scale=empty(2) if stored == FP8 else None,
        backend="triton",
    )


def once():
    return labelled((append, 128, 64, True, BF16))


def every():
    return once() + labelled(
        (append, 64, 32, False, FP8),
        (append, 256, 32, True, FP8, True),
        (append, 1000, 3, True, F32, False, F32),
    )
