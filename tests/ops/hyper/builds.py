"""Calls that reach the hyper-connection's kernels, for tests/builds.py."""

import torch

import mixkern
from tests.ops.blanks import BF16, F32, backward, empty, labelled


def connection(N, D, dtype=BF16, learns=True):
    streams, M = empty(2, 64, N, D, dtype=dtype), N * (N + 2)
    weights = (empty(*shape, dtype=F32) for shape in ((M, N * D), (M,), (3,)))
    weights = [x.detach().requires_grad_(learns) for x in weights]
    post, comb, branch = mixkern.hyper_collapse(streams, *weights, backend="triton")
    backward(mixkern.hyper_mix(streams, branch, post, comb, backend="triton"))


def reversed_axes(N, D):
    streams, M = empty(D, N, 3, 2, dtype=BF16).permute(3, 2, 1, 0), N * (N + 2)
    weights = empty(N * D, M, dtype=F32).T, empty(M, dtype=BF16), empty(3, dtype=BF16)
    post, comb, branch = mixkern.hyper_collapse(streams, *weights, iterations=1, backend="triton")
    backward(mixkern.hyper_mix(streams, branch, post, comb, backend="triton"))


def once():
    return labelled((connection, 4, 4096))


def every():
    return once() + labelled(
        (connection, 4, 4096, BF16, False),
        (connection, 4, 4096, F32),
        (connection, 3, 100, torch.float16),
        (connection, 1, 1, F32),
        (reversed_axes, 2, 24),
    )
