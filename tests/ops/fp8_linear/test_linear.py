from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from mixkern import Float8Cache, fp8_linear
from mixkern._core.accuracy import relative_error
from tests.support import (
    BACKENDS,
    DEVICE,
    DTYPES,
    assert_accurate,
    misaligned,
    randn,
    transposed,
)

BF16 = torch.bfloat16
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def layer(*leading, N=144, K=160, dtype=BF16, bias=True):
    """Rows and columns of very different sizes, so that a misplaced scale shows."""
    x = randn(*leading, K) * randn(*leading, 1).exp() * randn(K).exp()
    weight = randn(N, K) * randn(N, 1).exp() / 64
    return {"x": x.to(dtype), "weight": weight.to(dtype)} | ({"bias": randn(N)} if bias else {})


def outcome(tensors, function=fp8_linear, frozen=(), **options):
    """The result and the gradients."""
    leaves = {k: x.detach().requires_grad_(k not in frozen) for k, x in tensors.items()}
    out = function(*leaves.values(), **options)
    generator = torch.Generator().manual_seed(1)
    seed = torch.randn(out.shape, generator=generator) * torch.logspace(-3, 0, out.shape[-1])
    wanted = [x for x in leaves.values() if x.requires_grad]
    return out, *torch.autograd.grad(out, wanted, seed.to(out))


def check(tensors, backend, frozen=(), **options):
    ours = outcome(tensors, frozen=frozen, backend=backend, **options)
    defined = outcome(tensors, frozen=frozen, backend="reference")
    for i, (got, want) in enumerate(zip(ours, defined, strict=True)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        # FP8 tensor cores sum each 128 products in fewer bits than float32 has.
        assert_accurate(got, want, BF16 if got.is_cuda else ours[0].dtype, name=f"result {i}")


@each_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_rounds_as_defined(backend, dtype):
    check(layer(2, 75, dtype=dtype), backend)


def test_float64():
    check(layer(9, dtype=torch.float64), "torch")


def test_is_near_the_unrounded_layer():
    tensors = layer(300, dtype=torch.float32, bias=False)
    for got, want in zip(outcome(tensors), outcome(tensors, F.linear), strict=True):
        assert 0.01 < relative_error(got, want) < 0.05


@each_backend
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("layout", [misaligned, transposed])
def test_odd_sizes_and_strides(backend, cached, layout):
    tensors = {k: layout(x) for k, x in layer(37, N=131, K=133, bias=False).items()}
    check(tensors, backend, cache=Float8Cache() if cached else None)


@each_backend
@pytest.mark.parametrize("frozen", [("x",), ("weight",), ("x", "weight")])
def test_frozen_inputs(backend, frozen):
    check(layer(20), backend, frozen)


@each_backend
@pytest.mark.parametrize(("T", "N", "K"), [(0, 16, 16), (4, 0, 16), (4, 16, 0)])
def test_empty(backend, T, N, K):
    tensors = layer(T, N=N, K=K)
    ours = outcome(tensors, backend=backend, cache=Float8Cache())
    torch.testing.assert_close(ours, outcome(tensors, backend="reference"))


@each_backend
def test_autocast_gives_the_bits_of_casting_first(backend):
    tensors = layer(20, dtype=torch.float32, bias=False)
    expected = outcome({k: x.to(BF16) for k, x in tensors.items()}, backend=backend)
    with torch.autocast(DEVICE, BF16):
        out, dx, dweight = outcome(tensors, backend=backend, cache=Float8Cache())
    assert (out.dtype, dx.dtype, dweight.dtype) == (BF16, torch.float32, torch.float32)
    assert all(map(torch.equal, (out, dx.to(BF16), dweight.to(BF16)), expected))


@each_backend
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_non_finite_input_spoils_only_its_row_and_column(backend, poison):
    tensors = layer(20)
    tensors["x"][3, 5] = poison
    out, dx, dweight, _ = outcome(tensors, backend=backend)
    assert out[3].isnan().all() and out.isnan().sum() == out.shape[1]
    assert dweight[:, 5].isnan().all() and dweight.isnan().sum() == len(dweight)
    assert dx.isfinite().all()


@pytest.mark.parametrize(("trains", "bytes_an_element"), [(True, 1), (False, 0)])
def test_the_backward_pass_keeps_only_the_fp8_copy(trains, bytes_an_element):
    x, weight, _ = layer(256, K=256).values()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        fp8_linear(x.requires_grad_(), weight.requires_grad_(trains))
    kept = sum(y.nbytes for y in saved if y is not weight)
    assert kept == pytest.approx(bytes_an_element * x.numel(), rel=0.01)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"x": randn()}, ValueError, r"x has shape \(\)"),
        (lambda: {"weight": randn(4, 5, dtype=BF16)}, ValueError, "weight has shape .*K=160"),
        (lambda: {"weight": randn(144, 160)}, TypeError, "weight has dtype"),
        (lambda: {"bias": randn(3)}, ValueError, "bias has shape"),
        (lambda: {"cache": {}}, TypeError, "cache is of type dict"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        fp8_linear(**layer(3) | change())


@pytest.mark.gpu
@pytest.mark.parametrize("cublas", [False, True])
@pytest.mark.parametrize(("T", "N", "K"), [(2048, 1280, 2048), (4100, 2112, 576)])
def test_sizes_that_reach_hoppers_kernels(cublas, T, N, K):
    from mixkern.ops.fp8_linear.kernels import configs

    cache = Float8Cache()
    with mock.patch.object(
        configs, "HAS_BLOCKWISE_CUBLAS", cublas and configs.HAS_BLOCKWISE_CUBLAS
    ):
        for _ in range(3):  # the third call is replayed from plans
            check(layer(T, N=N, K=K, bias=False), "triton", cache=cache)
