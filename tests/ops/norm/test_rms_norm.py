"""The plain norm's values and gradients, with and without a residual."""

import pytest
import torch
import torch.nn.functional as F

from mixkern import rms_norm
from tests.ops.layers import check_leaves_alone, fused_heads, kept_bytes
from tests.support import (
    BACKENDS,
    DEVICE,
    DTYPES,
    assert_accurate,
    check_against_reference,
    check_plan,
    misaligned,
    randn,
    transposed,
)

every_backend = pytest.mark.parametrize("backend", BACKENDS)


def inputs(*shape, dtype=torch.float32):
    x, residual = randn(*shape, dtype=dtype), randn(*shape, dtype=dtype)
    return {"x": x, "weight": randn(shape[-1]), "residual": residual}


def test_reference_agrees_with_pytorch():
    x, weight, residual = (v.double() for v in inputs(3, 48).values())
    y, total = rms_norm(x, weight, offset=1.0, residual=residual, backend="reference")
    assert torch.equal(total, x + residual)
    assert_accurate(y, F.rms_norm(total, [48], 1 + weight, 1e-6), torch.float64)
    bare = rms_norm(x, offset=1.0, eps=0.1, backend="reference")
    assert_accurate(bare, F.rms_norm(x, [48], eps=0.1), torch.float64)


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_weight_offset_and_residual(backend, dtype):
    results = check_against_reference(rms_norm, inputs(3, 25, 48, dtype=dtype), backend, offset=1.0)
    assert [x.dtype for x in results] == [dtype, dtype]


@every_backend
def test_x_alone(backend):
    check_against_reference(rms_norm, {"x": randn(48)}, backend, offset=1.0, eps=0.1)


@every_backend
@pytest.mark.parametrize("learner", ["x", "weight", "residual"])
def test_the_other_inputs_are_frozen(backend, learner):
    frozen = inputs(35, 48)
    tensors = {learner: frozen.pop(learner)}

    def call(**given):
        y, total = rms_norm(**{k: v.to(given[learner].dtype) for k, v in frozen.items()}, **given)
        return y * total

    check_against_reference(call, tensors, backend)


@every_backend
@pytest.mark.parametrize("heads_first", [False, True])
def test_heads_of_a_fused_projection(backend, heads_first):
    x = fused_heads(2, 11, 64, 3, 2)[1]
    x = x.transpose(1, 2) if heads_first else x
    y = check_against_reference(rms_norm, {"x": x, "weight": randn(64)}, backend)
    assert (y.transpose(1, 2) if heads_first else y).is_contiguous()


@every_backend
@pytest.mark.parametrize("view", [misaligned, transposed])
def test_any_strides(backend, view):
    tensors = inputs(2, 3, 5, 48, dtype=torch.bfloat16)
    check_against_reference(rms_norm, {k: view(v) for k, v in tensors.items()}, backend)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
@pytest.mark.parametrize("shape", [(2, 0, 48), (3, 0)], ids=str)
def test_empty(backend, shape):
    check_against_reference(rms_norm, inputs(*shape), backend)


@every_backend
def test_inputs_and_incoming_gradients_stay_as_they_were(backend):
    check_leaves_alone(rms_norm, inputs(3, 25, 48), backend=backend)


def test_only_the_sum_and_the_weight_are_kept():
    tensors = inputs(35, 48)
    assert kept_bytes(rms_norm, tensors) == tensors["x"].nbytes + tensors["weight"].nbytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": randn()}, "x has shape"),
        ({"weight": randn(47)}, "weight has shape"),
        ({"residual": randn(48)}, "residual has shape"),
        ({"residual": randn(3, 48).half()}, "residual has dtype"),
        ({"offset": float("nan")}, "offset is nan"),
        ({"x": randn(1, 32769), "backend": "triton"}, "rms_norm: width is 32769"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        rms_norm(**{"x": randn(3, 48)} | change)


@pytest.mark.gpu
def test_repeated_calls_follow_a_plan():
    check_plan(rms_norm, lambda: inputs(3, 25, 48), offset=1.0)
    check_plan(rms_norm, lambda: {"x": fused_heads(2, 11, 64, 3, 2)[1], "weight": randn(64)})


@pytest.mark.gpu
def test_the_last_of_a_million_rows():
    x = torch.empty(1_000_000, 4096, dtype=torch.bfloat16, device=DEVICE).normal_().requires_grad_()
    weight = randn(4096, dtype=torch.bfloat16)
    y = rms_norm(x, weight)
    (dx,) = torch.autograd.grad(y, x, x.detach()[0].expand_as(x))
    last = x.detach()[-8:].double().requires_grad_()
    expected = rms_norm(last, weight, backend="reference")
    expected.backward(x.detach()[0].double().expand_as(last))
    assert_accurate(y[-8:], expected, x.dtype)
    assert_accurate(dx[-8:], last.grad, x.dtype, gradient=True)
