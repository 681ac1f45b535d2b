"""Inputs for the tests of this family."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import mixkern
from tests.support import DEVICE, randn

EVERY_OPTION = ("D", "z", "dt_bias", "initial_states")
SOFT = {"dt_softplus": True}


def scan_inputs(b=2, T=70, H=4, P=16, G=2, N=32, dtype=torch.float32, extras=(), sequences=None):
    """Use with SOFT: the heads then forget over anything from one token to hundreds."""
    optional = {
        "D": lambda: randn(H),
        "z": lambda: randn(b, T, H, P, dtype=dtype),
        "dt_bias": lambda: randn(H) / 2,
        "initial_states": lambda: randn(b if sequences is None else sequences, H, P, N),
    }
    return {
        "x": randn(b, T, H, P, dtype=dtype),
        "dt": (randn(b, T, H) - 2).to(dtype),
        "A": -torch.logspace(-2, 1, H, device=DEVICE),
        "B": randn(b, T, G, N, dtype=dtype),
        "C": randn(b, T, G, N, dtype=dtype),
    } | {name: optional[name]() for name in extras}


def plain_scan(x, dt, A, B, C, D, z, dt_bias, initial_states, cu_seqlens=None, **_):
    """SOFT with every option, as plain PyTorch computes it in x's dtype."""
    A, D, dt_bias, initial = (v.to(x.dtype) for v in (A, D, dt_bias, initial_states))
    B, C = (v.repeat_interleave(x.shape[2] // v.shape[2], 2)[:, :, :, None] for v in (B, C))
    delta, y = F.softplus(dt + dt_bias)[..., None, None], torch.zeros_like(x)
    cuts = [0, x.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    states = list(initial.chunk(len(cuts) - 1))
    for i, (start, stop) in enumerate(itertools.pairwise(cuts)):
        for t in range(start, stop):
            added = delta[:, t] * x[:, t, :, :, None] * B[:, t]
            states[i] = (delta[:, t] * A[:, None, None]).exp() * states[i] + added
            y[:, t] = ((states[i] * C[:, t]).sum(-1) + D[:, None] * x[:, t]) * F.silu(z[:, t])
    return y, torch.cat(states).float()


def conv_inputs(b=2, T=21, C=48, W=4, dtype=torch.float32, sequences=None):
    return {
        "x": randn(b, T, C, dtype=dtype),
        "weight": randn(C, W),
        "bias": randn(C),
        "initial_states": randn(b if sequences is None else sequences, W - 1, C, dtype=dtype),
    }


def offsets(*lengths, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=DEVICE)


def run_ids(*rows):
    """seq_idx for rows of runs. Values recur, since only a change counts."""
    ids = [[i % 2 for i, length in enumerate(row) for _ in range(length)] for row in rows]
    return torch.tensor(ids, dtype=torch.int32, device=DEVICE)


def cut(inputs, tokens, only=False):
    """Some tokens of every input that has a T axis, and unless `only`, the other inputs."""
    timed = {name: inputs[name][:, tokens] for name in ("x", "dt", "B", "C", "z") if name in inputs}
    return timed if only else inputs | timed


class Layer(NamedTuple):
    """The scan or the convolution, with every option on."""

    call: Callable
    step: Callable
    inputs: Callable
    piece: int  # the tokens that a kernel takes together, at these sizes
    plain: Callable | None = None


SCAN = Layer(
    partial(mixkern.ssd, **SOFT),
    partial(mixkern.ssd_step, **SOFT),
    partial(scan_inputs, H=2, G=1, extras=EVERY_OPTION),
    128,
    plain_scan,
)
CONVOLUTION = Layer(
    partial(mixkern.causal_conv1d, activation="silu"),
    partial(mixkern.causal_conv1d_step, activation="silu"),
    conv_inputs,
    16,
)
LAYERS = [
    pytest.param(SCAN, id="scan", marks=pytest.mark.op("ssd")),
    pytest.param(CONVOLUTION, id="convolution", marks=pytest.mark.op("conv")),
]
