"""Attention against implementations made elsewhere."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from mixkern import attention
from tests.ops.attention.cases import inputs
from tests.support import BACKENDS, DEVICE, assert_accurate, randn

backends = pytest.mark.parametrize("backend", [*BACKENDS, "reference"])


def heads_first(*tensors):
    return [x.transpose(1, 2).double() for x in tensors]


def sliding_mask(length, window):
    keep = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril().triu(1 - window)
    return torch.where(keep, 0, -torch.inf)[None, None]


@backends
def test_pytorch(backend):
    q, k, v, _ = inputs().values()
    bias = randn(4, 70, 90)
    expected = scaled_dot_product_attention(*heads_first(q, k, v), bias.double(), enable_gqa=True)
    out = attention(q, k, v, bias=bias, backend=backend)
    assert_accurate(out, expected.transpose(1, 2), q.dtype)


@backends
def test_gpt_oss(backend):
    model = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    q, k, v, sinks = inputs(Tk=70).values()
    layer = SimpleNamespace(num_key_value_groups=2, sinks=sinks.double(), training=False)
    expected, _ = model.eager_attention_forward(
        layer, *heads_first(q, k, v), sliding_mask(70, 16), scaling=0.125
    )
    out = attention(q, k, v, causal=True, window=16, sinks=sinks, backend=backend)
    assert_accurate(out, expected, q.dtype)


@backends
def test_gemma2(backend):
    model = pytest.importorskip("transformers.models.gemma2.modeling_gemma2")
    q, k, v, _ = inputs(Tk=70).values()
    layer = SimpleNamespace(num_key_value_groups=2, training=False)
    expected, _ = model.eager_attention_forward(
        layer, *heads_first(q, k, v), sliding_mask(70, 16), scaling=0.5, softcap=2.0
    )
    out = attention(q, k, v, causal=True, window=16, scale=0.5, softcap=2.0, backend=backend)
    assert_accurate(out, expected, q.dtype)
