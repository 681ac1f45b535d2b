"""Products with weights in the published formats."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import mixkern
from mixkern import PackedWeight
from mixkern.bench.case import Case, Peer, Setup, Work, plain_copy
from mixkern.bench.checking import sampled, spread
from mixkern.bench.packed_weights import FORMATS, random_weight

FEW_ROWS = 16


def _exact(w: PackedWeight, members: list[int] | Tensor) -> Tensor:
    parts = (None if x is None else x.view(torch.uint8)[members].view(x.dtype) for x in w[1:4])
    return PackedWeight(w.format, *parts).dequantize(torch.float64, backend="reference")  # type: ignore[arg-type]


def _stored_bytes(w: PackedWeight) -> int:
    return sum(x.nbytes for x in w if isinstance(x, Tensor))


def grouped(setup: Setup, E: int, rows: int, N: int, K: int, *, format: str) -> Work:
    x, w = setup.randn(E * rows, K), random_weight(format, (E, N, K), setup.device)
    sizes, values = torch.full((E,), rows, device=setup.device), w.dequantize(setup.dtype)
    multiply = partial(mixkern.grouped_matmul, x, group_sizes=sizes, backend=setup.backend)
    picked, stops, few = spread(E * rows, 4), sizes.cumsum(0).int(), rows <= FEW_ROWS
    moved = _stored_bytes(w) + x.nbytes + E * rows * N * x.element_size()

    def exact(x: Tensor) -> Tensor:
        return (_exact(w, [row // rows for row in picked]) @ x[picked, :, None].double())[..., 0]

    return Work(
        call=partial(multiply, w),
        check=sampled({"x": x}, lambda out: out[picked], exact),
        flops=None if few else 2 * E * rows * N * K,
        bytes=moved if few else None,
        peers=[Peer("grouped_mm", lambda: F.grouped_mm(x, values.mT, offs=stops), "not quantized")],
        baseline=plain_copy(setup, moved) if few else Peer("expanded", partial(multiply, values)),
    )


def prefill(setup: Setup, T: int, E: int, k: int, D: int, inner: int, *, format: str) -> Work:
    hidden, ends = setup.randn(T, D), [0, T - 1]
    logits, ids = torch.randn(T, E, device=setup.device).topk(k)
    shares = logits.softmax(1).to(setup.dtype)
    weights = [random_weight(format, s, setup.device) for s in ((E, 2 * inner, D), (E, D, inner))]
    layer = partial(mixkern.moe_experts, hidden, ids, shares, backend=setup.backend)

    def exact(hidden: Tensor) -> Tensor:
        used, renumbered = ids[ends].unique(return_inverse=True)
        routing = hidden[ends].double(), renumbered, shares[ends]
        up, down = (_exact(w, used) for w in weights)
        return mixkern.moe_experts(*routing, up, down, backend="reference")

    return Work(
        call=partial(layer, *weights),
        check=sampled({"hidden": hidden}, lambda out: out[ends], exact),
        flops=6 * T * k * D * inner,
        baseline=Peer("expanded", partial(layer, *(w.dequantize(setup.dtype) for w in weights))),
    )


CASES = [
    *(
        Case(
            f"packed-{format.replace('_', '-')}-{rows}",
            partial(grouped, format=format),
            {"E": 32, "rows": rows, "N": 4096, "K": 4096},
            "a grouped product",
            {"E": 4, "rows": min(rows, 32), "N": 256, "K": 256},
        )
        for rows in (4, 1024)
        for format in FORMATS
    ),
    Case(
        "moe-fp8-prefill",
        partial(prefill, format="block_fp8"),
        {"T": 8192, "E": 128, "k": 8, "D": 2048, "inner": 768},
        "experts in block FP8",
        {"T": 64, "E": 8, "k": 2, "D": 256, "inner": 128},
    ),
]
