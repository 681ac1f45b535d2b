"""Calls that reach sparse attention's kernels, for tests/builds.py."""

from unittest import mock

import torch

import mixkern
from tests.ops.blanks import BF16, F16, F32, FP8, labelled, repeating, zero_indices


def attention(heads, dim, v_dim, dtype, splits=1, train=False):
    q = torch.empty(8, heads, dim, dtype=BF16 if dtype == FP8 else dtype)
    kv = torch.empty(64, dim, dtype=dtype)
    with mock.patch(
        "mixkern.ops.sparse_attention.kernels.configs.attention_splits", return_value=splits
    ):
        out, *_ = mixkern.sparse_attention(
            q.requires_grad_(train),
            kv.requires_grad_(train),
            zero_indices(8, 64),
            ranges=zero_indices(8, 2, 2),
            sinks=torch.empty(heads),
            v_dim=v_dim,
            kv_scale=torch.empty(64, dim // 64) if dtype == FP8 else None,
            return_target=train and dtype != F32,
            backend="triton",
        )
    if out.requires_grad:
        out.backward(out.detach())


def once():
    return labelled(
        (attention, 64, 512, 512, BF16, 1, True),
        (attention, 128, 576, 512, BF16, 4),
    )


def every():
    """Each configuration at the largest shape that it serves."""
    return once() + labelled(
        (attention, 128, 576, 576, FP8),
        (attention, 16, 576, 512, BF16),
        (attention, 64, 256, 256, F16),
        (attention, 16, 576, 512, F32, 1, True),
        (attention, 16, 128, 128, F32),
        (attention, 64, 512, 512, FP8, 1, True),
        (repeating, attention, 64, 512, 512, BF16, 1, True),
    )
