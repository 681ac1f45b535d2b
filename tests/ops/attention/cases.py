"""Inputs and checks that attention's tests share."""

from itertools import accumulate

import pytest
import torch

from mixkern import attention, attention_varlen
from tests.support import DEVICE, assert_accurate, check_against_reference, deterministic, randn

BF16 = torch.bfloat16
HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
ON_HOPPER = [pytest.mark.gpu, pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")]


def inputs(B=2, Tq=70, Tk=90, Hq=4, Hkv=2, D=64, Dv=None, dtype=BF16):
    return {
        "q": randn(B, Tq, Hq, D, dtype=dtype),
        "k": randn(B, Tk, Hkv, D, dtype=dtype),
        "v": randn(B, Tk, Hkv, Dv or D, dtype=dtype),
        "sinks": randn(Hq),
    }


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def check(tensors, backend, **options):
    return check_against_reference(attention, tensors, backend, return_lse=True, **options)


def check_blind_rows(tensors, backend, blind, **options):
    """NaN in the queries and incoming gradients of the (B, Tq) `blind` rows changes nothing."""

    def outcome(tensors, seed, backend):
        leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
        out = attention(**leaves, **options, backend=backend)
        return out, *torch.autograd.grad(out, list(leaves.values()), seed.to(out.dtype))

    seed = randn(*tensors["q"].shape, dtype=BF16)
    want = outcome({name: x.double() for name, x in tensors.items()}, seed, "reference")
    q, seed = (x.masked_fill(blind[..., None, None], torch.nan) for x in (tensors["q"], seed))
    for i, got in enumerate(outcome(tensors | {"q": q}, seed, backend)):
        assert_accurate(got, want[i], BF16, gradient=i > 0, name=f"result {i}")


def check_padded_queries(backend, T, **sizes):
    """The first row's early queries see no key, nor do the second row's late ones."""
    start, end, i = ints(T // 3, 0), ints(T, T // 4), torch.arange(T, device=DEVICE)
    blind = (i < start[:, None]) | (i - T // 2 >= end[:, None])
    options = {"kv_start": start, "kv_end": end, "q_offset": 0, "softcap": 20.0}
    check_blind_rows(inputs(Tq=T, Tk=T, **sizes), backend, blind, window=(T // 2, 0), **options)


def packed(q_lengths, k_lengths, padding=0, **sizes):
    dense = inputs(B=1, Tq=sum(q_lengths) + padding, Tk=sum(k_lengths) + padding, **sizes)
    return {name: x if name == "sinks" else x[0] for name, x in dense.items()} | {
        "cu_seqlens_q": ints(0, *accumulate(q_lengths)),
        "cu_seqlens_k": ints(0, *accumulate(k_lengths)),
    }


def check_packed(tensors, backend, **options):
    return check_against_reference(attention_varlen, tensors, backend, return_lse=True, **options)


def seeded(function, seed=1):
    """`function`, with the same dropout mask at every call."""

    def call(*args, **options):
        torch.manual_seed(seed)
        return function(*args, **options)

    return call


def check_dropout(function, tensors, backend, dropout=0.3, **options):
    options |= {"dropout": dropout, "return_lse": True}
    return check_against_reference(seeded(function), tensors, backend, **options)


def kept_weights(function, B, Hq, Tq, Tk, **options):
    """A call's dropout mask, (B, Hq, Tq, Tk), read from its output over unit vectors."""
    q, k = torch.zeros(B, Tq, Hq, 1, device=DEVICE), torch.zeros(B, Tk, 1, 1, device=DEVICE)
    v = torch.eye(Tk, device=DEVICE)[None, :, None].expand(B, Tk, 1, Tk)
    return function(q, k, v, **options).transpose(1, 2) != 0


def check_repeats(tensors, **options):
    leaves = [x.requires_grad_() for x in tensors.values()]
    out = attention(**tensors, **options, backend="triton")
    seed = torch.randn_like(out)
    with deterministic():
        first, *others = (
            torch.autograd.grad(out, leaves, seed, retain_graph=True) for _ in range(3)
        )
    for grads in others:
        torch.testing.assert_close(grads, first, rtol=0, atol=0)
