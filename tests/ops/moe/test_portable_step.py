import pytest
import torch

import mixkern
from mixkern._core.accuracy import error_bound, relative_error
from mixkern.ops.moe import portable_step


def layer(dtype, tokens, activation="silu", by_columns=False):
    torch.manual_seed(tokens)
    E, D, inner = 5, 72, 40
    shapes = (E, inner * (1 if activation == "relu2" else 2), D), (E, D, inner)
    weights = [(torch.randn(shape) / shape[2] ** 0.5).to(dtype) for shape in shapes]
    weights = [w.mT.contiguous().mT if by_columns else w for w in weights]
    ids = torch.randint(-1, E + 1, (tokens, 4))  # with repeats, and ids to skip
    ids[:, 0] = torch.arange(tokens) % E
    biases = {"b_up": torch.randn(shapes[0][:2]), "b_down": torch.randn(E, D).to(dtype)}
    limit = None if activation == "relu2" else 1.5
    given = torch.randn(tokens, D).to(dtype), ids, torch.rand(tokens, 4), *weights
    return given, dict(biases, activation=activation, limit=limit)


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("activation", ["silu", "gpt_oss", "relu2"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_few_tokens_match_the_reference(dtype, activation, tokens, by_columns, monkeypatch):
    monkeypatch.setattr(portable_step, "BLOCK", 1000)
    given, options = layer(dtype, tokens, activation, by_columns)
    exact = [x.double() if x.is_floating_point() else x for x in given]
    expected = mixkern.moe_experts(*exact, **options, backend="reference")
    out = mixkern.moe_experts(*given, **options)
    assert out.dtype == dtype and relative_error(out, expected) <= error_bound(dtype)


def test_a_nan_stays_with_its_token_and_a_skipped_slot_has_no_effect():
    (hidden, ids, weights, *others), options = layer(torch.float32, 4)
    ids[3] = -1
    expected = mixkern.moe_experts(hidden, ids, weights, *others, **options)
    hidden[0] = hidden[3] = weights[3] = torch.nan
    out = mixkern.moe_experts(hidden, ids, weights, *others, **options)
    assert out[0].isnan().all() and torch.equal(out[1:], expected[1:]) and not out[3].any()


def test_the_activation_sees_an_unrounded_product():
    hidden, down = torch.ones(1, 2).bfloat16(), torch.ones(1, 2, 1).bfloat16()
    up = torch.tensor([[[1, 2**-8]]]).bfloat16()  # their sum would round to 1
    routing = torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1)
    out = mixkern.moe_experts(hidden, *routing, up, down, activation="relu2")
    assert out.tolist() == [[1 + 2**-7] * 2]
