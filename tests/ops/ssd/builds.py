"""Calls that reach this family's kernels, for tests/builds.py."""

from functools import partial

import torch

import mixkern

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ROWS = torch.zeros(1, dtype=torch.int32)
OFFSETS = torch.tensor([0, 64], dtype=torch.int32)


def empty(*shape, dtype=FP32):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def backward(*results):
    torch.autograd.backward(results, [out.detach() for out in results])


def scan(dtype, N, T=256, train=True, extras=False, **options):
    x, B = empty(1, T, 4, 64, dtype=dtype), empty(1, T, 1, N, dtype=dtype)
    options["D"] = empty(4, 64) if extras else empty(4)
    if extras:
        options |= {"z": x, "dt_bias": empty(4), "initial_states": empty(1, 4, 64, N)}
    y = mixkern.ssd(x, empty(1, T, 4, dtype=dtype), empty(4), B, B, **options, backend="triton")
    if train:
        backward(y)


def convolution(W, dtype=BF16):
    x, weight, state = empty(1, 64, 256, dtype=dtype), empty(256, W), empty(1, W - 1, 256)
    options = {"activation": "silu", "backend": "triton"}
    backward(mixkern.causal_conv1d(x, weight, **options))
    mixkern.causal_conv1d_step(state.detach(), x[:, 0], weight, **options)


def step(N):
    x, B = empty(1, 4, 64, dtype=BF16), empty(1, 1, N, dtype=BF16)
    state = empty(1, 4, 64, N).detach()
    mixkern.ssd_step(state, x, empty(1, 4), empty(4), B, B, state_indices=ROWS, backend="triton")


def norm(size, dtype=BF16):
    x = empty(64, size, dtype=dtype)
    backward(mixkern.gated_rms_norm(x, empty(size), x, backend="triton"))


def once():
    yield "packed scan", partial(scan, BF16, 128, extras=True, cu_seqlens=OFFSETS)
    yield "long scan in a pool", partial(scan, FP16, 64, 8192, False, True, state_indices=ROWS)
    yield "convolution", partial(convolution, 4)
    yield "step", partial(step, 128)
    yield "norm", partial(norm, 5120)


def every():
    yield from once()
    yield "scan with seq_idx", partial(scan, BF16, 64, seq_idx=torch.zeros(1, 256).long())
    yield "scan, float16, N 128", partial(scan, FP16, 128, extras=True)
    yield "scan, N 256", partial(scan, BF16, 256, extras=True)
    yield "scan, float32, N 128", partial(scan, FP32, 128, train=False, extras=True)
    yield "scan, float32, N 256", partial(scan, FP32, 256)
    yield "widest convolution", partial(convolution, 8, FP32)
    yield "widest step", partial(step, 256)
    for size in (128, 8192, 32768):
        yield f"norm of {size}", partial(norm, size, FP32)
