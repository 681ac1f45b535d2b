"""Grouped matrix products, and layers of experts."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import mixkern
from mixkern import GroupedTensor
from mixkern._core.accuracy import error_bound, relative_error
from mixkern._versions.packages import require
from mixkern.bench.case import Call, Case, Error, Peer, Setup, Work, with_backward
from mixkern.bench.checking import sampled, spread
from mixkern.bench.packed_weights import random_weight

SAMPLE_ROWS = 6


def zipf_sizes(groups: int, total: int) -> list[int]:
    """The r-th largest group has a share of 1/r, and an eighth of the groups are empty."""
    shares = [1 / rank for rank in range(1, groups - groups // 8 + 1)]
    sizes = [int(total * share / sum(shares)) for share in shares] + [0] * (groups // 8)
    sizes[0] += total - sum(sizes)
    order = torch.randperm(groups, device="cpu", generator=torch.Generator().manual_seed(0))
    return [sizes[i] for i in order.tolist()]


def _sample(sizes: list[int]) -> tuple[list[int], list[int]]:
    """Some rows, and the group of each."""
    rows, stops = spread(sum(sizes), SAMPLE_ROWS), list(itertools.accumulate(sizes))
    return rows, [sum(stop <= row for stop in stops) for row in rows]


def _exact_rows(x: Tensor, w: Tensor) -> Tensor:
    """Each row times a matrix of its own."""
    ones = torch.ones(len(x), dtype=torch.int32, device=x.device)
    return mixkern.grouped_matmul(x.double(), w.double(), ones, backend="reference")


def _pytorch_product(x: Tensor, w: Tensor, sizes: Tensor, less: str | None = None) -> Peer:
    stops = sizes.cumsum(0).int()
    return Peer("grouped_mm", lambda: F.grouped_mm(x, w.mT, offs=stops), less)


def plain(
    setup: Setup, E: int, rows: int, N: int, K: int, skewed: bool = False, backward: bool = False
) -> Work:
    x, w = setup.randn(E * rows, K), setup.randn(E, N, K)
    counts = zipf_sizes(E, E * rows) if skewed else [rows] * E
    sizes, even = (torch.tensor(c, device=setup.device) for c in (counts, [rows] * E))
    inputs, (picked, groups) = {"x": x, "w": w}, _sample(counts)
    timed = with_backward(inputs, x.new_empty(E * rows, N), backward)
    multiply = functools.partial(mixkern.grouped_matmul, x, w, backend=setup.backend)
    return Work(
        call=lambda: multiply(sizes),
        check=sampled(
            inputs, lambda out: out[picked], lambda x, w: _exact_rows(x[picked], w[groups])
        ),
        flops=(6 if backward else 2) * E * rows * N * K,
        peers=[_pytorch_product(x, w, sizes)],
        baseline=Peer("even sizes", timed(lambda: multiply(even))) if skewed else None,
        timed=timed,
    )


def quantized(
    setup: Setup, E: int, rows: int, N: int, K: int, fp8: bool, skewed: bool = False
) -> Work:
    """FP8 rows and weights, or plain rows and MXFP4 weights."""
    x, w = setup.randn(E * rows, K), setup.randn(E, N, K)
    counts = zipf_sizes(E, E * rows) if skewed else [rows] * E
    sizes, even = (torch.tensor(c, device=setup.device) for c in (counts, [rows] * E))
    make = mixkern.Float8BlockQuantizer if fp8 else mixkern.MXFP4Quantizer
    weights = GroupedTensor.create_and_quantize(w.unbind(), make(backend=setup.backend))
    by_row = mixkern.Float8BlockQuantizer(block_scaling_dim=1, backend=setup.backend)
    picked, groups = _sample(counts)

    def product(sizes: Tensor) -> Call:
        left = GroupedTensor.from_rows(x, sizes, by_row) if fp8 else x
        return lambda: mixkern.grouped_matmul(left, weights, sizes, backend=setup.backend)

    def check(call: Call) -> list[Error]:
        left = by_row(x[picked]).dequantize() if fp8 else x[picked]
        right = torch.stack([weights.quantized_tensors[e].dequantize() for e in groups])
        error = relative_error(call()[picked], _exact_rows(left, right))
        return [Error("output", error, error_bound(setup.dtype))]

    stored = E * N * (K // 2 + K // 32)
    return Work(
        call=product(sizes),
        check=check,
        flops=2 * E * rows * N * K if fp8 else None,
        bytes=None if fp8 else stored + x.nbytes + E * rows * N * x.element_size(),
        peers=[_pytorch_product(x, w, sizes, "not quantized")],
        baseline=Peer("even sizes", product(even)) if skewed else None,
    )


def _transformers_layer(weights: Mapping[str, Tensor], *routing: Tensor) -> Call:
    """transformers' own gpt-oss experts on its grouped path. It is imported at the first call."""

    @functools.cache
    def module() -> torch.nn.Module:
        require("transformers", "5.17")
        from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

        E, inner, D = weights["down_proj"].shape
        sizes = {"num_local_experts": E, "hidden_size": D, "intermediate_size": inner}
        config = GptOssConfig(**sizes, experts_implementation="grouped_mm")
        with torch.device("meta"):
            experts = GptOssExperts(config)
        for name, weight in weights.items():
            setattr(experts, name, weight)
        return experts

    return lambda: module()(*routing)


def gpt_oss(setup: Setup, T: int, E: int, k: int, D: int, mxfp4: bool, backward: bool) -> Work:
    hidden = setup.randn(T, D)
    logits, ids = torch.randn(T, E, device=setup.device).topk(k)
    shares = logits.softmax(1).to(setup.dtype)
    shapes = {
        "gate_up_proj": (E, D, 2 * D),
        "down_proj": (E, D, D),
        "gate_up_proj_bias": (E, 2 * D),
        "down_proj_bias": (E, D),
    }
    weights = {
        name: torch.nn.Parameter(setup.randn(*shape).mul_(D**-0.5), requires_grad=False)
        for name, shape in shapes.items()
    }
    up, down, b_up, b_down = weights.values()
    groups: list[Any] = []
    for w in (up, down) if mxfp4 else ():
        quantizer = mixkern.MXFP4Quantizer(backend=setup.backend)
        groups.append(GroupedTensor.create_and_quantize(w.mT.unbind(), quantizer))
        for member, values in zip(w, groups[-1].dequantize(setup.dtype), strict=True):
            member.copy_(values.T)  # exact, so the reference and transformers see the same
    inputs = {"hidden": hidden, "shares": shares, **weights}
    layer: Callable[..., Tensor] = functools.partial(
        mixkern.moe_experts, activation="gpt_oss", limit=7.0
    )
    ends = [0, T - 1]

    def call() -> Tensor:
        experts = groups or (up.mT, down.mT)
        return layer(hidden, ids, shares, *experts, b_up=b_up, b_down=b_down, backend=setup.backend)

    def exact(hidden: Tensor, shares: Tensor, **weights: Tensor) -> Tensor:
        used, renumbered = ids[ends].unique(return_inverse=True)
        up, down, b_up, b_down = (w[used].double() for w in weights.values())
        routing = hidden[ends].double(), renumbered, shares[ends]
        return layer(*routing, up.mT, down.mT, b_up=b_up, b_down=b_down, backend="reference")

    return Work(
        call=call,
        check=sampled(inputs, lambda out: out[ends], exact),
        flops=18 * T * k * D * D if backward else None,
        peers=[Peer("transformers", _transformers_layer(weights, hidden, ids, shares))],
        timed=with_backward(inputs, hidden, backward),
    )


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
