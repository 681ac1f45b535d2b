"""What is particular to the layers of the gated delta rule, and to short convolutions."""

import copy
import types
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import CompileConfig

import mixkern
from mixkern._core.accuracy import relative_error
from mixkern.hf.adapters import delta, gated_norm, recurrence
from mixkern.hf.adapters.deepseek import pooled
from tests.hf import rows, tiny
from tests.hf.adapters.test_layers import calls
from tests.hf.adapters.test_peft import with_lora
from tests.hf.inputs.test_graphs import counting

# In a list, a name escapes `tiny.SLOW`.
quick = pytest.mark.parametrize("names", [[name] for name in tiny.DELTA], ids=tiny.DELTA)


@quick
def test_training_and_generating(names):
    stock = tiny.build(*names)
    model = tiny.patched(stock)
    tiny.check_pieces(model, stock)
    tiny.check_generation(model, stock)
    rows.check_backward(model.train(), stock, rows.draw(5))


@quick
def test_what_runs_on_mixkern(names):
    found = calls(tiny.patched(tiny.build(*names)).train())
    assert found["delta_rule"] == 2 and {"causal_conv1d", "norm", "glu"} <= found.keys()
    report = mixkern.patch(tiny.build(*names))
    assert len(tiny.on_mixkern(report, "gated_rms_norm")) == 2
    assert not tiny.on_mixkern(report, "grouped_matmul") and not report.left


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_5_text", dict(hidden_act="gelu", linear_conv_kernel_dim=2)),
        ("qwen3_next", dict(linear_num_value_heads=2)),
        ("olmo_hybrid", dict(linear_allow_neg_eigval=False, rope_parameters={"rope_theta": None})),
        ("bailing_hybrid", dict(kda_safe_gate=False, expert_swiglu_limit_list=[0, 0.5, 0])),
    ],
)
def test_settings(name, settings):
    stock = tiny.build(name, **settings)
    tiny.check_generation(tiny.patched(stock), stock)
    tiny.check_gradients(tiny.patched(stock), stock, "packed")


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("name", [*tiny.DELTA, "glm5_next_text", "lfm2_moe"])
def test_lora_on_every_projection(name, patch_first):
    stock = tiny.build(name)
    names = [path for path, x in stock.named_modules() if type(x) is torch.nn.Linear]
    model = tiny.patched(stock) if patch_first else copy.deepcopy(stock)
    model, stock = (with_lora(one, target_modules=names[:-1]) for one in (model, stock))
    if not patch_first:
        mixkern.patch(model)
    tiny.check_generation(model, stock)
    rows.check_backward(model.train(), stock, rows.draw(0))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*tiny.DELTA, "glm5_next_text", "lfm2"])
def test_on_the_kernels(name, monkeypatch):
    """They get views of projections, runs of one filter, and a cache's own tensors."""
    pytest.importorskip("triton")
    for module in delta, gated_norm, pooled, recurrence:
        for key in vars(module).keys() & set(mixkern.__all__):
            monkeypatch.setattr(module, key, partial(getattr(module, key), backend="triton"))
    stock = tiny.build(name)
    model = tiny.patched(stock)
    tiny.check_generation(model, stock, (13, 5), steps=2)
    rows.check_backward(model.train(), stock, rows.draw(5, documents=2, length=24))


@pytest.mark.skipif(tiny.CACHE != "cache", reason="transformers 5.17 cannot roll a state back")
@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear", "lfm2"])
def test_assisted_generation_rolls_the_state_back(name):
    stock, assistant = tiny.build(name), tiny.build("llama")
    ids = tiny.batch(lengths=(33,))[0] % 4 + 3
    assistant.generation_config.assistant_confidence_threshold = 0.0
    assistant.generation_config.num_assistant_tokens = 3
    out = tiny.patched(stock).generate(ids, max_new_tokens=8, assistant_model=assistant)
    assert torch.equal(out, stock.generate(ids, max_new_tokens=8, use_cache=False))


@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear", "lfm2"])
@torch.no_grad()
def test_stock_and_patched_models_continue_each_others_caches(name):
    stock, ids = tiny.build(name), tiny.batch(lengths=(20,))[0]
    model, cache, pieces = tiny.patched(stock), None, []
    for one, piece in zip([stock, model] * 3, ids.split([9, 1, 1, 7, 1, 1], 1), strict=True):
        out = one(piece, use_cache=True, **{tiny.CACHE: cache})
        cache = out[tiny.CACHE]
        pieces.append(out.logits)
    tiny.assert_close(torch.cat(pieces, 1), stock(ids).logits)


def test_gradients_pass_through_a_cache():
    stock = tiny.build("qwen3_5_text")
    model, ids = tiny.patched(stock), tiny.batch(lengths=(33,))[0]
    cache = model(ids[:, :-1], use_cache=True)[tiny.CACHE]
    out = model(ids[:, -1:], use_cache=True, **{tiny.CACHE: cache}).logits
    tiny.compare_gradients(model, out, stock, stock(ids, use_cache=False).logits[:, -1:])


@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear"])
def test_float64(name):
    """The stock layers round to float32 inside."""
    stock = tiny.build(name).double()
    rows.check_backward(tiny.patched(stock).train(), stock, rows.draw(0))


def test_a_channel_that_forgets_at_once_has_finite_gradients():
    stock, ids = tiny.build("kimi_linear"), tiny.batch(lengths=(9,))[0]
    stock.model.layers[0].self_attn.forget_gate.dt_bias.data[0] = 100
    model = tiny.patched(stock)
    out = model(ids, labels=ids)
    out.loss.backward()
    tiny.assert_close(out.logits, stock(ids).logits)
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_gated_norm_from_the_hub_keeps_running(patch_first):
    stock = tiny.build("qwen3_5_text")
    model = tiny.patched(stock) if patch_first else copy.deepcopy(stock)
    for one in model, stock:
        norm = one.model.layers[0].linear_attn.norm
        norm.forward = types.MethodType(lambda norm, x, gate: norm.weight * x * gate, norm)
    if not patch_first:
        assert "1 x Qwen3_5RMSNormGated left stock" in str(mixkern.patch(model))
    tiny.check_logits(model, stock, "left")


@pytest.mark.parametrize(("name", "part"), [("qwen3_5_text", "linear_attn"), ("lfm2", "conv")])
def test_a_mixer_of_another_class_refuses_the_model(name, part):
    model = tiny.build(name)
    setattr(model.model.layers[2], part, torch.nn.Identity())
    with pytest.raises(ValueError, match=f"model.layers.2.{part}"):
        mixkern.patch(model)


def test_a_gated_norm_follows_a_later_setting():
    stock = tiny.build("qwen3_5_text")
    model, ids = tiny.patched(stock), tiny.batch(lengths=(9,))[0]
    before = stock(ids).logits
    for one in model, stock:
        one.model.layers[0].linear_attn.norm.variance_epsilon = 0.5
    tiny.assert_close(model(ids).logits, stock(ids).logits)
    assert relative_error(model(ids).logits, before) > 0.01


@pytest.mark.parametrize("names", [["qwen3_5_text"], ["olmo_hybrid"]], ids="".join)
def test_a_mixer_writes_activations_only_in_its_products_and_operations(names):
    class Writers(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            if not function.is_view and any(x.numel() > 33 * 4 for x in tree_leaves(out)):
                seen.add(function.overloadpacket.__name__)
            return out

    model, seen, mode = tiny.patched(tiny.build(*names)).bfloat16().train(), set(), Writers()
    mixer = model.model.layers[0].linear_attn
    mixer.register_forward_pre_hook(lambda *_: mode.__enter__() and None)
    mixer.register_forward_hook(lambda *_: mode.__exit__(None, None, None))
    model(tiny.batch(lengths=(33,))[0], use_cache=False)
    assert seen - {"_unsafe_view"} == {"mm", "causal_conv1d", "delta_rule", "norm"}


@pytest.mark.compiles
@pytest.mark.parametrize("checkpointing", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name",
    ["qwen3_5_text", "qwen3_next", "olmo_hybrid", "kimi_linear", "glm5_next_text", "lfm2_moe"],
)
def test_training_makes_one_graph(name, checkpointing):
    stock, graphs = tiny.build(name, use_cache=False), []
    stock.config.num_hidden_layers = depth = 2 if name in tiny.SPARSE else 1
    del stock.model.layers[depth:]
    model = tiny.patched(stock).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # transformers' own hook breaks the graph
    compiled = torch.compile(model, backend=counting(graphs))
    for drawn in rows.draw(0), rows.draw(2, documents=1, holes=False):
        rows.check_backward(model, stock, drawn, call=compiled)
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear", "lfm2"])
def test_static_generation_compiles_once(name):
    stock, graphs = tiny.build(name), []
    config = CompileConfig(fullgraph=True, backend=counting(graphs), mode=None)
    config._compile_all_devices = True
    options = dict(cache_implementation="static", compile_config=config, disable_compile=False)
    tiny.check_generation(tiny.patched(stock), stock, (17, 9), **options)
    assert len(graphs) == 1
