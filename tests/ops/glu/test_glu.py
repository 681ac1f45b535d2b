"""The gate's values and gradients, with and without the projection."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mixkern import glu
from tests.ops.layers import check_leaves_alone, kept_bytes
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

ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


def halves(*shape, dtype=torch.float32):
    gate, up = (2 * randn(*shape[:-1], 2 * shape[-1], dtype=dtype)).tensor_split(2, -1)
    return {"gate": gate, "up": up}


def layer(*shape, dtype=torch.float32):
    projection = {"weight": randn(24, shape[-1], dtype=dtype) / 8, "bias": randn(24)}
    return halves(*shape, dtype=dtype) | projection


@every_activation
def test_reference_agrees_with_pytorch(activation):
    gate, up, weight, bias = (x.double() for x in layer(5, 48).values())
    y = glu(gate, up, activation=activation, weight=weight, bias=bias, backend="reference")
    assert_accurate(y, F.linear(ACTIVATIONS[activation](gate) * up, weight, bias), torch.float64)


@every_backend
@every_activation
def test_halves_of_one_projection(backend, activation):
    tensors = halves(2, 7, 300)
    tensors["gate"][0, 0, :4] = torch.tensor([-200.0, -30.0, 30.0, 0.0])
    check_against_reference(glu, tensors, backend, activation=activation)


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_projection(backend, dtype):
    assert check_against_reference(glu, layer(2, 7, 48, dtype=dtype), backend).dtype == dtype


@every_backend
@pytest.mark.parametrize("learner", ["gate", "up", "weight", "bias"])
def test_the_other_inputs_are_frozen(backend, learner):
    frozen = layer(14, 48)
    tensors = {learner: frozen.pop(learner)}

    def call(**given):
        return glu(**{k: v.to(given[learner].dtype) for k, v in frozen.items()}, **given)

    check_against_reference(call, tensors, backend)


@every_backend
def test_autocast_treats_the_projection_as_a_linear_layer(backend):
    gate, up, weight, bias = leaves = [x.requires_grad_() for x in layer(14, 48).values()]
    with torch.autocast(DEVICE, torch.bfloat16):
        y = glu(gate, up, weight=weight, bias=bias, backend=backend)
        expected = F.linear(F.silu(gate) * up, weight, bias)
    seed = torch.randn_like(y)
    got, wanted = ([out, *torch.autograd.grad(out, leaves, seed)] for out in (y, expected))
    for out, want in zip(got, wanted, strict=True):
        assert out.dtype == want.dtype
        assert_accurate(out, want, torch.bfloat16, gradient=True)


@every_backend
@pytest.mark.parametrize(("view", "shape"), [(misaligned, (48,)), (transposed, (2, 3, 5, 48))])
def test_any_strides_and_rank(backend, view, shape):
    check_against_reference(glu, {k: view(x) for k, x in layer(*shape).items()}, backend)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
@pytest.mark.parametrize("shape", [(2, 0, 48), (3, 0)], ids=str)
@pytest.mark.parametrize("inputs", [halves, layer])
def test_empty(backend, shape, inputs):
    check_against_reference(glu, inputs(*shape), backend)


@every_backend
@pytest.mark.parametrize("inputs", [halves, layer])
def test_inputs_and_the_incoming_gradient_stay_as_they_were(backend, inputs):
    check_leaves_alone(glu, inputs(14, 48), backend=backend)


def test_the_projections_input_is_not_kept():
    tensors = layer(14, 48)
    assert kept_bytes(glu, tensors) == sum(x.nbytes for x in tensors.values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"up": randn(48)}, "up has shape"),
        ({"activation": "relu"}, "activation is 'relu'"),
        ({"weight": randn(48, 24)}, "weight has shape"),
        ({"weight": randn(24, 48).half()}, "weight has dtype"),
        ({"bias": randn(48)}, "bias has shape"),
        ({"weight": None}, "bias is given without weight"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        glu(**layer(3, 48) | change)


@pytest.mark.gpu
def test_repeated_calls_follow_a_plan():
    check_plan(glu, lambda: layer(2, 7, 48))


@pytest.mark.gpu
def test_results_that_end_past_two_billion_elements():
    gate = torch.empty(524_300, 4096, dtype=torch.bfloat16, device=DEVICE).normal_()
    up = randn(4096, dtype=gate.dtype)

    def tail(x, backend):
        x, row = x.detach().requires_grad_(), up.to(x.dtype).expand_as(x)
        y = glu(x, row, backend=backend)
        return y[-8:], torch.autograd.grad(y, x, row)[0][-8:]

    for out, want in zip(tail(gate, "auto"), tail(gate[-8:].double(), "reference"), strict=True):
        assert_accurate(out, want, gate.dtype)
