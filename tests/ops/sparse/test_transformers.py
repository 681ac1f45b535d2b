"""Against the eager DeepSeek-V4 layers of transformers, which share no code with the references."""

from types import SimpleNamespace

import pytest
import torch

import mixkern
from tests.support import BACKENDS, DEVICE, assert_accurate, randn

v4 = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
@pytest.mark.op("indexer", "topk")
def test_indexer(backend):
    config = SimpleNamespace(index_head_dim=32, index_n_heads=16, hidden_size=24)
    scorer = v4.DeepseekV4IndexerScorer(config).to(DEVICE)
    q, k = randn(7, 16, 32, dtype=torch.float16), randn(90, 32, dtype=torch.float16)
    hidden = randn(7, 24)
    scores = mixkern.indexer_scores(q, k, scorer.weights_proj(hidden), backend=backend)
    assert_accurate(scores, scorer(q[None], k[None], hidden[None])[0], torch.float32)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
@pytest.mark.op("sparse_attention")
def test_attention(backend):
    q, kv, sinks = randn(7, 4, 32).half(), randn(60, 32).half(), randn(4)
    indices = mixkern.select_topk(randn(7, 60), 20, backend="reference")
    mask = torch.full((7, 60), -torch.inf, device=DEVICE).scatter(1, indices.long(), 0)
    layer = SimpleNamespace(num_key_value_groups=4, sinks=sinks, training=False)
    rows = kv.float()[None, None]
    expected, _ = v4.eager_attention_forward(
        layer, q.float().transpose(0, 1)[None], rows, rows, mask, 32**-0.5
    )
    out = mixkern.sparse_attention(q, kv, indices, sinks=sinks, backend=backend)
    assert_accurate(out, expected[0], torch.float16)


@pytest.mark.op("sparse_attention")
def test_output_projection():
    grouped = v4.DeepseekV4GroupedLinear(16, 3 * 5, 3).to(DEVICE)
    o, wo_b = randn(2, 7, 6, 8), randn(9, 15)
    out = mixkern.grouped_output_lora(o, grouped.weight.view(3, 5, 16), wo_b)
    assert_accurate(out, grouped(o.view(2, 7, 3, 16)).flatten(2) @ wo_b.T, torch.float32)
