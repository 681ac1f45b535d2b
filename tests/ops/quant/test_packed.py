import pytest
import torch

import mixkern
from mixkern import PackedWeight
from tests.ops.packed import FP8, KINDS, packed
from tests.support import BACKENDS, DEVICE, assert_accurate, randn


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, device=DEVICE).to(dtype)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
def test_values_worked_out_by_hand(backend):
    def values(*fields):
        return PackedWeight(*fields).dequantize(backend=backend).tolist()

    word, half = tensor([[0x0F98_7210]], torch.int32), tensor([[0.5]])
    assert values("int4", word, half) == [[-4, -3.5, -3, -0.5, 0, 0.5, 3.5, -4]]
    pairs, twos = tensor([[0x71], [0x9F]], torch.uint8), tensor([[2.0], [2.0]], FP8)
    assert values("nvfp4", pairs, twos, tensor([4.0, 1.0])) == [[4, 48], [-12, -1]]
    assert values("nvfp4", pairs, twos, tensor([4.0]), True) == [[0.25, 3], [-3, -0.25]]
    assert values("mxfp4", pairs, tensor([[128], [126]], torch.uint8)) == [[1, 12], [-3, -0.25]]
    assert values("fp8", twos, None, tensor([3.0, 5.0])) == [[6], [10]]
    assert values("block_fp8", twos, half) == [[1], [1]]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_dequantize(kind, backend):
    for shape in (2, 130, 168), (6, 168), (0, 168), (6, 0):
        w = packed(kind, *shape)
        assert w.shape == shape
        exact = w.dequantize(torch.float64, backend="reference")
        torch.testing.assert_close(w.dequantize(backend=backend), exact.float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_torch_backend_takes_a_tall_matrix_in_bands(kind):
    w = packed(kind, 300, 8192)
    assert_accurate(w.dequantize(backend="torch"), w.dequantize(backend="reference"), torch.float32)


def test_a_quantizers_own_result_reads_the_same():
    q = mixkern.NVFP4Quantizer()(randn(8, 64))
    w = PackedWeight("nvfp4", q.data, q.scale_inv, q.amax / 2688)
    assert_accurate(w.dequantize(), q.dequantize(), torch.float32)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("int4", lambda w: {"format": "int3"}, "weight.format is 'int3'"),
        ("int4", lambda w: {"codes": w.codes.float()}, "weight.codes has dtype"),
        ("int4", lambda w: {"codes": w.codes[0]}, r"weight has shape \(64,\)"),
        ("int4", lambda w: {"codes": w.codes[0, 0]}, r"weight.codes has shape \(\)"),
        ("int4", lambda w: {"scales": None}, "weight.scales is None"),
        ("int4", lambda w: {"scales": w.scales[1:]}, r"scales has shape \(5, 2\); it needs \(6, 2"),
        ("int4", lambda w: {"factors": w.scales}, "weight.factors is given"),
        ("int4", lambda w: {"divide": True}, "has no factors"),
        ("mxfp4", lambda w: {"scales": w.scales.float()}, "weight.scales has dtype"),
        ("fp8-rows", lambda w: {"factors": w.factors[:4]}, "P divides 6"),
        ("fp8-rows", lambda w: {"factors": w.factors[:, None]}, "P divides 6"),
        ("fp8-rows", lambda w: {"codes": w.codes[:, ::2]}, "contiguous"),
    ],
)
def test_a_wrong_field_is_named(kind, change, message):
    w = packed(kind, 6, 64)
    with pytest.raises(ValueError, match=message):
        w._replace(**change(w)).dequantize()
