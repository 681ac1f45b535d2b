import pytest
import torch

from mixkern import route
from tests.support import BACKENDS, DEVICE, DTYPES, assert_accurate, randn, transposed

every_backend = pytest.mark.parametrize("backend", BACKENDS)
GROUPED = {"scoring": "sigmoid", "groups": 3, "top_groups": 2, "scale": 2.5}


def check(logits, topk, backend, **options):
    ids, weights = route(logits, topk, **options, backend=backend)
    expected = route(logits.double(), topk, **options, backend="reference")
    assert (ids.dtype, weights.dtype) == (torch.int64, torch.float32)
    assert torch.equal(ids, expected[0])
    assert_accurate(weights, expected[1], torch.float32)
    return ids


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(backend, dtype):
    check(randn(3, 128, dtype=dtype), 8, backend)


@every_backend
@pytest.mark.parametrize(
    ("E", "topk", "options"),
    [
        (1, 1, {}),
        (60, 4, {"normalize": False}),
        (5, 5, {"scoring": "sigmoid", "normalize": False, "scale": 0.5}),
        (1500, 3, {"bias": True}),
        (30, 6, GROUPED),
        (30, 20, GROUPED | {"bias": True}),
    ],
)
def test_the_options(backend, E, topk, options):
    bias = randn(2 * E)[::2] - 2 if "bias" in options else None
    check(transposed(randn(4, E)), topk, backend, **options | {"bias": bias})


@every_backend
def test_ties_go_to_the_lower_id_and_tiny_scores_keep_their_order(backend):
    logits = torch.tensor([[1, 3, 3, 1, 3], [-0.0, 0, 0, -1, 0], [0, -300, -400, -200, -500]])
    assert check(logits.to(DEVICE), 4, backend).tolist() == [
        [1, 2, 4, 0],
        [0, 1, 2, 4],
        [0, 3, 1, 2],
    ]


@every_backend
@pytest.mark.parametrize("options", [{}, GROUPED], ids=["plain", "grouped"])
def test_rows_that_are_not_finite_still_name_distinct_experts(backend, options):
    logits = randn(4, 30)
    logits[0], logits[1], logits[2, 7] = torch.nan, -torch.inf, torch.nan
    ids, weights = route(logits, 6, **options, backend=backend)
    assert all(len(set(row) & set(range(30))) == 6 for row in ids.tolist())
    assert 7 not in ids[2] and weights[0].isnan().all() and weights[3].isfinite().all()


@every_backend
def test_no_tokens(backend):
    assert check(randn(0, 30), 6, backend, **GROUPED).shape == (0, 6)


@every_backend
@pytest.mark.parametrize("model", ["gpt_oss", "qwen3_moe", "deepseek_v3"])
def test_it_agrees_with_transformers(backend, model):
    transformers = pytest.importorskip("transformers")
    name, sizes, options = {
        "gpt_oss": ("GptOssTopKRouter", {"num_local_experts": 30}, {}),
        "qwen3_moe": ("Qwen3MoeTopKRouter", {"num_experts": 30}, {"normalize": False}),
        "deepseek_v3": (
            "DeepseekV3TopkRouter",
            {"n_routed_experts": 30, "n_group": 3, "topk_group": 2},
            GROUPED,
        ),
    }[model]
    config = transformers.AutoConfig.for_model(
        model, hidden_size=128, num_experts_per_tok=6, **sizes
    )
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    router = getattr(module, name)(config).to(DEVICE).requires_grad_(False)
    for tensor in router.state_dict().values():
        tensor.copy_(randn(*tensor.shape) / 8)
    logits, weights, ids = router(randn(4, 128))
    bias = getattr(router, "e_score_correction_bias", None)
    ours = route(logits, 6, **options, bias=bias, backend=backend)
    dense = [torch.zeros_like(logits).scatter(1, *pair) for pair in (ours, (ids, weights))]
    torch.testing.assert_close(*dense)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"topk": 0}, "topk is 0"),
        ({"topk": 13}, "at most the 12 experts"),
        ({"topk": 5, "groups": 3}, "at most the 4 experts"),
        ({"groups": 5}, "groups is 5"),
        ({"groups": 12}, "groups is 12"),
        ({"top_groups": 2}, "top_groups is 2"),
        ({"scoring": "tanh"}, "scoring is 'tanh'"),
        ({"bias": torch.ones(3)}, "bias has shape"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        route(torch.ones(2, 12), **{"topk": 2} | change)
