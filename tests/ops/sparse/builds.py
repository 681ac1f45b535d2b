"""Calls that reach the sparse kernels; see tests/builds.py."""

from functools import partial

import torch

import mixkern

BF16, F16, F32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


def indexer(heads, dim, dtype):
    q, k = torch.empty(8, heads, dim, dtype=dtype), torch.empty(64, dim, dtype=dtype)
    edge, k_scale = torch.empty(8, dtype=torch.int32), torch.empty(64) if dtype == FP8 else None
    mixkern.indexer_scores(
        q, k, torch.empty(8, heads), edge, edge, k_scale=k_scale, backend="triton"
    )


def topk(count):
    edge = torch.empty(8, dtype=torch.int64)
    mixkern.select_topk(torch.empty(8, 64), count, edge, edge, backend="triton")


def attention(heads, dim, v_dim, dtype):
    q, kv = torch.empty(8, heads, dim, dtype=dtype), torch.empty(64, dim, dtype=dtype)
    indices, ranges = torch.empty(8, 64, dtype=torch.int32), torch.empty(8, 2, 2, dtype=torch.int32)
    mixkern.sparse_attention(
        q, kv, indices, ranges=ranges, sinks=torch.empty(heads), v_dim=v_dim, backend="triton"
    )


def _labelled(*calls):
    return [(f"{call.__name__}{tuple(args)}", partial(call, *args)) for call, *args in calls]


def once():
    return _labelled((indexer, 64, 128, FP8), (topk, 512), (attention, 64, 512, 512, BF16))


def every():
    """Each configuration at the largest shape that it serves."""
    return once() + _labelled(
        (indexer, 64, 256, FP8),
        (indexer, 64, 128, BF16),
        (indexer, 24, 256, F16),
        (indexer, 64, 128, F32),
        (indexer, 64, 256, F32),
        (topk, 2048),
        (topk, 4096),
        (attention, 128, 576, 512, BF16),
        (attention, 128, 576, 576, F16),
        (attention, 16, 576, 512, BF16),
        (attention, 64, 256, 256, F16),
        (attention, 16, 256, 256, BF16),
        (attention, 16, 576, 512, F32),
        (attention, 16, 128, 128, F32),
    )
