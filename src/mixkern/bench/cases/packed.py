"""Grouped products with weights in the published formats."""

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


def _exact(w: PackedWeight, members: list[int]) -> Tensor:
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


CASES = [
    Case(
        f"packed-{format.replace('_', '-')}-{rows}",
        partial(grouped, format=format),
        {"E": 32, "rows": rows, "N": 4096, "K": 4096},
        "a grouped product",
        {"E": 4, "rows": min(rows, 32), "N": 256, "K": 256},
    )
    for rows in (4, 1024)
    for format in FORMATS
]
