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


@backends
@pytest.mark.parametrize(
    "options",
    [{"softcap": 2.0}, {"smooth_softmax": True}, {"window": 16}, {"sinks": True, "window": 16}],
    ids=str,
)
def test_onnxruntime(backend, options):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    q, k, v, sinks = inputs(B=1, Tk=70).values()
    feed = {name: x.flatten(2).float() for name, x in {"q": q, "k": k, "v": v}.items()}
    feed |= {"last": torch.tensor([69]).int(), "total": torch.tensor(70).int()}
    names = ["q", "k", "v", "", "", "last", "total"]
    if "sinks" in options:
        options, feed = options | {"sinks": sinks}, feed | {"sinks": sinks}
        names += ["", "", "", "", "sinks"]
    feed = {name: x.cpu().numpy() for name, x in feed.items()}

    make = onnx.helper
    node = make.make_node(
        "GroupQueryAttention",
        names,
        ["out", "present_k", "present_v"],
        domain="com.microsoft",
        num_heads=4,
        kv_num_heads=2,
        softcap=options.get("softcap", 0.0),
        smooth_softmax=int("smooth_softmax" in options),
        local_window_size=options.get("window", -1),
    )
    graph = make.make_graph(
        [node],
        "attention",
        [
            make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        [make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in node.output],
    )
    opsets = [make.make_opsetid("", 21), make.make_opsetid("com.microsoft", 1)]
    model = make.make_model(graph, opset_imports=opsets, ir_version=10)
    session = runtime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    expected = torch.from_numpy(session.run(["out"], feed)[0]).unflatten(2, (4, 64))
    assert_accurate(attention(q, k, v, causal=True, **options, backend=backend), expected, q.dtype)
