"""Calls that reach the scan's kernels, for tests/builds.py."""

from functools import partial

import torch

import mixkern
from tests.ops.blanks import BF16, F16, F32, backward, empty

ROWS = torch.zeros(1, dtype=torch.int32)
OFFSETS = torch.tensor([0, 64], dtype=torch.int32)


def scan(dtype, N, T=256, train=True, extras=False, **options):
    x, B = empty(1, T, 4, 64, dtype=dtype), empty(1, T, 1, N, dtype=dtype)
    options["D"] = empty(4, 64) if extras else empty(4)
    if extras:
        options |= {"z": x, "dt_bias": empty(4), "initial_states": empty(1, 4, 64, N)}
    y = mixkern.ssd(x, empty(1, T, 4, dtype=dtype), empty(4), B, B, **options, backend="triton")
    if train:
        backward(y)


def step(N):
    x, B = empty(1, 4, 64, dtype=BF16), empty(1, 1, N, dtype=BF16)
    state = empty(1, 4, 64, N).detach()
    mixkern.ssd_step(state, x, empty(1, 4), empty(4), B, B, state_indices=ROWS, backend="triton")


def once():
    yield "packed scan", partial(scan, BF16, 128, extras=True, cu_seqlens=OFFSETS)
    yield "long scan in a pool", partial(scan, F16, 64, 8192, False, True, state_indices=ROWS)
    yield "step", partial(step, 128)


def every():
    yield from once()
    yield "scan with seq_idx", partial(scan, BF16, 64, seq_idx=torch.zeros(1, 256).long())
    yield "scan, float16, N 128", partial(scan, F16, 128, extras=True)
    yield "large scan, float16", partial(scan, F16, 128, 2**17, False, True)
    yield "scan, N 256", partial(scan, BF16, 256, extras=True)
    yield "scan, float32, N 128", partial(scan, F32, 128, train=False, extras=True)
    yield "scan, float32, N 256", partial(scan, F32, 256)
    yield "widest step", partial(step, 256)
