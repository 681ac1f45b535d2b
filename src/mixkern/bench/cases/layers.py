"""The rest of a decoder: norms, rotations, gates and the loss."""

from dataclasses import replace
from functools import partial
from typing import Any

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
from mixkern.bench.checking import sampled, spread


def _by_rows(
    setup: Setup, operation: Any, plain: Any, inputs: dict[str, Tensor], backward: bool
) -> Work:
    """For an operation that memory limits, whose result has its first input's shape."""
    first = next(iter(inputs.values()))
    rows, moved = spread(len(first), 64), traffic(inputs, first, backward)

    def exact(**given: Tensor) -> Tensor:
        sample = [(x[rows] if x.ndim > 1 else x).double() for x in given.values()]
        return operation(*sample, backend="reference")

    return Work(
        call=partial(operation, *inputs.values(), backend=setup.backend),
        check=sampled(inputs, lambda y: y[rows], exact),
        bytes=moved,
        peers=[plain_pytorch(setup, plain, *inputs.values())],
        baseline=plain_copy(setup, moved),
        timed=with_backward(inputs, first, backward),
    )


def norm(setup: Setup, T: int, D: int, backward: bool = False) -> Work:
    inputs = {"x": setup.randn(T, D), "weight": setup.randn(D)}
    return _by_rows(setup, mixkern.rms_norm, _plain_norm, inputs, backward)


def _plain_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def gate(setup: Setup, T: int, width: int, backward: bool = False) -> Work:
    inputs = {"gate": setup.randn(T, width), "up": setup.randn(T, width)}
    return _by_rows(setup, mixkern.glu, _plain_gate, inputs, backward)


def _plain_gate(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def rotation(setup: Setup, T: int, Hq: int, Hkv: int, D: int, backward: bool = False) -> Work:
    q, k, angles = setup.randn(T, Hq, D), setup.randn(T, Hkv, D), 3 * setup.randn(T, D // 2)
    cos, sin, rows = angles.cos(), angles.sin(), spread(T, 64)
    inputs = {"q": q.requires_grad_(backward), "k": k.requires_grad_(backward)}
    seeds = torch.randn_like(q), torch.randn_like(k)

    def exact(q: Tensor, k: Tensor) -> Tensor:
        sample = (x[rows].double() for x in (q, k, cos, sin))
        return torch.cat(mixkern.rotary(*sample, backend="reference"), 1)

    def both_ways(call: Any) -> Any:
        return lambda: torch.autograd.grad(call(), (q, k), seeds)

    moved = (1 + backward) * 2 * (q.nbytes + k.nbytes + cos.nbytes)
    return Work(
        call=partial(mixkern.rotary, q, k, cos, sin, backend=setup.backend),
        check=sampled(inputs, lambda out: torch.cat([x[rows] for x in out], 1), exact),
        bytes=moved,
        peers=[plain_pytorch(setup, _plain_rotation, q, k, cos, sin)],
        baseline=plain_copy(setup, moved),
        timed=both_ways if backward else lambda call: call,
    )


def _plain_rotation(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    cos, sin, halves = cos[:, None], sin[:, None], (q.chunk(2, -1), k.chunk(2, -1))
    return tuple(torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves)


def loss(setup: Setup, T: int, D: int, V: int) -> Work:
    hidden, weight = setup.randn(T, D), setup.randn(V, D) / D**0.5
    inputs, labels = (
        {"hidden": hidden, "weight": weight},
        torch.randint_like(hidden[:, 0].long(), V),
    )

    def exact(hidden: Tensor, weight: Tensor) -> Tensor:
        """Every token: a sample cannot be told from a mean."""
        wide = hidden.double(), weight.double()
        parts = [
            mixkern.linear_cross_entropy(x, wide[1], y, reduction="sum", backend="reference")
            for x, y in zip(wide[0].split(1024), labels.split(1024), strict=True)
        ]
        return torch.stack(parts).sum() / T

    def eager() -> Tensor:
        return F.cross_entropy(F.linear(hidden, weight).float(), labels)

    def liger() -> Tensor:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        return LigerFusedLinearCrossEntropyLoss()(weight, hidden, labels)

    leaves = [x.requires_grad_() for x in inputs.values()]
    return Work(
        call=partial(mixkern.linear_cross_entropy, hidden, weight, labels, backend=setup.backend),
        check=sampled(inputs, lambda out: out, exact),
        flops=6 * T * D * V,
        peers=[Peer("eager", eager), *([Peer("Liger", liger)] if setup.gpu else [])],
        timed=lambda call: lambda: torch.autograd.grad(call(), leaves),
    )


def _and_backward(case: Case) -> tuple[Case, Case]:
    """Autograd alone would take longer than these kernels."""
    forward, both = case.and_backward()
    return forward, replace(both, graph=True, about=f"{case.about}, in a CUDA graph")


_FEW = {"T": 256}

CASES = [
    *_and_backward(Case("rms-norm", norm, {"T": 8192, "D": 4096}, "with a weight", small=_FEW)),
    *_and_backward(
        Case("rotary", rotation, {"T": 8192, "Hq": 32, "Hkv": 8, "D": 128}, "halves", small=_FEW)
    ),
    *_and_backward(Case("glu", gate, {"T": 8192, "width": 12288}, "silu", small={"T": 128})),
    Case(
        "loss+bwd",
        loss,
        {"T": 8192, "D": 4096, "V": 128256},
        "the head's product and its cross-entropy",
        small={"T": 256, "D": 256, "V": 4096},
    ),
]
