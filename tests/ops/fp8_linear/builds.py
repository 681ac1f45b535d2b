"""Calls that reach the kernels of the FP8 linear layer, for tests/builds.py."""

from unittest import mock

import torch

import mixkern
from tests.ops.blanks import BF16, F16, F32, backward, empty, labelled


def layer(T, N, K, dtype=BF16, biased=False, cached=False):
    x, weight = empty(T, K, dtype=dtype), empty(N, K, dtype=dtype)
    options = {"cache": mixkern.Float8Cache() if cached else None, "backend": "triton"}
    # A CUDA build of PyTorch would hand these CPU tensors to cuBLAS.
    with mock.patch("mixkern.ops.fp8_linear.kernels.configs.HAS_BLOCKWISE_CUBLAS", False):
        backward(mixkern.fp8_linear(x, weight, empty(N) if biased else None, **options))


def under_autocast(*args):
    with torch.autocast("cpu", BF16):
        layer(*args)


def once():
    return labelled((layer, 2000, 2048, 2048, BF16, False, True))


def every():
    return once() + labelled(
        (layer, 200, 192, 576, F16, True),
        (layer, 33, 130, 131, F32, True, True),
        (under_autocast, 200, 192, 576, F32, False, True),
    )
