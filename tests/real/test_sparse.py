"""SmolLM2 has no indexer, so its heads stand in: real queries score, pick and read real keys."""

import pytest
import torch

import mixkern
from mixkern._core.accuracy import relative_error
from tests.real.capture import TOKENS
from tests.support import BACKENDS, DEVICE, assert_accurate, check_against_reference

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
TOPK = 48


@pytest.fixture
def indexer(real):
    """Two layers side by side, in DeepSeek's shape: 12 tokens of 64 heads of 128, and 768 keys."""
    q, k = (torch.cat([real[f"{x}.0"], real[f"{x}.17"]], -1) for x in "qk")
    weights = real["v.17"][-12:, 0].float()
    end = torch.linspace(20, 768, 12).to(DEVICE, torch.int32)
    return dict(q=q.view(-1, 64, 128)[::3], k=k.view(-1, 128), weights=weights, end=end)


def test_indexer_scores(indexer, backend):
    check_against_reference(mixkern.indexer_scores, indexer, backend)


def test_fp8_indexer_scores(indexer, backend):
    k_scale = indexer["k"].float().abs().amax(1) / 448
    indexer["k"] = (indexer["k"] / k_scale[:, None]).to(torch.float8_e4m3fn)
    indexer["q"] = indexer["q"].to(torch.float8_e4m3fn)
    out, expected = (
        mixkern.indexer_scores(**indexer, k_scale=k_scale, backend=b)
        for b in (backend, "reference")
    )
    assert relative_error(out, expected) <= 2e-3


def test_select_topk(indexer, backend):
    scores = mixkern.indexer_scores(**indexer, backend="reference")
    out, expected = (
        mixkern.select_topk(scores, TOPK, end=indexer["end"], backend=b)
        for b in (backend, "reference")
    )
    assert torch.equal(out, expected)


def test_indexer_topk(indexer, backend):
    scores = mixkern.indexer_scores(**indexer, backend=backend)
    expected = mixkern.select_topk(scores, TOPK, end=indexer["end"], backend="reference")
    assert torch.equal(mixkern.indexer_topk(**indexer, topk=TOPK, backend=backend), expected)


@pytest.mark.parametrize("width", [512, 576])
def test_sparse_attention_in_deepseeks_shapes(real, width, backend):
    kv = torch.cat([real["k.17"], real["k.0"], real["v.17"]], 1).flatten(1)
    tensors = dict(
        q=real["q.17"].view(4, 64, 576)[..., :width],
        kv=kv[:, :width],
        indices=torch.randint(-1, TOKENS, (4, 128)).to(DEVICE, torch.int32),
        sinks=torch.linspace(-4, 8, 64, device=DEVICE),
    )
    check_against_reference(mixkern.sparse_attention, tensors, backend, v_dim=512, return_lse=True)


def test_naming_every_key_of_a_window_is_dense_attention(real, backend):
    q, kv = real["q.17"][-24:], real["k.17"][:, 0]
    indices = (torch.arange(TOKENS)[-24:, None] - torch.arange(TOPK)).to(DEVICE)
    keys = kv[None, :, None].double()
    expected = mixkern.attention(
        q[None].double(), keys, keys, causal=True, window=TOPK, backend="reference"
    )
    out = mixkern.sparse_attention(q, kv, indices, backend=backend)
    assert_accurate(out, expected[0], q.dtype)
