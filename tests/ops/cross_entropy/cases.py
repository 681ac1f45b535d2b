"""Inputs of the loss."""

import torch

import mixkern
from tests.support import DEVICE, randn


def head(*tokens, D=24, V=80, dtype=torch.float32, bias=False, rank=0):
    """Logits of deviation 2, and about a quarter of the labels ignored."""
    labels = torch.randint(V, tokens).masked_fill(torch.rand(tokens) < 0.25, -100)
    tensors = {
        "hidden": randn(*tokens, D, dtype=dtype),
        "weight": (randn(V, D) * 2 / max(D, 1) ** 0.5).to(dtype),
        "labels": labels.to(DEVICE),
    }
    if bias:
        tensors["bias"] = randn(V)
    if rank:
        tensors |= {"low": randn(*tokens, rank, dtype=dtype), "up": randn(V, rank, dtype=dtype) / 4}
    return tensors


def loss(low=None, up=None, **rest):
    """With the low-rank pair as two arguments, so that each gets its gradient checked."""
    return mixkern.linear_cross_entropy(**rest, low_rank=None if low is None else (low, up))
