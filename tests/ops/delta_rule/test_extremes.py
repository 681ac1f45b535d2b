"""Inputs on which a delta rule that works in chunks can part from the recurrence."""

import math
from itertools import pairwise

import pytest
import torch

import mixkern
from tests.ops.delta_rule.cases import EVERY_OPTION, both_gates, check, every_backend, stateless
from tests.ops.recurrent.cases import cut, rule_inputs
from tests.support import assert_accurate, randn

pytestmark = pytest.mark.slow
both_widths = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@every_backend
@both_gates
@both_widths
@pytest.mark.parametrize("beta", [0.99, 1.98])
@pytest.mark.parametrize("spread", [0.2, 0.01])
def test_nearly_parallel_keys(backend, channels, dtype, beta, spread):
    inputs = rule_inputs(1, 140, K=64, dtype=dtype, channels=channels)
    inputs["k"] = (randn(64) + spread * randn(1, 140, 1, 64)).to(dtype)
    inputs["beta"].fill_(beta)
    inputs["g"][:, :, 0] = 0
    check(inputs, backend, **EVERY_OPTION)


@every_backend
@both_gates
@both_widths
@pytest.mark.parametrize("g", [0.0, -1e-4, -9.0, -200.0, -math.inf])
def test_one_gate_throughout(backend, channels, dtype, g):
    inputs = rule_inputs(1, 140, dtype=dtype, channels=channels)
    inputs["g"].fill_(g)
    check(inputs, backend, **EVERY_OPTION)


@every_backend
@both_gates
@both_widths
@pytest.mark.parametrize("g", [-1e6, -math.inf])
def test_one_huge_decay_spoils_nothing_after_it(backend, channels, dtype, g):
    inputs = rule_inputs(1, 140, dtype=dtype, channels=channels)
    inputs["g"][:, [5, 63, 128], 0] = inputs["g"][:, 64, 1] = g
    check(inputs, backend, **EVERY_OPTION)


@every_backend
@both_widths
def test_channels_that_never_forget_beside_ones_that_forget_at_once(backend, dtype):
    inputs = rule_inputs(1, 140, dtype=dtype, channels=True)
    inputs["g"][..., :4], inputs["g"][..., 4:8], inputs["g"][:, ::7, :, 8:12] = 0, -30, -math.inf
    check(inputs, backend, **EVERY_OPTION)


@every_backend
@both_gates
def test_tokens_of_zeros_and_tokens_that_write_nothing(backend, channels):
    inputs = rule_inputs(1, channels=channels)
    inputs["q"][:, 3] = inputs["k"][:, 9] = inputs["beta"][:, 20:30] = inputs["beta"][:, 9] = 0
    check(inputs, backend, **EVERY_OPTION)


@every_backend
@both_gates
def test_a_norm_whose_square_is_past_the_range_of_float16(backend, channels):
    inputs = rule_inputs(1, dtype=torch.float16, channels=channels)
    inputs["q"] *= 1000
    inputs["k"] *= 1000
    check(inputs, backend, gradients=False, **EVERY_OPTION)


@every_backend
@both_gates
def test_a_state_past_the_range_of_float16(backend, channels):
    inputs = rule_inputs(1, 140, dtype=torch.float16, channels=channels)
    inputs["initial_states"] *= 1e6
    check(inputs, backend, gradients=False, **EVERY_OPTION | {"scale": 1e-3})


@every_backend
@both_gates
@both_widths
def test_nan_reaches_only_what_depends_on_it(backend, channels, dtype):
    inputs = rule_inputs(2, 70, 2, 4, dtype=dtype, channels=channels)
    inputs["v"][0, 20, 0, 3] = inputs["g"][0, 30, 1] = inputs["beta"][0, 35, 2] = math.nan
    inputs["k"][1, 40, 0, 7] = inputs["q"][1, 50, 1, 2] = math.nan
    o, _ = check(inputs, backend, gradients=False, **EVERY_OPTION)
    assert o[:, :20].isfinite().all() and o[0, 20:, 0, 3].isnan().all()


@every_backend
@both_gates
def test_two_thousand_steps_equal_one_pass(backend, channels):
    inputs = rule_inputs(1, 2000, Hv=1, channels=channels)
    expected, final = mixkern.delta_rule(**inputs, **EVERY_OPTION, backend="reference")
    state, options = inputs.pop("initial_states"), {"normalize_qk": True, "scale": 0.3}
    steps = [
        mixkern.delta_rule_step(state, **cut(inputs, t), **options, backend=backend)
        for t in range(2000)
    ]
    assert_accurate(torch.stack(steps, 1), expected, torch.float32)
    assert_accurate(state, final, torch.float32)


@every_backend
@both_gates
def test_a_left_padded_prompt_in_pieces(backend, channels):
    inputs, padding = stateless(rule_inputs(1, 140, channels=channels)), 41
    prompt = cut(inputs, slice(padding, None))
    expected, final = mixkern.delta_rule(**prompt, **EVERY_OPTION, backend="reference")
    inputs["g"][:, :padding] = inputs["beta"][:, :padding] = 0
    state, pieces = None, []
    for start, stop in pairwise([0, 30, 47, 48, 140]):
        piece = cut(inputs, slice(start, stop))
        o, state = mixkern.delta_rule(
            **piece, initial_states=state, **EVERY_OPTION, backend=backend
        )
        pieces.append(o)
    assert_accurate(torch.cat(pieces, 1)[:, padding:], expected, torch.float32)
    assert_accurate(state, final, torch.float32)
