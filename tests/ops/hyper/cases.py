"""Inputs for streams of shape (..., N, D)."""

import torch

from tests.support import randn


def connection(*shape, dtype=torch.float32):
    N, D = shape[-2:]
    M = N * (N + 2)
    weights = {"fn": randn(M, N * D) / max(N * D, 1) ** 0.5, "base": randn(M)}
    return {"streams": 3 * randn(*shape, dtype=dtype)} | weights | {"scale": 1 + randn(3) / 4}


def mixture(*shape, dtype=torch.float32):
    *tokens, N, D = shape
    values = {"streams": randn(*shape, dtype=dtype), "branch": randn(*tokens, D, dtype=dtype)}
    return values | {"post": randn(*tokens, N), "comb": randn(*tokens, N, N)}
