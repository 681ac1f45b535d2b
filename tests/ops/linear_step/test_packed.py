import pytest
import torch

from mixkern import linear_step, packed_linear
from tests.ops.packed import KINDS, packed
from tests.support import (
    BACKENDS,
    DEVICE,
    DTYPES,
    assert_accurate,
    check_against_reference,
    needs_triton,
    randn,
    transposed,
)

BF16 = torch.bfloat16


def check(kind, backend, rows, N, K, dtype=BF16):
    tensors = {"x": randn(*rows, K, dtype=dtype), "bias": randn(N)}
    check_against_reference(packed_linear, tensors, backend, weight=packed(kind, N, K))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [(1, 1), (2, 3), (600,)], ids=str)
def test_packed_linear(rows, kind, backend):
    check(kind, backend, rows, 130, 160)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_and_odd_sizes(dtype, backend):
    for rows, N, K in ((), 7, 34), ((), 7, 64), ((3,), 7, 34), ((0,), 7, 34), ((3,), 0, 34):
        check("int4", backend, rows, N, K, dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [1, 3])
def test_a_step_takes_in_the_norm_the_gate_and_the_residual(rows, kind, backend):
    x, gains = randn(rows, 288, dtype=BF16), randn(288)
    for widths, N, activation in ((130, 6, 20), 156, None), ((134, 134), 134, "silu"):
        given = x, [packed(kind, n, 288) for n in widths], [None, *map(randn, widths[1:])]
        options = {"norm_weight": gains, "activation": activation}
        options["residual"] = randn(rows, N, dtype=BF16)
        exact = linear_step(*given, **options, backend="reference")
        assert_accurate(linear_step(*given, **options, backend=backend), exact, BF16)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("kind", ["fp8-rows", "mxfp4", "nvfp4-halves"])
def test_a_nan_in_a_weight_spoils_its_own_column(kind, rows, backend):
    w = packed(kind, 130, 160)
    (w.codes if w.scales is None else w.scales).view(torch.uint8)[5, 1] = 255
    out = packed_linear(randn(rows, 160, dtype=BF16), w, backend=backend)
    assert out.isnan().tolist() == [[column == 5 for column in range(130)]] * rows


@pytest.mark.parametrize("backend", BACKENDS)
def test_strides_and_autocast(backend):
    x, w = transposed(randn(2, 3, 160)), packed("int4", 130, 160)
    with torch.autocast(DEVICE, BF16):
        out = packed_linear(x, w, backend=backend)
    assert out.dtype == BF16
    assert_accurate(out, x.to(BF16).double() @ w.dequantize(torch.float64, backend="torch").T, BF16)


def test_the_backward_pass_keeps_neither_x_nor_the_values():
    x, w, kept = randn(3, 64).requires_grad_(), packed("mxfp4", 6, 64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        packed_linear(x, w)
    assert {t.data_ptr() for t in kept} == {w.codes.data_ptr(), w.scales.data_ptr()}


def test_weights_that_do_not_fit_are_refused():
    x, w = randn(1, 64), packed("int4", 6, 64)
    with pytest.raises(TypeError, match="needs to be a PackedWeight"):
        packed_linear(x, x)
    with pytest.raises(ValueError, match=r"weight has shape \(6, 64\); it needs \(N, K=32\)"):
        packed_linear(x[:, :32], w)
    with pytest.raises(ValueError, match=r"weights\[1\] is in another format"):
        linear_step(x, [w, x])


@pytest.mark.gpu
@needs_triton
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [1, 8, 200])
def test_a_models_widths(rows, kind):
    check(kind, "triton", (rows,), 4096, 5120)
