"""The convolution and the norm around the Mamba-2 scan. Memory limits both."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

import mixkern
from mixkern.bench.case import (
    Case,
    Peer,
    Setup,
    Work,
    plain_copy,
    plain_pytorch,
    traffic,
    with_backward,
)
from mixkern.bench.checking import sampled, spans, spread

EPS = 1e-5


def conv(setup: Setup, b: int, T: int, C: int, W: int, backward: bool = False) -> Work:
    x, weight, bias = setup.randn(b, T, C), setup.randn(C, W) / W**0.5, setup.randn(C)
    inputs = {"x": x, "weight": weight, "bias": bias}
    windows = [(row, span) for row in spread(b, 2) for span in spans(T, 4, 136)]

    def exact(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        parts = []
        for row, span in windows:
            history = min(span.start, W - 1)
            part = x[None, row, span.start - history : span.stop].double()
            y = mixkern.causal_conv1d(
                part, weight.double(), bias.double(), activation="silu", backend="reference"
            )
            parts.append(y[0, history:])
        return torch.cat(parts)

    def eager() -> Tensor:
        return F.silu(F.conv1d(x.mT, weight[:, None], bias, padding=W - 1, groups=C)[..., :T]).mT

    def package() -> Tensor:
        from causal_conv1d import causal_conv1d_fn

        return causal_conv1d_fn(x.mT, weight, bias, activation="silu").mT

    peers = [Peer("eager", eager)]
    if setup.gpu:
        peers.append(Peer("causal-conv1d", package))
    moved = traffic(inputs, x, backward)
    return Work(
        call=lambda: mixkern.causal_conv1d(
            x, weight, bias, activation="silu", backend=setup.backend
        ),
        check=sampled(inputs, lambda y: torch.cat([y[window] for window in windows]), exact),
        bytes=moved,
        peers=peers,
        baseline=plain_copy(setup, moved),
        timed=with_backward(inputs, x, backward),
    )


def norm(setup: Setup, T: int, C: int, backward: bool = False) -> Work:
    x, weight, z = setup.randn(T, C), setup.randn(C), setup.randn(T, C)
    inputs = {"x": x, "weight": weight, "z": z}
    rows = spread(T, 256)

    def exact(x: Tensor, weight: Tensor, z: Tensor) -> Tensor:
        return mixkern.gated_rms_norm(
            x[rows].double(), weight.double(), z[rows].double(), eps=EPS, backend="reference"
        )

    def mamba() -> Tensor:
        from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn

        return rmsnorm_fn(x, weight, None, z=z, eps=EPS, norm_before_gate=False)

    peers = [plain_pytorch(setup, _plain_norm, x, weight, z)]
    if setup.gpu:
        peers.append(Peer("mamba-ssm", mamba))
    moved = traffic(inputs, x, backward)
    return Work(
        call=functools.partial(
            mixkern.gated_rms_norm, x, weight, z, eps=EPS, backend=setup.backend
        ),
        check=sampled(inputs, lambda y: y[rows], exact),
        bytes=moved,
        peers=peers,
        baseline=plain_copy(setup, moved),
        timed=with_backward(inputs, x, backward),
    )


def _plain_norm(x: Tensor, weight: Tensor, z: Tensor) -> Tensor:
    gated = x.float() * F.silu(z.float())
    return (gated * (gated.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight).to(x.dtype)


CASES = [
    *Case(
        "ssd-conv",
        conv,
        {"b": 4, "T": 8192, "C": 5376, "W": 4},
        "bias, silu",
        small={"b": 2, "T": 1024, "C": 1280},
    ).and_backward(),
    *Case(
        "ssd-norm",
        norm,
        {"T": 32768, "C": 5120},
        "with z",
        small={"T": 512},
    ).and_backward(),
]
