"""Calls that reach the delta rule's kernels, for tests/builds.py."""

from functools import partial

import torch

import mixkern
from tests.ops.blanks import BF16, F16, F32, backward, empty, zero_indices

ROW = zero_indices(1)
OFFSETS = torch.tensor([0, 64], dtype=torch.int32)


def rule(dtype, K, V, by_channel=False, H=2, train=True, states=False, tma=True, **options):
    q, v = empty(1, 256, H // 2, K, dtype=dtype), empty(1, 256, H, V, dtype=dtype)
    if not tma:
        q = empty(1, 256, H // 2, K + 1, dtype=dtype)[..., 1:]
    g = empty(1, 256, H, K) if by_channel else empty(1, 256, H)
    options = {"normalize_qk": True, "backend": "triton"} | options
    if states:
        options |= {"initial_states": empty(1, H, K, V), "return_final_states": True}
    results = mixkern.delta_rule(q, q, v, g, empty(1, 256, H), **options)
    if train:
        backward(*results) if states else backward(results)


def step(K, V, by_channel=False):
    q, v, state = empty(1, 1, K, dtype=BF16), empty(1, 2, V, dtype=BF16), empty(1, 2, K, V).detach()
    g = empty(1, 2, K) if by_channel else empty(1, 2)
    options = {"normalize_qk": True, "state_indices": ROW, "backend": "triton"}
    mixkern.delta_rule_step(state, q, q, v, g, empty(1, 2), **options)


def once():
    yield "packed", partial(rule, BF16, 128, 128, states=True, cu_seqlens=OFFSETS)
    yield "by channel", partial(rule, BF16, 64, 64, True)
    yield "many heads", partial(rule, BF16, 128, 128, H=128, train=False)
    yield "without TMA", partial(rule, F16, 16, 16, tma=False)
    yield "by channel, without TMA", partial(rule, BF16, 16, 16, True, tma=False)
    yield "step", partial(step, 128, 128)


def every():
    yield from once()
    yield (
        "many heads, packed",
        partial(rule, BF16, 128, 128, H=128, states=True, cu_seqlens=OFFSETS),
    )
    yield "many heads, without TMA", partial(rule, BF16, 128, 128, H=128, tma=False)
    yield "many heads, by channel", partial(rule, BF16, 128, 128, True, H=128)
    yield "K 96, V 192", partial(rule, BF16, 96, 192, states=True)
    yield "seq_idx", partial(rule, F16, 64, 64, seq_idx=zero_indices(1, 256), normalize_qk=False)
    yield "in a pool", partial(rule, BF16, 64, 128, train=False, states=True, state_indices=ROW)
    for by_channel in False, True:
        yield f"K 256, {by_channel=}", partial(rule, BF16, 256, 256, by_channel)
        yield f"float32, K 128, {by_channel=}", partial(rule, F32, 128, 128, by_channel)
        yield f"float32, K 256, {by_channel=}", partial(rule, F32, 256, 64, by_channel)
    yield "widest step", partial(step, 256, 256, True)
