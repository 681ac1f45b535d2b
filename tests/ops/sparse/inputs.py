"""Random arguments for the sparse operations."""

import torch

from tests.support import DEVICE, randn


def integers(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32).to(DEVICE)


def indexer_inputs(tokens, keys, heads, dim, dtype=torch.float32):
    return {
        "q": randn(tokens, heads, dim, dtype=dtype),
        "k": randn(keys, dim, dtype=dtype),
        "weights": randn(tokens, heads, dtype=torch.promote_types(dtype, torch.float32)),
    }


def quantized(tensors):
    q, k = tensors["q"], tensors["k"]
    q_scale, k_scale = q.abs().amax(-1).float() / 448, k.abs().amax(-1).float() / 448
    return {
        "q": (q / q_scale[..., None]).to(torch.float8_e4m3fn),
        "k": (k / k_scale[..., None]).to(torch.float8_e4m3fn),
        "weights": tensors["weights"] * q_scale,
        "k_scale": k_scale,
    }


def windows(tokens, keys):
    """Windows of every kind: some are empty, and some overhang either end."""
    return {
        "start": integers(-keys // 4 - 1, keys // 2 + 1, tokens),
        "end": integers(keys // 4, keys + keys // 4 + 2, tokens),
    }


def attention_inputs(tokens, keys, heads, dim, count, dtype=torch.float32):
    """`count` indices, of which a few are invalid, and two ranges, some empty or overhanging."""
    start = integers(-10, keys + 1, tokens, 2)
    return {
        "q": randn(tokens, heads, dim, dtype=dtype),
        "kv": randn(keys, dim, dtype=dtype),
        "indices": integers(-3, keys + 3, tokens, count),
        "ranges": torch.stack([start, start + integers(-5, 90, tokens, 2)], -1),
        "sinks": 2 * randn(heads, dtype=torch.promote_types(dtype, torch.float32)),
    }
