"""Grouped matrix products, and layers of experts."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import mixkern
from mixkern.bench.case import Case, Peer, Setup, Work, with_backward
from mixkern.bench.checking import sampled
from mixkern.bench.packed_weights import random_weight

SAMPLE_ROWS = 6


def swiglu(
    setup: Setup,
    T: int,
    E: int,
    k: int,
    D: int,
    inner: int,
    packing: str | None = None,
    backward: bool = False,
) -> Work:
    """Most models' experts, with plain weights or packed in this format."""
    hidden = setup.randn(T, D)
    logits, ids = torch.randn(T, E, device=setup.device).topk(k)
    shares = logits.softmax(1).to(setup.dtype)
    shapes = (E, 2 * inner, D), (E, D, inner)
    held: list[Any] = [
        random_weight(packing, s, setup.device) if packing else setup.randn(*s).mul_(s[2] ** -0.5)
        for s in shapes
    ]
    up, down = (w.dequantize(setup.dtype) if packing else w for w in held)
    values = [w.dequantize() if packing else w for w in held]
    inputs = {"hidden": hidden, "shares": shares, "up": values[0], "down": values[1]}
    layer = functools.partial(mixkern.moe_experts, hidden, ids, shares, backend=setup.backend)
    ends = [0, T - 1]

    def exact(hidden: Tensor, shares: Tensor, up: Tensor, down: Tensor) -> Tensor:
        used, renumbered = ids[ends].unique(return_inverse=True)
        routing = hidden[ends].double(), renumbered, shares[ends]
        weights = up[used].double(), down[used].double()
        return mixkern.moe_experts(*routing, *weights, backend="reference")

    def pytorch() -> Tensor:
        experts, order = ids.flatten().sort()
        every = torch.arange(E, device=setup.device)
        stops = torch.searchsorted(experts, every, right=True, out_int32=True)
        gate, linear = F.grouped_mm(hidden[order // k], up.mT, offs=stops).chunk(2, 1)
        rows = F.grouped_mm(F.silu(gate) * linear, down.mT, offs=stops)
        return (rows.index_select(0, order.argsort()).view(T, k, D) * shares[..., None]).sum(1)

    return Work(
        call=lambda: layer(*held),
        check=sampled(inputs, lambda out: out[ends], exact),
        flops=(18 if backward else 6) * T * k * D * inner,
        peers=[Peer("grouped_mm", pytorch, "not quantized" if packing else None)],
        baseline=Peer("expanded", lambda: layer(up, down)) if packing else None,
        timed=with_backward(inputs, hidden, backward),
    )


WIDE = {"E": 32, "rows": 1024, "N": 4096, "K": 4096}
NARROW = {"E": 8, "rows": 64, "N": 256, "K": 256}
LAYER = {"E": 32, "k": 4, "D": 2880}
SMALL_LAYER = {"E": 8, "D": 96}

PRODUCTS = [
    *Case("gmm-bf16", plain, WIDE, "even sizes", NARROW).and_backward(),
    *Case(
        "gmm-skewed", functools.partial(plain, skewed=True), WIDE, "Zipf sizes", NARROW
    ).and_backward(),
    Case(
        "gmm-fp8",
        functools.partial(quantized, fp8=True),
        WIDE,
        "x in blocks of 1 × 128, w of 128 × 128",
        NARROW,
    ),
    Case(
        "gmm-fp8-skewed",
        functools.partial(quantized, fp8=True, skewed=True),
        WIDE,
        "Zipf sizes",
        NARROW,
    ),
    Case(
        "gmm-mxfp4",
        functools.partial(quantized, fp8=False),
        WIDE | {"rows": 4},
        "MXFP4 weights",
        NARROW | {"rows": 4},
    ),
]
LAYERS = [
    Case(
        "moe-oss+bwd",
        functools.partial(gpt_oss, mxfp4=False, backward=True),
        {"T": 8192} | LAYER,
        "gpt-oss-20b's experts",
        SMALL_LAYER | {"T": 256},
    ),
    Case(
        "moe-oss-mxfp4",
        functools.partial(gpt_oss, mxfp4=True, backward=False),
        {"T": 16} | LAYER,
        "MXFP4 weights, which transformers has expanded",
        SMALL_LAYER,
    ),
    Case(
        "moe-fp8-prefill",
        functools.partial(swiglu, packing="block_fp8"),
        {"T": 8192, "E": 128, "k": 8, "D": 2048, "inner": 768},
        "SwiGLU experts in block FP8",
        {"T": 64, "E": 8, "k": 2, "D": 256, "inner": 128},
    ),
    *Case(
        "moe-fine",
        swiglu,
        {"T": 24576, "E": 128, "k": 8, "D": 1536, "inner": 256},
        "narrow SwiGLU experts",
        {"T": 128, "E": 16, "D": 96, "inner": 32},
    ).and_backward(),
]
