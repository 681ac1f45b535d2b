import pytest
import torch

from mixkern import grouped_matmul
from tests.ops.moe.cases import check, check_layer, counts, layer, product
from tests.ops.packed import KINDS, packed
from tests.support import BACKENDS, DTYPES, needs_triton, randn


def check_product(kind, backend, sizes, N, K, **options):
    tensors = product(sizes, N, K, **options)
    check(tensors, backend, w=packed(kind, *tensors.pop("w").shape))


def check_experts(kind, backend, activation, limit=None, **sizes):
    tensors = layer(activation=activation, **sizes)
    weights = {name: packed(kind, *tensors.pop(name).shape) for name in ("w_up", "w_down")}
    check_layer(tensors, backend, activation=activation, limit=limit, **weights)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_grouped_matmul(kind, backend):
    check_product(kind, backend, (5, 0, 9), 144, 160)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_and_odd_sizes(dtype, backend):
    check_product("int4", backend, (5, 0, 9), 7, 34, dtype=dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["fp8-rows", "nvfp4-halves", "int4"])
def test_moe_experts(kind, backend):
    check_experts(kind, backend, "silu", T=9, D=96, inner=32)


@pytest.mark.gpu
@needs_triton
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "sizes",
    [(4, 0, 3, 5), (12, 30, 0, 1), (50, 33, 1), (90, 0, 140), (700, 0, 129, 1, 300)],
    ids=str,
)
def test_wide_products(sizes, kind):
    check_product(kind, "triton", sizes, 2000, 2208)


@pytest.mark.gpu
@needs_triton
@pytest.mark.parametrize(
    ("kind", "activation", "limit", "inner", "dtype"),
    [
        ("block_fp8", "silu", None, 768, torch.bfloat16),
        ("block_fp8-e8m0", "relu2", None, 1120, torch.bfloat16),
        ("fp8-rows", "gelu", None, 1120, torch.bfloat16),
        ("mxfp4", "gpt_oss", 7.0, 1120, torch.bfloat16),
        ("nvfp4-halves", "silu", 7.0, 1120, torch.bfloat16),
        ("int4", "silu", None, 1120, torch.float16),
    ],
)
@pytest.mark.parametrize("T", [5, 1500])
def test_wide_experts(T, kind, activation, limit, inner, dtype):
    check_experts(kind, "triton", activation, limit, T=T, D=2048, inner=inner, dtype=dtype)


def test_frozen_weights_keep_no_rows_for_the_backward_pass():
    x, kept = randn(3, 64).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        grouped_matmul(x, packed("int4", 2, 6, 64), counts(1, 2))
    assert kept and x.data_ptr() not in {t.data_ptr() for t in kept}


@pytest.mark.gpu
@needs_triton
@pytest.mark.parametrize("sizes", [(4, 0, 3, 5), (700, 0, 129, 1, 300)], ids=str)
@pytest.mark.parametrize("shift", [-100, 100])
def test_mxfp4_scales_far_from_one(shift, sizes):
    tensors = product(sizes, 2000, 2208)
    w = packed("mxfp4", *tensors.pop("w").shape)
    w = w._replace(scales=(w.scales.view(torch.uint8).int() + shift).byte())
    check(tensors | {"bias": tensors["bias"] * 0}, "triton", w=w, gradients=False)
