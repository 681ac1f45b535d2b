"""The recipes under test, and inputs that strain them."""

import functools

import pytest
import torch

import mixkern
from tests.support import DEVICE

E5M2 = torch.float8_e5m2
# The interpreter computes with NumPy, which warns of every overflow and NaN.
quiet_numpy = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


def delayed(scale=37.5, device=DEVICE, **options):
    scale, amax = torch.full((1,), scale, device=device), torch.zeros(1, device=device)
    return mixkern.Float8Quantizer(scale, amax, **options)


current = mixkern.Float8CurrentScalingQuantizer
block = mixkern.Float8BlockQuantizer

# One for each shape of kernel.
MAIN = {
    "delayed": delayed,
    "current": current,
    "block-1d": functools.partial(block, block_scaling_dim=1),
    "block-2d": block,
    "mxfp8": mixkern.MXFP8Quantizer,
    "mxfp4": mixkern.MXFP4Quantizer,
    "nvfp4": mixkern.NVFP4Quantizer,
    "nvfp4-2d": functools.partial(mixkern.NVFP4Quantizer, with_2d_quantization=True),
}
RECIPES = MAIN | {
    "delayed-e5m2": functools.partial(delayed, fp8_dtype=E5M2),
    "current-pow2-epsilon": functools.partial(current, force_pow_2_scales=True, amax_epsilon=0.3),
    "block-1d-exact": functools.partial(block, block_scaling_dim=1, force_pow_2_scales=False),
    "block-2d-epsilon": functools.partial(block, force_pow_2_scales=False, amax_epsilon=1e-3),
    "mxfp8-floor": functools.partial(mixkern.MXFP8Quantizer, scale_rounding="floor"),
    "mxfp8-e5m2": functools.partial(mixkern.MXFP8Quantizer, E5M2),
    "mxfp4-up": functools.partial(mixkern.MXFP4Quantizer, scale_rounding="up"),
}


def varied(rows, columns, dtype=torch.float32):
    """Values whose size changes from one run of 16 to the next, with zeros of both signs."""
    sizes = torch.exp2(torch.randint(-9, 6, (rows, columns // 16 + 1)).float())
    x = torch.randn(rows, columns) * sizes.repeat_interleave(16, 1)[:, :columns]
    return (x * (torch.rand(rows, columns) > 0.05)).to(DEVICE, dtype)


def assert_same(out, expected, name="values"):
    """Equal bit for bit, but for the bits of a NaN."""
    assert (out.shape, out.dtype) == (expected.shape, expected.dtype), name
    out, expected = out.cpu(), expected.cpu()
    same = out == expected
    if out.is_floating_point():
        same = same & (out.signbit() == expected.signbit()) | out.isnan() & expected.isnan()
    assert same.all(), (
        f"{name} differ at {(~same).nonzero()[:4].tolist()} ({int((~same).sum())} in all): "
        f"{out[~same][:4].tolist()} for {expected[~same][:4].tolist()}"
    )


def assert_same_bits(out, expected):
    """Compare two QuantizedTensors, or two GroupedTensors."""
    assert (out.amax is None) == (expected.amax is None)
    if expected.amax is not None:
        assert_same(out.amax, expected.amax, "amaxes")
    assert_same(out.scale_inv, expected.scale_inv, "scales")
    assert_same(out.data, expected.data, "payloads")


def check_group(make, backend, tensors):
    """Quantize a group, and hold each member to the reference's result for it alone."""
    group = mixkern.GroupedTensor.create_and_quantize(tensors, make(backend=backend))
    expected = [make(backend="reference")(x) for x in tensors]
    for member, want in zip(group.quantized_tensors, expected, strict=True):
        assert_same_bits(member, want)
    return group, expected
