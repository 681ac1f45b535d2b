"""Decoding one token at a time, in the scan, the convolution and the delta rule."""

import math

import pytest
import torch

from tests.ops.recurrent.cases import CONVOLUTION, LAYERS, SCAN, cut
from tests.support import BACKENDS, DEVICE, DTYPES, assert_accurate, randn, replayed, transposed

EXACT = {"return_final_states": True, "backend": "reference"}
every_backend = pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
every_layer = pytest.mark.parametrize("layer", LAYERS)


def check_steps(layer, inputs, backend, **options):
    dtype = inputs["x"].dtype
    expected, final = layer.call(**{k: v.double() for k, v in inputs.items()}, **options, **EXACT)
    state = inputs.pop("initial_states")
    for t in range(inputs["x"].shape[1]):
        y = layer.step(state, **cut(inputs, t), **options, backend=backend)
        assert y.dtype == dtype and not y.requires_grad
        assert_accurate(y, expected[:, t], dtype)
        assert y.mul_(randn(1).requires_grad_()).requires_grad  # y is the caller's to edit
    assert_accurate(state, final, state.dtype)


@every_layer
@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_steps_equal_one_call(layer, backend, dtype):
    inputs = layer.inputs(2, 4, dtype=dtype)
    inputs["x"].requires_grad_()
    check_steps(layer, inputs, backend)


@every_layer
@every_backend
def test_any_strides(layer, backend):
    check_steps(layer, {k: transposed(v) for k, v in layer.inputs(2, 2).items()}, backend)


@every_backend
@pytest.mark.parametrize(("P", "N"), [(64, 128), (19, 300)])
@pytest.mark.op("ssd")
def test_state_sizes_and_limits(backend, P, N):
    inputs = SCAN.inputs(1, 2, H=4, G=2, P=P, N=N) | {"D": randn(4, P)}
    check_steps(SCAN, inputs, backend, dt_limit=(0.1, 0.2))


@every_backend
@pytest.mark.op("ssd")
def test_a_bfloat16_state(backend):
    inputs = SCAN.inputs(2, 1, dtype=torch.bfloat16)
    check_steps(SCAN, inputs | {"initial_states": inputs["initial_states"].bfloat16()}, backend)


@every_backend
@pytest.mark.op("conv")
def test_a_convolution_state_keeps_its_precision(backend):
    state, x = randn(2, 3, 48), randn(2, 48, dtype=torch.bfloat16)
    expected = torch.cat([state[:, 1:], x[:, None]], 1)
    CONVOLUTION.step(state, x, randn(48, 4), backend=backend)
    assert torch.equal(state, expected)


@every_layer
@every_backend
def test_pool_rows_outside_it_are_padding(layer, backend):
    inputs = layer.inputs(4, 1, sequences=5)
    inputs["x"][1] = math.nan
    pool = inputs.pop("initial_states")
    expected, final = layer.call(**inputs, initial_states=pool[[3, 0, 0, 0]], **EXACT)
    expected[[1, 3]] = 0
    after = pool.clone()
    after[[3, 0]] = final[[0, 2]]
    rows = torch.tensor([3, -1, 0, 2**32 + 1], device=DEVICE)
    y = layer.step(pool, **cut(inputs, 0), state_indices=rows, backend=backend)
    assert_accurate(y, expected[:, 0], torch.float32)
    assert_accurate(pool, after, torch.float32)
    assert torch.equal(pool[[1, 2, 4]], after[[1, 2, 4]])


@every_layer
@every_backend
def test_empty_batch(layer, backend):
    inputs = cut(layer.inputs(0, 1), 0)
    y = layer.step(inputs.pop("initial_states"), **inputs, backend=backend)
    assert y.shape == inputs["x"].shape


@pytest.mark.gpu
@every_layer
def test_a_graph_replays_steps(layer):
    inputs = layer.inputs(2, 1)
    state, token = inputs.pop("initial_states"), cut(inputs, 0)
    replay = replayed(lambda: layer.step(state, **token))
    token["x"].normal_()
    expected, final = layer.call(**inputs, initial_states=state, **EXACT)
    assert_accurate(replay(), expected[:, 0], torch.float32)
    assert_accurate(state, final, torch.float32)


@pytest.mark.gpu
@pytest.mark.op("ssd")
def test_a_pool_row_past_two_billion_elements():
    inputs = SCAN.inputs(1, 1, H=4, P=64, N=128, dtype=torch.bfloat16)
    pool = torch.empty(66_000, 4, 64, 128, dtype=torch.bfloat16, device=DEVICE)
    pool[-1:] = inputs.pop("initial_states")
    expected, final = SCAN.call(**inputs, initial_states=pool[-1:], **EXACT)
    y = SCAN.step(pool, **cut(inputs, 0), state_indices=torch.tensor([65_999], device=DEVICE))
    assert_accurate(y, expected[:, 0], torch.bfloat16)
    assert_accurate(pool[-1:], final, torch.bfloat16)
