"""Calling a quantizer, delayed scaling's state, and refusals."""

import pytest
import torch

import mixkern
from tests.ops.quant.cases import E5M2, MAIN, assert_same_bits, delayed, quiet_numpy, varied
from tests.support import BACKENDS, DEVICE

pytestmark = quiet_numpy


def filled(value):
    return torch.full((1, 16), value, dtype=torch.bfloat16, device=DEVICE)


@pytest.mark.parametrize("backend", ["reference", *BACKENDS])
def test_delayed_quantizer_keeps_a_running_amax(backend):
    quantizer = delayed(2.0, backend=backend)
    scale, amax = quantizer.scale, quantizer.amax
    results = [quantizer(filled(value)) for value in (-7, 3, torch.inf)]
    assert [q.amax.item() for q in results] == [7, 3, 0]
    assert (scale.item(), amax.item()) == (2, 7)
    quantizer.update_scale()
    assert (scale.item(), amax.item()) == (64, 0)
    assert (results[0].scale_inv.item(), quantizer(filled(1)).scale_inv.item()) == (1 / 2, 1 / 64)


@pytest.mark.parametrize("backend", ["reference", *BACKENDS])
def test_each_member_of_a_delayed_group_has_its_own_state(backend):
    quantizer = delayed(2.0, backend=backend)
    group = mixkern.GroupedTensor.create_and_quantize([filled(7), filled(1), filled(0)], quantizer)
    group.quantize([filled(3), filled(-14), filled(0)])
    assert (group.scale.tolist(), group.amax.tolist()) == ([2, 2, 2], [7, 14, 0])
    group.update_scale(margin=1)
    assert (group.scale.tolist(), group.amax.tolist()) == ([32, 16, 2], [0, 0, 0])
    assert group.dequantize()[0][0, 0] == 3
    group.quantize([filled(1)] * 3)
    assert group.scale_inv.tolist() == [1 / 32, 1 / 16, 1 / 2]
    assert (quantizer.scale.item(), quantizer.amax.item()) == (2, 0)


@pytest.mark.parametrize(
    ("options", "scales"),
    [
        ({}, [16, 16, 16, 16, 16]),
        ({"history_len": 2}, [16, 16, 64, 128, 64]),
        ({"history_len": 1}, [16, 64, 128, 128, 64]),
        ({"algo": "most_recent", "margin": 2}, [4, 16, 32, 32, 16]),
    ],
)
def test_history(options, scales):
    quantizer = delayed()
    for amax, scale in zip([28, 7, 3.5, 0, 7], scales, strict=True):
        quantizer.amax.fill_(amax)
        quantizer.update_scale(**options)
        assert quantizer.scale.item() == scale


def test_resizing_the_history_keeps_the_latest():
    quantizer = delayed(fp8_dtype=E5M2)
    for amax, length, scale in [(28, 4, 2048), (14, 8, 2048), (7, 2, 4096)]:
        quantizer.amax.fill_(amax)
        quantizer.update_scale(history_len=length)
        assert quantizer.scale.item() == scale


def test_updated_scales_are_correctly_rounded_and_finite():
    group = mixkern.GroupedTensor.make_grouped_tensor_with_shapes(99, [(1, 1)] * 99, delayed())
    amax = torch.cat([torch.rand(98), torch.tensor([1e-44])]).double()
    group.amax.copy_(amax)
    group.update_scale()
    expected = (torch.full_like(amax, 448) / amax).clamp(max=torch.finfo(torch.float32).max)
    assert torch.equal(group.scale.cpu(), expected.float())


def test_delayed_state_may_be_scalars():
    quantizer = mixkern.Float8Quantizer(torch.tensor(1.0), torch.tensor(0.0))
    quantizer(torch.full((2, 2), 7.0))
    quantizer.update_scale()
    assert quantizer.scale.shape == () and quantizer.scale == 64


def test_autocast_leaves_the_input_alone():
    x, quantizer = varied(5, 131), MAIN["current"]()
    with torch.autocast(DEVICE, torch.bfloat16):
        quantized = quantizer(x)
        assert quantized.dequantize().dtype == torch.float32
    assert_same_bits(quantized, quantizer(x))


@pytest.mark.compiles
def test_compiles_with_dynamic_shapes():
    def round_trip(x):
        return mixkern.NVFP4Quantizer()(x).dequantize(x.dtype)

    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in [(3, 32), (5, 48)]:
        x = varied(*shape, torch.bfloat16).requires_grad_()
        assert torch.equal(compiled(x), round_trip(x)) and not compiled(x).requires_grad


ONE = torch.ones(1)
PLAIN = mixkern.GroupedTensor.make_grouped_tensor_with_shapes(1, [(1, 1)])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mixkern.MXFP8Quantizer(torch.float16), TypeError, "fp8_dtype is"),
        (lambda: mixkern.MXFP8Quantizer(scale_rounding="even"), ValueError, "scale_rounding is"),
        (lambda: mixkern.MXFP4Quantizer(backend="cuda"), ValueError, "backend is"),
        (lambda: mixkern.NVFP4Quantizer(with_2d_quantization=1), TypeError, "with_2d"),
        (lambda: mixkern.Float8BlockQuantizer(block_scaling_dim=3), ValueError, "block_scaling"),
        (lambda: mixkern.Float8BlockQuantizer(amax_epsilon=-1), ValueError, "amax_epsilon is"),
        (lambda: mixkern.Float8BlockQuantizer(amax_epsilon=1e39), ValueError, "amax_epsilon is"),
        (lambda: mixkern.Float8Quantizer(1.0, ONE), TypeError, "scale is of type float"),
        (lambda: mixkern.Float8Quantizer(ONE * 0, ONE), ValueError, "scale is 0.0"),
        (lambda: mixkern.Float8Quantizer(ONE, torch.ones(2)), ValueError, "amax has shape"),
        (lambda: mixkern.Float8Quantizer(ONE, ONE), ValueError, "same tensor as scale"),
        (lambda: mixkern.Float8Quantizer(ONE, ONE.half()), TypeError, "amax has dtype"),
        (lambda: delayed()(torch.ones(2, 2, device="meta")), ValueError, "x is on meta"),
        (lambda: delayed().update_scale(algo="mean"), ValueError, "algo is"),
        (lambda: delayed().update_scale(history_len=0), ValueError, "history_len is 0"),
        (lambda: delayed().update_scale(margin=200), ValueError, "margin is 200"),
        (PLAIN.update_scale, ValueError, "needs a Float8Quantizer"),
        (lambda: mixkern.MXFP8Quantizer()(ONE), ValueError, r"x has shape \(1,\)"),
        (lambda: mixkern.MXFP8Quantizer()(ONE[None].int()), TypeError, "x has dtype"),
        (lambda: mixkern.MXFP4Quantizer()(ONE[None]), ValueError, "even number of columns"),
        (lambda: mixkern.MXFP8Quantizer()(ONE[None]).dequantize(int), TypeError, "dtype is"),
        (lambda: mixkern.MXFP8Quantizer(backend="triton")(ONE[None].double()), ValueError, "64"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
