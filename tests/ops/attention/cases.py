"""Inputs and checks that attention's tests share."""

import contextlib
from itertools import accumulate

import torch

from mixkern import attention, attention_varlen
from tests.support import DEVICE, check_against_reference, randn

BF16 = torch.bfloat16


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


def packed(q_lengths, k_lengths, padding=0, **sizes):
    dense = inputs(B=1, Tq=sum(q_lengths) + padding, Tk=sum(k_lengths) + padding, **sizes)
    return {name: x if name == "sinks" else x[0] for name, x in dense.items()} | {
        "cu_seqlens_q": ints(0, *accumulate(q_lengths)),
        "cu_seqlens_k": ints(0, *accumulate(k_lengths)),
    }


def check_packed(tensors, backend, **options):
    return check_against_reference(attention_varlen, tensors, backend, return_lse=True, **options)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)  # cuBLAS would raise in the reference
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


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
