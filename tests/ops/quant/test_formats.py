"""The formats against values worked out apart from the reference."""

import pytest
import torch

import mixkern
from tests.ops.quant.cases import E5M2, MAIN, assert_same, delayed, quiet_numpy, varied
from tests.support import BACKENDS, DEVICE, misaligned

pytestmark = quiet_numpy
E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FLOAT32_MAX = torch.finfo(torch.float32).max


@pytest.fixture(params=["reference", *BACKENDS])
def backend(request):
    return request.param


def matrix(rows):
    """In float32 and unaligned, so that the tests share their kernels."""
    return misaligned(torch.as_tensor(rows, dtype=torch.float32).to(DEVICE))


def around_ties(steps):
    """Each value, each tie, and the floats either side of it, with the codes that they round to."""
    code = torch.arange(len(steps))
    tie, low = (steps[:-1] + steps[1:]) / 2, code[:-1]
    x = torch.cat([steps, tie, tie.nextafter(steps[:-1]), tie.nextafter(steps[1:])])
    return x, torch.cat([code, low + low % 2, low, low + 1]).byte()


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_fp8_encodes_every_value_and_tie(dtype, backend):
    steps = torch.arange(128).byte().view(dtype).float()
    x, codes = around_ties(steps[steps.isfinite()])
    x = torch.cat([x, x.max() * torch.tensor([1.01, 1.2, 1e30])])
    codes = torch.cat([codes, codes.max().expand(3)])
    quantized = delayed(1.0, fp8_dtype=dtype, backend=backend)(matrix(torch.stack([x, -x])))
    assert_same(quantized.data, torch.stack([codes, codes + 128]))


def test_fp4_encodes_every_value_and_tie(backend):
    x, codes = around_ties(E2M1)
    x = torch.cat([x, torch.tensor([6.5, 7.0, 7.99])])
    codes = torch.cat([codes, torch.tensor([7, 7, 7]).byte()])
    quantized = mixkern.MXFP4Quantizer(backend=backend)(matrix(torch.stack([x, -x])))
    codes = torch.stack([codes, codes + 8])
    assert quantized.scale_inv.tolist() == [[127], [127]]
    assert_same(quantized.data, codes[:, ::2] + 16 * codes[:, 1::2])


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_fp8_decodes_every_code(dtype, backend):
    x = torch.zeros(2, 128, dtype=torch.bfloat16, device=DEVICE)
    quantized = delayed(1.0, fp8_dtype=dtype, backend=backend)(x)
    codes = torch.arange(256).byte().view(2, 128)
    quantized.data.copy_(codes)
    assert_same(quantized.dequantize(torch.bfloat16), codes.view(dtype).bfloat16())


def test_mxfp4_decodes_every_code_at_every_scale(backend):
    x = torch.zeros(256, 32, dtype=torch.bfloat16, device=DEVICE)
    quantized = mixkern.MXFP4Quantizer(backend=backend)(x)
    quantized.data[:] = torch.arange(16) + 16 * torch.arange(15, -1, -1)
    quantized.scale_inv[:, 0] = torch.arange(256)
    values = torch.cat([E2M1, -E2M1]).double()
    row = torch.stack([values, values.flip(0)], 1).flatten()
    scales = torch.arange(256).byte().view(torch.float8_e8m0fnu).double()
    limit = torch.finfo(torch.bfloat16).max
    expected = (scales[:, None] * row).clamp(-limit, limit).bfloat16()
    assert_same(quantized.dequantize(torch.bfloat16), expected)


def test_nvfp4_decodes_every_scale(backend):
    quantized = mixkern.NVFP4Quantizer(backend=backend)(matrix(torch.full((32, 126), 2688.0)))
    quantized.scale_inv.copy_(torch.arange(256).view(32, 8))
    scales = quantized.scale_inv.cpu().view(E4M3).float()
    assert_same(quantized.dequantize()[:, ::16], 6 * (scales * 2688 * (1 / 2688)))


def test_mx_scale_bytes(backend):
    x = matrix([[448.0], [448.0001], [511.0], [512.0], [0.0], [448 * 2.0**-127], [FLOAT32_MAX]])
    up = mixkern.MXFP8Quantizer(backend=backend)(x)
    assert up.scale_inv.flatten().tolist() == [127, 128, 128, 128, 0, 0, 247]
    floor = mixkern.MXFP4Quantizer(backend=backend)(x.expand(-1, 2))
    assert floor.scale_inv.flatten().tolist() == [133, 133, 133, 134, 0, 6, 252]


def test_float_scales(backend):
    x = matrix([[3.0, -7.0], [0.0, 0.0], [1e-38, 0.0]])
    current = MAIN["current"](backend=backend)(x)
    assert (current.amax.item(), current.scale_inv.item()) == (7, 1 / 64)
    assert current.data[0].tolist() == [0x74, 0xFE]
    blocks = MAIN["block-1d"](backend=backend)(x * 1.5)
    assert blocks.scale_inv.flatten().tolist() == [1 / 32, 1, 2.0**-127]


def test_nvfp4_square_blocks_repeat_their_scale(backend):
    x = torch.zeros(18, 20)
    x[0, 0], x[15, 19], x[17, 3] = 2688, -12, 6
    quantized = MAIN["nvfp4-2d"](backend=backend)(matrix(x))
    assert quantized.scale_inv.tolist() == 16 * [[0x7E, 0x40]] + 2 * [[0x38, 0]]
    torch.testing.assert_close(quantized.dequantize().cpu(), x)


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_spoils_its_element_or_block_alone(name, poison):
    quantizer = MAIN[name](backend="torch")
    x = varied(32, 64).index_fill_(1, torch.tensor([35], device=DEVICE), 0)
    clean = quantizer(x).dequantize()
    x[17, 35] = poison
    quantized = quantizer(x)
    spoiled = {"mxfp8": (17, slice(32, 64)), "mxfp4": (17, slice(32, 64))}
    spoiled |= {"nvfp4": (17, slice(32, 48)), "nvfp4-2d": (slice(16, 32), slice(32, 48))}
    clean[spoiled.get(name, (17, 35))] = torch.nan
    assert_same(quantized.dequantize(), clean)
    assert quantized.data[17, 17 if "fp4" in name else 35] == (0 if name in spoiled else 0x7F)


@pytest.mark.parametrize("name", MAIN)
def test_zeros_stay_zeros_and_finite_values_stay_finite(name):
    quantizer = MAIN[name](backend="torch")
    x = torch.full((32, 64), 1e-3, device=DEVICE)
    x[:16, :32] = 0
    values = quantizer(x).dequantize()
    assert torch.equal(values == 0, x == 0) and values.isfinite().all()
    assert not quantizer(x * 0).dequantize().any()
    huge = quantizer(torch.full_like(x, -FLOAT32_MAX))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert huge.dequantize(dtype).isfinite().all()
    assert name == "delayed" or (huge.dequantize() < -0.7 * FLOAT32_MAX).all()


@pytest.mark.parametrize("name", [name for name in MAIN if name != "delayed"])
def test_round_trip_error(name):
    x = torch.randn(256, 256, device=DEVICE)
    error = (MAIN[name](backend="torch")(x).dequantize() - x).norm() / x.norm()
    assert error < (0.125 if "fp4" in name else 0.03)


@pytest.mark.parametrize("rounding", ["up", "floor"])
@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.float4_e2m1fn_x2])
def test_mx_agrees_with_torchao(dtype, rounding):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = varied(64, 256).cpu()
    options = {"scale_rounding": rounding, "backend": "torch"}
    fp8 = dtype in (E4M3, E5M2)
    ours = (mixkern.MXFP8Quantizer(dtype, **options) if fp8 else mixkern.MXFP4Quantizer(**options))(
        x
    )
    mode = mx.ScaleCalculationMode.RCEIL if rounding == "up" else mx.ScaleCalculationMode.FLOOR
    scales, data = mx.to_mx(x, dtype, 32, mode)
    assert_same(ours.scale_inv, scales.view(torch.uint8).view(64, 8))
    assert_same(ours.data, data.view(torch.uint8))
