"""Inputs and checks that attention's tests share."""

import torch

from mixkern import attention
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
