"""Norms, rotations and MLPs: which are taken, and that they stay right whatever follows `patch`."""

import collections
import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CONFIG_MAPPING
from transformers.models.llama import modeling_llama
from transformers.models.qwen3 import modeling_qwen3

import mixkern
from mixkern._core.accuracy import relative_error
from mixkern.hf.adapters import probing
from tests.hf import survey, tiny
from tests.support import DEVICE


def build(name, **settings):
    return tiny.from_config(survey.small_config(name, **settings))


def qwen3(**settings):
    return tiny.build("qwen3", num_hidden_layers=1, **settings)


def calls(model, ids=None):
    """How often a pass calls each of mixkern's ops but attention, and how often it adds."""

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "mixkern" or function is torch.ops.aten.add.Tensor:
                counts[function.overloadpacket.__name__] += torch.is_floating_point(args[0])
            return function(*args, **kwargs or {})

    counts = collections.Counter()
    ids = tiny.batch(lengths=(5,))[0] if ids is None else ids
    with Counting():
        model(ids)
    del counts["attention"]
    return dict(+counts)


def test_a_layer_is_two_norms_a_rotation_and_a_gate():
    stock = qwen3().train()
    model = tiny.patched(stock)
    assert calls(model) == {"norm": 2, "residual_norm": 1, "rotary": 1, "glu": 1, "add": 1}
    assert calls(pickle.loads(pickle.dumps(model))) == calls(model)
    assert set(calls(stock)) == {"add"}
    mixkern.unpatch(model)
    assert calls(model) == calls(stock)


@pytest.mark.parametrize(
    ("name", "taken"),
    [
        ("gemma3_text", {"norm", "rotary", "glu"}),  # an offset; GELU; norms after a transpose
        ("gemma4_text", {"norm", "rotary", "glu"}),  # no gain; q and k are turned apart
        ("glm4", {"norm", "rotary", "glu"}),  # adjacent pairs, in part; one input projection
        ("cohere", {"rotary", "glu"}),  # each angle twice in a row
        ("nanochat", {"norm", "rotary"}),  # it turns backwards
        ("youtu", {"norm", "rotary", "glu"}),  # pairs come out as halves
        ("gptj", set()),
    ],
)
def test_kinds_of_layer(name, taken):
    stock = build(name).train()
    model = tiny.patched(stock)
    assert set(calls(model)) - {"add", "residual_norm"} == taken
    tiny.check_gradients(model, stock, "packed")


@pytest.mark.parametrize(
    ("name", "settings", "left"),
    [
        ("seed_oss", dict(residual_dropout=0.0), []),
        ("seed_oss", dict(residual_dropout=1e-9), [0, 1, 2, 3]),
        ("gemma3n_text", dict(activation_sparsity_pattern=[0.0, 0.95, 0.0, 0.0]), [1]),
        ("llama", dict(hidden_act="gelu_10"), [0, 1, 2, 3]),  # it clips
        ("llama", dict(hidden_act="quick_gelu"), [0, 1, 2, 3]),
        ("bitnet", dict(hidden_act="silu"), [0, 1, 2, 3]),  # a norm follows the gate
    ],
)
def test_an_mlp_that_computes_something_else_is_left(name, settings, left):
    model = build(name, **settings)
    state = torch.get_rng_state()
    report = mixkern.patch(model)
    assert [entry.name for entry in report.left] == [f"model.layers.{i}.mlp" for i in left]
    assert len(tiny.on_mixkern(report, "glu")) == 4 - len(left)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_clamp_shows_however_wide():
    model = tiny.build("deepseek_v4", swiglu_limit=1e9)
    assert "DeepseekV4MLP left stock" in str(mixkern.patch(model))


def test_a_norm_of_another_kind_is_left():
    report = str(mixkern.patch(build("cohere")))
    assert "5 x CohereLayerNorm left stock: it is not a plain RMS norm" in report


def test_weights_are_not_read():
    expected = mixkern.patch(qwen3())
    with torch.device("meta"):
        model = modeling_qwen3.Qwen3ForCausalLM(tiny.config("qwen3", num_hidden_layers=1))
        assert mixkern.patch(model) == expected


def doubling(module):
    module.register_forward_hook(lambda _, args, out: 2 * out)


def doubling_gradients(module):
    module.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],))


def wrapping(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)


CHANGES = {
    **{
        f"{change.__name__} {path}": lambda layer, change=change, path=path: change(
            layer.get_submodule(path)
        )
        for change in (doubling, doubling_gradients, wrapping)
        for path in ("self_attn.k_norm", "post_attention_layernorm", "mlp.act_fn", "mlp.down_proj")
    },
    "another activation": lambda layer: setattr(layer.mlp, "act_fn", nn.Tanh()),
    "another norm": lambda layer: setattr(layer.self_attn, "q_norm", nn.Identity()),
    "another eps": lambda layer: setattr(layer.self_attn.q_norm, "variance_epsilon", 0.5),
    "a parametrization": lambda layer: nn.utils.parametrize.register_parametrization(
        layer.mlp.down_proj, "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_submodule_takes_effect(change, patch_first):
    stock = qwen3().train()
    model = tiny.patched(stock) if patch_first else copy.deepcopy(stock)
    for one in model, stock:
        CHANGES[change](one.model.layers[0])
    if not patch_first:
        mixkern.patch(model)
    tiny.check_gradients(model, stock, "right")


def test_a_setting_that_changes_after_patch_takes_effect():
    stock = build("exaone4")
    model = tiny.patched(stock)
    for one in model, stock:
        one.model.layers[0].self_attn.is_sliding = False  # which leaves out its rotation
    tiny.check_logits(model, stock, "left")


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_a_layer_whose_settings_choose_its_branch_fuses_its_sum(name):
    model = tiny.patched(tiny.build(name)).train()
    assert calls(model)["residual_norm"] == 3
    layer = model.model.layers[1]
    (setting,) = layer._mixkern_state.settings
    setattr(layer, setting, "sliding_attention")  # the same branch, but the probe never saw it
    if name == "lfm2" or tiny.CACHE == "cache":  # in 5.17 Qwen's layer then takes neither
        assert calls(model)["residual_norm"] == 2


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, x: x, {}),
        (lambda self, x: x if self.kind == "a" and not self.flag else -x, {"kind", "flag"}),
        (lambda self, x: x if self.kind is None else -x, {"kind"}),
        (lambda self, x: x if self.training else -x, None),
        (lambda self, x: x if x.flag else -x, None),
        (lambda self, x: x if x == self.kind else -x, None),
        (lambda self, x: x if self.kind == x else -x, None),
        (lambda self, x: x if (x if self.flag else self.kind) == "a" else -x, None),
        (lambda self, x: x if self.flag or x else -x, None),
    ],
)
def test_which_settings_choose_the_branches(forward, expected):
    found = probing.deciding(forward, (("kind", "a"), ("flag", True), ("other", 1)))
    assert found is None if expected is None else found.keys() == set(expected)


def test_a_layer_that_is_given_no_angles_still_normalizes_its_heads():
    if "ergo" not in CONFIG_MAPPING:
        pytest.skip("this transformers has no ergo")
    stock = build("ergo")
    tiny.check_logits(tiny.patched(stock), stock, "left")


@pytest.mark.parametrize("path", ["mlp", "post_attention_layernorm"])
def test_a_result_may_be_changed_in_place(path):
    stock = tiny.build("llama", num_hidden_layers=1, mlp_bias=True).train()
    stock.model.layers[0].get_submodule(path).register_forward_hook(lambda _, __, y: y.mul_(2))
    tiny.check_gradients(tiny.patched(stock), stock, "right")


def test_a_hook_on_every_module_runs():
    stock = qwen3().train()
    with nn.modules.module.register_module_forward_hook(
        lambda _, __, y: 1.1 * y if isinstance(y, torch.Tensor) else y
    ):
        tiny.check_gradients(tiny.patched(stock), stock, "right")


def test_a_rotation_that_is_replaced_after_patch_is_called(monkeypatch):
    stock, rotate = tiny.build("llama"), modeling_llama.apply_rotary_pos_emb
    model = tiny.patched(stock)
    assert modeling_llama.apply_rotary_pos_emb is rotate

    def slower(q, k, cos, sin):
        return rotate(q, k, cos, 0.5 * sin)

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", slower)
    tiny.check_logits(model, stock, "left")
    assert "LlamaAttention left stock: its rotation" in str(mixkern.patch(model))


def test_learned_frequencies_get_their_gradient():
    stock = qwen3()
    table = stock.model.rotary_emb
    table.forward = functools.partial(
        lambda table, x, positions: tuple(
            f((positions[..., None] * table.rates).repeat(1, 1, 2)) for f in (torch.cos, torch.sin)
        ),
        table,
    )
    table.rates = nn.Parameter(table.inv_freq.clone())
    model = tiny.patched(stock)
    tiny.check_gradients(model, stock, "right")
    assert model.model.rotary_emb.rates.grad.any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_runs_a_layer_twice(reentrant):
    stock = qwen3(use_cache=False).train()
    model, seen = tiny.patched(stock), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: seen.append(1))
    tiny.check_gradients(model, stock, "packed")
    assert len(seen) == 2


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", "olmo2"])
def test_autocast_gives_stocks_dtypes(name, weights):
    exact, ids = build(name).train(), tiny.batch(lengths=(33,))[0]
    stock = copy.deepcopy(exact).to(weights)
    outs = []
    for one in tiny.patched(stock), stock:
        with torch.autocast(DEVICE, torch.bfloat16):
            out = one(ids, use_cache=True, output_hidden_states=True)
        layer = out[tiny.CACHE].layers[0]
        dtypes = [x.dtype for x in (*out.hidden_states, layer.keys, layer.values)]
        outs.append((dtypes, relative_error(out.logits, exact(ids).logits)))
    (ours, error), (theirs, bound) = outs
    assert ours == theirs and error <= 2 * bound


def test_autocast_leaves_a_float32_norm_exact():
    stock, x = qwen3(), torch.randn(2, 5, 64, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        tiny.assert_close(tiny.patched(stock).model.norm(x), stock.model.norm(x))


def test_float64_runs_the_stock_code():
    stock = qwen3().double().train()
    model = tiny.patched(stock)
    assert calls(model) == calls(stock) | {"add": calls(model)["add"]}
    tiny.check_gradients(model, stock, "right")


@pytest.mark.compiles
def test_a_compiled_model_trains_as_one_graph():
    stock = qwen3(use_cache=False).train()
    model, ids = tiny.patched(stock), tiny.batch(lengths=(9,))[0]
    out = torch.compile(model, fullgraph=True, backend="aot_eager")(ids).logits
    tiny.compare_gradients(model, out, stock, stock(ids).logits)
