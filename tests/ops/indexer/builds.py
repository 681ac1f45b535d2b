"""Calls that reach the indexer's kernels, for tests/builds.py."""

import torch

import mixkern
from tests.ops.blanks import BF16, F16, F32, FP8, labelled, repeating, zero_indices


def _indexer_inputs(heads, dim, dtype, train, tokens=8):
    q, k = torch.empty(tokens, heads, dim, dtype=dtype), torch.empty(64, dim, dtype=dtype)
    return q, k, torch.empty(tokens, heads, requires_grad=train)


def indexer(heads, dim, dtype, train=False, tokens=8):
    edge, k_scale = zero_indices(tokens), torch.empty(64) if dtype == FP8 else None
    inputs = _indexer_inputs(heads, dim, dtype, train, tokens)
    scores = mixkern.indexer_scores(*inputs, edge, edge, k_scale=k_scale, backend="triton")
    if train:
        scores.backward(scores.detach())


def loss(heads, dim, dtype):
    inputs = _indexer_inputs(heads, dim, dtype, True)
    mixkern.indexer_loss(
        *inputs, zero_indices(8, 64), torch.ones(8, 64), backend="triton"
    ).backward()


def once():
    return labelled(
        (indexer, 64, 128, BF16, True),
        (indexer, 64, 128, FP8, False, 1),
        (loss, 64, 128, BF16),
    )


def every():
    """Each configuration at the largest shape that it serves."""
    return once() + labelled(
        (indexer, 64, 128, FP8),
        (indexer, 32, 128, F16),
        (indexer, 64, 128, BF16, False, 1),
        (indexer, 24, 256, F16),
        (indexer, 64, 128, F32),
        (indexer, 32, 256, F32, True),
        (repeating, indexer, 64, 128, BF16, True),
        (repeating, indexer, 32, 256, F32, True),
        (repeating, loss, 64, 128, BF16),
    )
