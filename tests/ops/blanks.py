"""Inputs that are never written, for calls that only compile."""

from functools import partial

import torch

from tests.support import deterministic

BF16, F16, F32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


def empty(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def backward(*results):
    torch.autograd.backward(results, [out.detach() for out in results])


def zero_indices(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def repeating(call, *args):
    with deterministic():
        call(*args)


def labelled(*calls):
    return [(f"{call.__name__}{tuple(args)}", partial(call, *args)) for call, *args in calls]
