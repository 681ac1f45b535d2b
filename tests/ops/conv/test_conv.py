"""The convolution's values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import mixkern
from tests.ops.recurrent.cases import conv_inputs
from tests.support import (
    BACKENDS,
    DEVICE,
    DTYPES,
    assert_accurate,
    check_against_reference,
    misaligned,
    randn,
    transposed,
)

OPTIONS = {"activation": "silu", "return_final_states": True}
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def test_reference_agrees_with_pytorch():
    x, weight, bias, initial = (v.double() for v in conv_inputs().values())
    whole = torch.cat([initial, x], 1)
    expected = F.silu(F.conv1d(whole.mT, weight[:, None], bias, groups=len(weight))).mT
    y, final = mixkern.causal_conv1d(
        x, weight, bias, initial_states=initial, **OPTIONS, backend="reference"
    )
    assert_accurate(y, expected, torch.float64)
    assert torch.equal(final, x[:, -3:])


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_option(backend, dtype):
    inputs = conv_inputs(dtype=dtype)
    results = check_against_reference(mixkern.causal_conv1d, inputs, backend, **OPTIONS)
    assert [out.dtype for out in results] == [dtype] * 2


@every_backend
def test_no_option_over_many_blocks(backend):
    inputs = {"x": randn(1, 270, 144), "weight": randn(144, 2)}
    check_against_reference(mixkern.causal_conv1d, inputs, backend)


@every_backend
@pytest.mark.parametrize("W", [1, 3, 8])
@settings(max_examples=3)
@given(T=st.integers(1, 36))
def test_any_width_and_length(backend, W, T):
    check_against_reference(mixkern.causal_conv1d, conv_inputs(1, T, 7, W), backend, **OPTIONS)


@every_backend
@pytest.mark.parametrize("view", [misaligned, transposed])
def test_any_strides(backend, view):
    inputs = {k: view(v) for k, v in conv_inputs(dtype=torch.bfloat16).items()}
    check_against_reference(mixkern.causal_conv1d, inputs, backend, **OPTIONS)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
@pytest.mark.parametrize("sizes", [{"b": 0}, {"T": 0}, {"C": 0}], ids=str)
def test_empty(backend, sizes):
    check_against_reference(mixkern.causal_conv1d, conv_inputs(**sizes), backend, **OPTIONS)


def test_a_filter_too_wide_for_the_kernels():
    inputs = conv_inputs(W=9)
    check_against_reference(mixkern.causal_conv1d, inputs, "torch", **OPTIONS)
    with pytest.raises(ValueError, match="cannot run causal_conv1d"):
        mixkern.causal_conv1d(**inputs, backend="triton")


@pytest.mark.gpu
def test_a_view_that_ends_past_two_billion_elements():
    fused = torch.empty(1, 210_000, 10_576, dtype=torch.bfloat16, device=DEVICE)
    inputs = {"x": fused[..., :48].normal_(), "weight": randn(48, 4)}
    check_against_reference(mixkern.causal_conv1d, inputs, "auto", **OPTIONS)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_on_a_longer_state(backend):
    state, x, weight = randn(2, 6, 48), randn(2, 48), randn(48, 4)
    tokens = torch.cat([state, x[:, None]], 1)
    y = mixkern.causal_conv1d_step(state, x, weight, backend=backend)
    expected = mixkern.causal_conv1d(tokens, weight, backend="reference")
    assert_accurate(y, expected[:, -1], torch.float32)
    assert torch.equal(state, tokens[:, 1:])
