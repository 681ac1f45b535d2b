"""Calls that reach the projections' kernels, for tests/builds.py."""

import mixkern
from tests.ops.blanks import BF16, F16, F32, empty, labelled
from tests.ops.packed import packed


def project(rows, K, widths, extras, dtype=BF16, kind=None):
    weights = [
        packed(kind, N, K, device="cpu") if kind else empty(N, K, dtype=dtype) for N in widths
    ]
    N = widths[0] if "gate" in extras else sum(widths)
    mixkern.linear_step(
        empty(rows, K, dtype=dtype),
        weights,
        [None, *(empty(N, dtype=dtype) for N in widths[1:])] if "bias" in extras else None,
        norm_weight=empty(K, dtype=dtype) if "norm" in extras else None,
        activation="silu" if "gate" in extras else None,
        residual=empty(rows, N, dtype=dtype) if "residual" in extras else None,
        backend="triton",
    )


def once():
    return labelled(
        (project, 1, 2880, (4096, 512, 512), "norm bias"),
        (project, 32, 4096, (12288, 12288), "gate"),
        (project, 1, 4096, (64, 64), "norm gate", BF16, "nvfp4-divided"),
        (project, 64, 4096, (64,), "", BF16, "int4"),
    )


def every():
    layers = [
        (4096, (4096, 1024, 1024), "norm"),
        (12288, (4096,), "residual"),
        (1024, (3072, 3072), "norm gate bias"),
        (3072, (1024,), "residual"),
        (2880, (32,), ""),
    ]
    return once() + labelled(
        *((project, rows, *layer) for rows in (1, 4, 32) for layer in layers),
        (project, 1, 4096, (256, 64, 64), "norm", BF16, "block_fp8"),
        (project, 1, 12288, (64,), "residual", BF16, "nvfp4-halves"),
        (project, 1, 2880, (64,), "bias", F16, "mxfp4"),
        (project, 1, 7168, (64, 64), "gate", BF16, "int4"),
        (project, 1, 1024, (64, 8), "norm bias", F32, "fp8-rows"),
        (project, 1, 28672, (77, 1), "norm bias residual", F32),
        (project, 1, 37, (5, 5), "norm gate", F16),
        (project, 17, 40, (77, 1, 3, 9), "bias residual", F16),
    )
