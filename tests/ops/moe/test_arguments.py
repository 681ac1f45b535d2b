import pytest
import torch

from mixkern import GroupedTensor, MXFP8Quantizer, grouped_matmul, moe_experts
from mixkern.ops.moe import op
from mixkern.ops.moe.inputs import Product
from mixkern.ops.quant.operands import Operand
from tests.ops.moe.cases import counts, group, layer, product
from tests.support import DEVICE, assert_accurate, needs_triton, randn

BF16 = torch.bfloat16
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="sizes are not read on a GPU")


def ragged():
    return GroupedTensor.create_and_quantize([randn(48, 80), randn(47, 80)], None)


def columnwise_only():
    quantizer = MXFP8Quantizer(rowwise=False, columnwise=True, backend="torch")
    return GroupedTensor.create_and_quantize(randn(2, 48, 80), quantizer)


def of_rows(*sizes):
    return GroupedTensor.from_rows(randn(10, 80, dtype=BF16), counts(*sizes))


@pytest.mark.parametrize(
    ("name", "make", "error", "message"),
    [
        ("x", lambda: [1.0], TypeError, "x is of type list"),
        ("x", lambda: randn(2, 5, 80), ValueError, r"x has shape \(2, 5, 80\)"),
        ("x", ragged, ValueError, "made by from_rows"),
        ("x", lambda: of_rows(5, 1, 1), ValueError, "w has shape .*E=3"),
        ("w", lambda: randn(2, 48, 80), TypeError, "w has dtype torch.float32"),
        ("w", lambda: group(randn(2, 48, 64), "mxfp4"), ValueError, "w has shape .*K=80"),
        ("w", ragged, ValueError, "all of one shape"),
        ("w", columnwise_only, ValueError, "rowwise=True"),
        ("w", lambda: of_rows(5, 5), ValueError, "w was made by from_rows"),
        ("group_sizes", lambda: [5, 2], TypeError, "group_sizes is of type list"),
        ("group_sizes", lambda: counts(5, 1, 1), ValueError, "group_sizes has shape .*E=2"),
        ("bias", lambda: randn(48), ValueError, "bias has shape"),
        ("backend", lambda: "cuda", ValueError, "backend is 'cuda'"),
        pytest.param("group_sizes", lambda: counts(5, 6), ValueError, "at most 10", marks=on_cpu),
        pytest.param("group_sizes", lambda: counts(5, -1), ValueError, "at least 0", marks=on_cpu),
        pytest.param("x", lambda: of_rows(2, 5), ValueError, "x was made with", marks=on_cpu),
    ],
)
def test_bad_products(name, make, error, message):
    with pytest.raises(error, match=message):
        grouped_matmul(**product((5, 2)) | {name: make()})


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: {"activation": "mish"}, ValueError, "activation is 'mish'"),
        (lambda: {"activation": "relu2"}, ValueError, "w_up has 96 rows an expert; it needs 48"),
        (lambda: {"activation": "relu2", "limit": 7}, ValueError, "limit is 7.0"),
        (lambda: {"limit": -1}, ValueError, "limit is -1"),
        (lambda: {"limit": "7"}, TypeError, "limit is '7'"),
        (lambda: {"expert_ids": randn(37, 2)}, TypeError, "expert_ids has dtype"),
        (lambda: {"expert_weights": randn(37, 3)}, ValueError, "expert_weights has shape"),
        (lambda: {"w_down": randn(4, 48, 80, dtype=BF16)}, ValueError, "w_down has shape"),
        (lambda: {"b_up": randn(4, 48)}, ValueError, "b_up has shape"),
        (lambda: {"fp8": 1}, TypeError, "fp8 is 1"),
        (
            lambda: {"fp8": True, "w_up": group(randn(4, 96, 80), "mxfp8")},
            ValueError,
            "unquantized",
        ),
    ],
)
def test_bad_layers(make, error, message):
    with pytest.raises(error, match=message):
        moe_experts(**layer() | make())


def test_too_many_rows():
    tensors = product((5, 2))
    with pytest.raises(ValueError, match="at most 1073741824"):
        grouped_matmul(**tensors | {"x": tensors["x"][:1].expand(2**30 + 1, 80)})


@needs_triton
def test_too_many_groups_for_the_kernels():
    with pytest.raises(ValueError, match="E is 4097; the kernels take at most 4096"):
        grouped_matmul(**product((0,) * 4097, 2, 2), backend="triton")


@needs_triton
@pytest.mark.parametrize("sizes", [(-7, 4, 2**31 - 1), (2**31 - 1,) * 3])
def test_sizes_that_cannot_be_checked_are_cut_down_to_what_fits(sizes):
    x, w, _, bias = product((3, 3, 4), spare=0).values()
    call = Product(counts(*sizes), Operand(x), Operand(w))
    out = op.multiply((), call, "triton", call, bias, BF16)
    fitting = counts(0, 4, 6) if sizes[0] < 0 else counts(10, 0, 0)
    assert_accurate(out, grouped_matmul(x, w, fitting, bias=bias, backend="reference"), BF16)
