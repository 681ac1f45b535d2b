"""Inputs for the tests of this family."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import mixkern
from mixkern._core.accuracy import BOUND_16, DELTA_RULE_BOUND_16
from tests.support import DEVICE, check_against_reference, randn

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


def rule_inputs(
    b=2, T=70, Hk=1, Hv=2, K=16, V=32, dtype=torch.float32, channels=False, sequences=None
):
    """Keys are about 0.8 long, and so stable without the norm. The first head hardly forgets."""
    rates = torch.logspace(-2.5, 0, Hv, device=DEVICE)
    g = -F.softplus(randn(b, T, Hv, K if channels else 1)) * rates[:, None]
    return {
        "q": randn(b, T, Hk, K, dtype=dtype),
        "k": (F.normalize(randn(b, T, Hk, K), dim=-1) * (0.8 + randn(b, T, Hk, 1) / 20)).to(dtype),
        "v": randn(b, T, Hv, V, dtype=dtype),
        "g": g if channels else g[..., 0],
        "beta": 2 * randn(b, T, Hv).sigmoid(),
        "initial_states": randn(b if sequences is None else sequences, Hv, K, V),
    }


def offsets(*lengths, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=DEVICE)


def run_ids(*rows):
    """seq_idx for rows of runs. Values recur, since only a change counts."""
    ids = [[i % 2 for i, length in enumerate(row) for _ in range(length)] for row in rows]
    return torch.tensor(ids, dtype=torch.int32, device=DEVICE)


TIMED = ("x", "dt", "B", "C", "z", "q", "k", "v", "g", "beta")


def cut(inputs, tokens, only=False):
    """Some tokens of every input that has a T axis, and unless `only`, the other inputs."""
    timed = {name: inputs[name][:, tokens] for name in TIMED if name in inputs}
    return timed if only else inputs | timed


class Layer(NamedTuple):
    """A layer with a state, with every option on. Its output is like its input x."""

    call: Callable
    step: Callable
    inputs: Callable
    piece: int  # the tokens that a kernel takes together, at these sizes
    plain: Callable | None = None
    bound_16: float = BOUND_16

    def check(self, inputs, backend, **options):
        options |= {"plain": self.plain, "bound_16": self.bound_16}
        return check_against_reference(self.call, inputs, backend, **options)


def _rule_layer(channels):
    def with_x_for_v(function):
        return lambda *state, x, **rest: function(*state, v=x, normalize_qk=True, **rest)

    def inputs(*sizes, **more):
        made = rule_inputs(*sizes, channels=channels, **more)
        return {"x": made.pop("v")} | made

    call, step = map(with_x_for_v, (mixkern.delta_rule, mixkern.delta_rule_step))
    return Layer(call, step, inputs, 64, bound_16=DELTA_RULE_BOUND_16)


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
GDN, KDA = _rule_layer(channels=False), _rule_layer(channels=True)
LAYERS = [
    pytest.param(SCAN, id="scan", marks=pytest.mark.op("ssd")),
    pytest.param(CONVOLUTION, id="convolution", marks=pytest.mark.op("conv")),
    pytest.param(GDN, id="gdn", marks=pytest.mark.op("delta_rule")),
    pytest.param(KDA, id="kda", marks=[pytest.mark.op("delta_rule"), pytest.mark.slow]),
]
