import math

import pytest
import torch

import mixkern
from mixkern.distributed import shard, unshard
from tests.distributed.support import bytes_received, check
from tests.ops.attention.cases import inputs, ints, kept_weights
from tests.ops.sparse.inputs import attention_inputs
from tests.support import DEVICE, needs_triton, randn

AXES = dict.fromkeys("qkv", 1)
SPARSE_AXES = dict.fromkeys(["q", "kv", "indices", "ranges", "kv_scale"], 0)
RULES = {
    "full": {},
    "causal": {"causal": True},
    "window": {"causal": True, "window": 5, "softcap": 2.0},
    "sides": {"window": (3, 11), "scale": 0.3},
    "bounds": {"causal": True, "kv_start": 9, "kv_end": 31, "q_offset": -4},
    "nothing": {"kv_start": 5, "kv_end": 5},
}
sizes = pytest.mark.parametrize("size", [2, 4])


def dense(group, lengths, dtype=torch.float32, **options):
    for Tq, Tk in lengths:
        tensors = inputs(Tq=Tq, Tk=Tk, D=16, dtype=dtype)
        check(group, "attention", tensors, AXES, [1, 2], return_lse=True, **options)


@sizes
@pytest.mark.parametrize("rule", RULES)
def test_rules_and_lengths(on_ranks, size, rule):
    on_ranks(size, dense, [(45, 45), (3, 50), (50, 3), (0, 9), (9, 0)], **RULES[rule])


def test_bfloat16(on_ranks):
    on_ranks(4, dense, [(90, 90)], torch.bfloat16, causal=True)


@pytest.mark.parametrize("backend", ["torch", "reference"])
def test_ranks_without_queries_send_the_keys_gradients(on_ranks, backend):
    on_ranks(4, dense, [(1, 20)], wrt=["k"], backend=backend, causal=True, window=3)


@needs_triton
def test_on_the_kernels(on_ranks):
    on_ranks(2, dense, [(3, 45)], torch.bfloat16, backend="triton", causal=True, window=5)


def padded(group):
    for shape in (2, 4, 37, 41), (41,), (2, 1, 37, 1):
        for offset in {}, {"q_offset": ints(0, 7)}:
            tensors = inputs(Tq=37, Tk=41, D=16, dtype=torch.float32)
            tensors["k"][0, :6] = tensors["v"][0, 30:] = math.nan
            tensors |= {"bias": randn(*shape), "kv_start": ints(6, -3), "kv_end": ints(30, 99)}
            check(group, "attention", tensors | offset, AXES, [1], causal=True, window=9)


@sizes
def test_a_padded_batch_with_a_bias(on_ranks, size):
    on_ranks(size, padded)


def dropout_masks(group):
    def sharded(*tensors):
        parts = [shard(x, group=group) for x in tensors]
        out = mixkern.distributed.attention(*parts, dropout=0.5, group=group)
        return unshard(out, group=group)

    masks = [kept_weights(sharded, B=1, Hq=2, Tq=32, Tk=256) for _ in range(2)]
    return torch.stack(masks).cpu(), torch.rand(1, device=DEVICE).item()


@sizes
def test_dropout_is_independent_on_ranks_that_are_seeded_alike(on_ranks, size):
    masks, next_draws = zip(*on_ranks(size, dropout_masks), strict=True)
    rows = masks[0].flatten(0, 3) * 2.0 - 1
    assert rows.mean().abs() < 0.03
    assert (rows @ rows.T / 256).triu(1).abs().max() < 0.4
    assert len(set(next_draws)) == 1  # their generators stay in step


def keys_received(group, **options):
    q, k, v = (shard(randn(1, 80, 1, 16), group=group) for _ in range(3))
    received = bytes_received(
        group, lambda: mixkern.distributed.attention(q, k, v, **options, group=group)
    )
    return received / (2 * 16 * 4)


def test_only_visible_keys_are_sent(on_ranks):
    # Pieces have 10 tokens. Nothing lies before rank 0's first, and rank 3's two are neighbours.
    assert on_ranks(4, keys_received, causal=True, window=4) == [3, 6, 6, 3]
    assert on_ranks(4, keys_received, causal=True) == [60, 50, 40, 30]


def sparse(group, dtype):
    for T, S in (21, 50), (2, 3), (5, 0):
        tensors = attention_inputs(T, S, 4, 32, 9, dtype)
        options = {"v_dim": 16, "return_lse": True, "return_target": True}
        check(group, "sparse_attention", tensors, SPARSE_AXES, [0, 0, 0], **options)


@sizes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sparse(on_ranks, size, dtype):
    on_ranks(size, sparse, dtype)


def sparse_fp8(group):
    tensors = attention_inputs(21, 50, 4, 32, 9, torch.bfloat16)
    tensors |= {"kv": tensors["kv"].to(torch.float8_e4m3fn), "kv_scale": randn(50, 2).sigmoid()}
    check(group, "sparse_attention", tensors, SPARSE_AXES, [0], wrt=["q", "sinks"])


def test_sparse_on_fp8_rows(on_ranks):
    on_ranks(4, sparse_fp8)
