"""Calls that reach the sparse kernels; see tests/builds.py."""

from functools import partial
from unittest import mock

import torch

import mixkern
from tests.support import deterministic

BF16, F16, F32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


def _integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def _indexer_inputs(heads, dim, dtype, train, tokens=8):
    q, k = torch.empty(tokens, heads, dim, dtype=dtype), torch.empty(64, dim, dtype=dtype)
    return q, k, torch.empty(tokens, heads, requires_grad=train)


def indexer(heads, dim, dtype, train=False, tokens=8):
    edge, k_scale = _integers(tokens), torch.empty(64) if dtype == FP8 else None
    inputs = _indexer_inputs(heads, dim, dtype, train, tokens)
    scores = mixkern.indexer_scores(*inputs, edge, edge, k_scale=k_scale, backend="triton")
    if train:
        scores.backward(scores.detach())


def loss(heads, dim, dtype):
    inputs = _indexer_inputs(heads, dim, dtype, True)
    mixkern.indexer_loss(*inputs, _integers(8, 64), torch.ones(8, 64), backend="triton").backward()


def topk(count):
    edge = _integers(8).long()
    mixkern.select_topk(torch.empty(8, 64), count, edge, edge, backend="triton")


def attention(heads, dim, v_dim, dtype, splits=1, train=False):
    q = torch.empty(8, heads, dim, dtype=BF16 if dtype == FP8 else dtype)
    kv = torch.empty(64, dim, dtype=dtype)
    with mock.patch("mixkern.ops.sparse.kernels.configs.attention_splits", return_value=splits):
        out, *_ = mixkern.sparse_attention(
            q.requires_grad_(train),
            kv.requires_grad_(train),
            _integers(8, 64),
            ranges=_integers(8, 2, 2),
            sinks=torch.empty(heads),
            v_dim=v_dim,
            kv_scale=torch.empty(64, dim // 64) if dtype == FP8 else None,
            return_target=train and dtype != F32,
            backend="triton",
        )
    if out.requires_grad:
        out.backward(out.detach())


def repeating(call, *args):
    with deterministic():
        call(*args)


def _labelled(*calls):
    return [(f"{call.__name__}{tuple(args)}", partial(call, *args)) for call, *args in calls]


def once():
    return _labelled(
        (indexer, 64, 128, BF16, True),
        (indexer, 64, 128, FP8, False, 1),
        (loss, 64, 128, BF16),
        (topk, 512),
        (attention, 64, 512, 512, BF16, 1, True),
        (attention, 128, 576, 512, BF16, 4),
    )


def every():
    """Each configuration at the largest shape that it serves."""
    return once() + _labelled(
        (indexer, 64, 128, FP8),
        (indexer, 32, 128, F16),
        (indexer, 64, 128, BF16, False, 1),
        (indexer, 24, 256, F16),
        (indexer, 64, 128, F32),
        (indexer, 32, 256, F32, True),
        (topk, 2048),
        (topk, 4096),
        (attention, 128, 576, 576, FP8),
        (attention, 16, 576, 512, BF16),
        (attention, 64, 256, 256, F16),
        (attention, 16, 576, 512, F32, 1, True),
        (attention, 16, 128, 128, F32),
        (attention, 64, 512, 512, FP8, 1, True),
        (repeating, attention, 64, 512, 512, BF16, 1, True),
        (repeating, indexer, 64, 128, BF16, True),
        (repeating, indexer, 32, 256, F32, True),
        (repeating, loss, 64, 128, BF16),
    )
