"""One compiled or captured graph takes any padding and packing, and asserts on none."""

import pytest
import torch
from transformers import DynamicCache

from tests.hf import rows, tiny

pytestmark = pytest.mark.compiles
SHALLOW = {
    "gpt_oss": dict(num_hidden_layers=1),
    "falcon_h1": dict(num_hidden_layers=1),
    "deepseek_v32": dict(num_hidden_layers=1),
    "deepseek_v4": dict(
        num_hidden_layers=1, layer_types=["compressed_sparse_attention"], mlp_layer_types=["moe"]
    ),
}
HYBRIDS = {
    "falcon_h1": SHALLOW["falcon_h1"],
    "qwen3_5_text": dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]),
}
PLAIN = {
    "mamba2": dict(num_hidden_layers=1),
    "gpt2": dict(num_hidden_layers=1, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0),
}


def counting(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return backend


@pytest.mark.parametrize(
    ("name", "mark", "checkpointing"),
    [
        ("falcon_h1", "position_ids", False),
        pytest.param("gpt_oss", "cu_seq_lens_q", False, marks=pytest.mark.slow),
        pytest.param("mamba2", "position_ids", True, marks=pytest.mark.slow),
        # With the `kernels` package installed, stock rotary attention breaks a checkpointed graph.
        ("gpt2", "position_ids", True),
        pytest.param("deepseek_v32", "attention_mask", True, marks=pytest.mark.slow),
        pytest.param("deepseek_v4", "seq_idx", False, marks=pytest.mark.slow),
    ],
)
def test_training_makes_one_graph(name, mark, checkpointing):
    stock, graphs = tiny.build(name, use_cache=False, **(SHALLOW | PLAIN)[name]), []
    model = tiny.patched(stock).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # transformers' own hook breaks the graph
    # Without `fullgraph`, as Trainer compiles. Dynamo then allows less without a break.
    compiled = torch.compile(model, backend=counting(graphs))
    batches = [rows.draw(0), rows.draw(1, holes=False), rows.draw(2, documents=1)]
    for drawn in batches[: 1 if mark == "cu_seq_lens_q" else None]:
        rows.check_backward(model, stock, drawn, mark, compiled)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "falcon_h1")) for name in SHALLOW],
)
@torch.no_grad()
def test_a_compiled_pass_takes_documents_or_fills_a_cache(name):
    stock = tiny.build(name, **SHALLOW[name])
    model = tiny.patched(stock)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    rows.check_logits(compiled, stock, rows.draw(0))

    drawn, logits, cache = rows.draw(1, documents=1, length=45), [], {}
    for piece in slice(44), slice(44, 45):
        out = compiled(
            input_ids=drawn.ids[:, piece].contiguous(),
            attention_mask=drawn.real[:, : piece.stop].long(),
            position_ids=drawn.positions[:, piece].contiguous(),
            **cache,
        )
        cache = {tiny.CACHE: out[tiny.CACHE]}
        logits.append(out.logits)
    assert isinstance(cache[tiny.CACHE], DynamicCache)
    tiny.assert_close(torch.cat(logits, 1)[drawn.real], rows.alone(stock, drawn))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "checkpointing"), [("inductor", False), ("aot_eager", True)])
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_trains(name, backend, checkpointing):
    stock = tiny.build(name, use_cache=False, **HYBRIDS[name])
    model = tiny.patched(stock).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    compiled = torch.compile(model, backend=backend)
    for drawn in rows.draw(0), rows.draw(1, documents=1, holes=False):
        rows.check_backward(model, stock, drawn, call=compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*HYBRIDS, "deepseek_v32"])
@torch.no_grad()
def test_a_captured_pass_replays_on_other_documents(name):
    stock = tiny.build(name, use_cache=False, **(SHALLOW | HYBRIDS)[name])
    model, inputs = tiny.patched(stock), rows.draw(0).marked_by("position_ids")
    model(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = model(**inputs).logits
    drawn = rows.draw(1)
    for key, value in drawn.marked_by("position_ids").items():
        inputs[key].copy_(value)
    graph.replay()
    tiny.assert_close(out[drawn.real], rows.alone(stock, drawn))
