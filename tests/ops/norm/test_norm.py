"""The gated norm's values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import mixkern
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
either_order = pytest.mark.parametrize("before", [False, True])


def norm_inputs(*shape, dtype=torch.float32):
    x, z = randn(*shape, dtype=dtype), randn(*shape, dtype=dtype)
    return {"x": x, "weight": randn(shape[-1]), "z": z}


@either_order
def test_reference_agrees_with_pytorch(before):
    x, weight, z = (v.double() for v in norm_inputs(3, 48).values())
    expected = F.rms_norm(x if before else x * F.silu(z), [48], weight, 1e-5)
    y = mixkern.gated_rms_norm(x, weight, z, norm_before_gate=before, backend="reference")
    assert_accurate(y, expected * F.silu(z) if before else expected, torch.float64)


@every_backend
@either_order
@pytest.mark.parametrize("dtype", DTYPES)
def test_groups(backend, before, dtype):
    inputs, options = norm_inputs(3, 25, 48, dtype=dtype), {"group_size": 24, "eps": 0.0}
    y = check_against_reference(
        mixkern.gated_rms_norm, inputs, backend, norm_before_gate=before, **options
    )
    assert y.dtype == dtype


@every_backend
@either_order
def test_a_sigmoid_gate(backend, before):
    inputs, options = norm_inputs(5, 3, 24), {"norm_before_gate": before, "activation": "sigmoid"}
    y = check_against_reference(mixkern.gated_rms_norm, inputs, backend, **options)
    x, weight, z = (v.double() for v in inputs.values())
    expected = F.rms_norm(x if before else x * z.sigmoid(), [24], weight, 1e-5)
    assert_accurate(y, expected * z.sigmoid() if before else expected, torch.float32)


@pytest.mark.slow
@every_backend
@pytest.mark.parametrize("width", [7, 1000, 5120, 32768])
@settings(max_examples=2)
@given(rows=st.integers(1, 19))
def test_any_width(backend, width, rows):
    check_against_reference(mixkern.gated_rms_norm, norm_inputs(rows, width), backend)


@every_backend
def test_one_row_without_a_gate(backend):
    check_against_reference(mixkern.gated_rms_norm, {"x": randn(48), "weight": randn(48)}, backend)


@every_backend
@pytest.mark.parametrize("view", [misaligned, transposed])
def test_any_strides(backend, view):
    inputs = {k: view(v) for k, v in norm_inputs(5, 48, dtype=torch.bfloat16).items()}
    check_against_reference(mixkern.gated_rms_norm, inputs, backend)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
@pytest.mark.parametrize("shape", [(0, 48), (3, 0)], ids=str)
def test_empty(backend, shape):
    check_against_reference(mixkern.gated_rms_norm, norm_inputs(*shape), backend)


@pytest.mark.gpu
def test_repeated_calls_follow_a_plan():
    check_plan(mixkern.gated_rms_norm, lambda: norm_inputs(35, 1000))


@pytest.mark.gpu
def test_a_view_that_ends_past_two_billion_elements():
    fused = torch.empty(524_289, 4096, dtype=torch.bfloat16, device=DEVICE)
    x, z = fused[:, :96].normal_().split(48, 1)
    check_against_reference(mixkern.gated_rms_norm, {"x": x, "weight": randn(48), "z": z}, "auto")
