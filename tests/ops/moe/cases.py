"""Inputs that the tests share. Few shapes, because each kind of shape is another build."""

import torch

import mixkern
from tests.support import DEVICE, check_against_reference, randn

FORMATS = {
    "delayed": lambda: mixkern.Float8Quantizer(
        torch.full((1,), 8.0, device=DEVICE), torch.zeros(1, device=DEVICE)
    ),
    "current-e5m2": lambda: mixkern.Float8CurrentScalingQuantizer(torch.float8_e5m2),
    "block-1d": lambda: mixkern.Float8BlockQuantizer(block_scaling_dim=1, force_pow_2_scales=False),
    "block-2d": mixkern.Float8BlockQuantizer,
    "mxfp8": mixkern.MXFP8Quantizer,
    "mxfp4": mixkern.MXFP4Quantizer,
    "nvfp4": mixkern.NVFP4Quantizer,
}


def quantizer(format):
    """On the torch backend: the quantizing kernels have tests of their own, and take time."""
    made = FORMATS[format]()
    made.backend = "torch"
    return made


def uneven(*shape, dtype=torch.bfloat16):
    """Magnitudes that change along every axis, so that a scale read from the wrong place shows."""
    x = randn(*shape)
    for axis, run in zip((-1, -2, -3), (16, 32, 1), strict=True):
        if x.ndim >= -axis:
            gains = torch.rand(shape[axis] // run + 1).mul(3).exp2().repeat_interleave(run)
            x *= gains[: shape[axis]].view(-1, *[1] * (-axis - 1)).to(DEVICE) / 4
    return x.to(dtype)


def group(w, format):
    return mixkern.GroupedTensor.create_and_quantize(w, quantizer(format))


def counts(*sizes):
    return torch.tensor(sizes, dtype=torch.int32, device=DEVICE)


def product(sizes, N=48, K=80, spare=3, dtype=torch.bfloat16):
    """Arguments of `grouped_matmul`, with `spare` rows of NaN past the last group."""
    x = randn(sum(sizes) + spare, K, dtype=dtype)
    x[sum(sizes) :] = torch.nan
    w = randn(len(sizes), N, K, dtype=dtype)
    return {"x": x, "w": w, "group_sizes": counts(*sizes), "bias": randn(len(sizes), N)}


def layer(T=37, k=2, E=4, D=80, inner=48, activation="swiglu", dtype=torch.bfloat16):
    """Arguments of `moe_experts`. Some ids are out of range, and expert 1 gets no token."""
    width = inner if activation == "relu2" else 2 * inner
    ids = torch.randint(-1, E + 1, (T, k))
    return {
        "hidden": randn(T, D, dtype=dtype),
        "expert_ids": ids.masked_fill(ids == 1, 0).to(DEVICE),
        "expert_weights": randn(T, k),
        "w_up": (randn(E, width, D) * D**-0.5).to(dtype),
        "w_down": (randn(E, D, inner) * inner**-0.5).to(dtype),
        "b_up": randn(E, width) / 4,
        "b_down": randn(E, D) / 4,
    }


def check(tensors, backend, **options):
    return check_against_reference(mixkern.grouped_matmul, tensors, backend, **options)


def check_layer(tensors, backend, format=None, **options):
    """With a format, the weights are quantized first."""
    if format:
        tensors = tensors.copy()
        options |= {name: group(tensors.pop(name), format) for name in ("w_up", "w_down")}
    return check_against_reference(mixkern.moe_experts, tensors, backend, **options)
