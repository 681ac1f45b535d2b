"""The errors for bad arguments."""

import math

import pytest

import mixkern
from tests.ops.recurrent.cases import cut, offsets, rule_inputs, run_ids
from tests.support import randn


def by_message(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q is of type list"),
        ({"g": None}, TypeError, "g is of type NoneType"),
        ({"beta": 1.0}, TypeError, "beta is of type float"),
        ({"q": randn(2, 70, 16)}, ValueError, r"q has shape \(2, 70, 16\); it needs"),
        ({"k": randn(2, 70, 2, 16)}, ValueError, r"k has shape .* \(b=2, T=70, Hk=1, K=16\)"),
        ({"v": randn(2, 69, 2, 32)}, ValueError, "v has shape"),
        ({"v": randn(2, 70, 2, 32).half()}, ValueError, "v has dtype torch.float16"),
        ({"q": randn(2, 70, 3, 16), "k": randn(2, 70, 3, 16)}, ValueError, "q has 3 heads"),
        ({"q": randn(2, 70, 0, 16), "k": randn(2, 70, 0, 16)}, ValueError, "q has 0 heads"),
        ({"g": randn(2, 70, 1)}, ValueError, r"g has shape .* \(b=2, T=70, Hv=2\)"),
        ({"g": randn(2, 70, 2, 32)}, ValueError, r"g has shape .* \(b=2, T=70, Hv=2, K=16\)"),
        ({"g": randn(2, 70, 2).long()}, TypeError, "g has dtype torch.int64"),
        ({"beta": randn(2, 70, 2, 32)}, ValueError, "beta has shape"),
        ({"initial_states": randn(2, 2, 32, 16)}, ValueError, r"initial_states .* K=16, V=32"),
        ({"scale": "1"}, TypeError, "scale is '1'"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"normalize_qk": 1}, TypeError, "normalize_qk is 1"),
        ({"return_final_states": None}, TypeError, "return_final_states is None"),
        ({"cu_seqlens": offsets(70)}, ValueError, "q has 2 rows"),
        ({"cu_seqlens": offsets(70), "seq_idx": run_ids([70], [70])}, ValueError, "both given"),
        ({"seq_idx": randn(2, 70)}, TypeError, "seq_idx has dtype"),
        ({"state_indices": offsets(1), "initial_states": None}, ValueError, "states is None"),
        ({"state_indices": offsets(1, 1)}, ValueError, "state_indices has shape"),
        ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
    ],
    ids=by_message,
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        mixkern.delta_rule(**rule_inputs() | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"state": None}, TypeError, "state is None"),
        ({"state": randn(3, 2, 16, 32)}, ValueError, "state has shape"),
        ({"q": randn(2, 1, 1, 16)}, ValueError, r"q has shape .* \(b, Hk, K\)"),
        ({"g": randn(2, 2, 15)}, ValueError, "g has shape"),
        ({"state_indices": offsets(1, 1)}, ValueError, "state_indices has shape"),
    ],
    ids=by_message,
)
def test_a_bad_step_leaves_the_state(change, error, message):
    token = cut(rule_inputs(), 0)
    state = token.pop("initial_states")
    before = state.clone()
    with pytest.raises(error, match=message):
        mixkern.delta_rule_step(**token | {"state": state} | change)
    assert state.equal(before)


def test_a_row_past_the_length_limit_is_refused_at_once():
    token = cut(rule_inputs(1, 1), slice(None), only=True)
    with pytest.raises(ValueError, match="q has rows of 1073741824 tokens"):
        mixkern.delta_rule(**{k: x.expand(1, 2**30, *x.shape[2:]) for k, x in token.items()})
