"""What `patch` and `unpatch` change, and what they leave alone."""

import copy
import gc
import inspect
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModel, LlamaForCausalLM, LlamaForSequenceClassification, LlamaModel

import mixkern
from mixkern.hf.adapters import attention as adapter
from tests.hf import rows, tiny
from tests.support import DEVICE


def calls(model):
    """How many layers call mixkern in a forward pass."""
    with mock.patch.object(adapter, "attention", wraps=mixkern.attention) as attention:
        model(tiny.batch(lengths=(5,))[0])
    return attention.call_count


def test_report():
    report = mixkern.patch(tiny.build("gpt_oss"))
    layers = [f"model.layers.{i}.{x}" for i in range(3) for x in ("self_attn", "mlp.experts")]
    assert tiny.on_mixkern(report, "attention", "moe_experts") == layers
    assert "3 x GptOssExperts -> mixkern.moe_experts" in str(report)
    assert "GptOssForCausalLM" in str(report)
    assert "3 x GptOssAttention -> mixkern.attention" in str(report)


def test_parameters_stay():
    model = tiny.build("gpt_oss")
    before = model.state_dict(keep_vars=True)
    mixkern.patch(model)
    after = model.state_dict(keep_vars=True)
    assert list(before) == list(after)
    assert all(before[key] is after[key] for key in before)


def test_a_model_that_shares_the_config_is_untouched():
    model = tiny.build("llama")
    twin = LlamaForCausalLM(model.config).to(DEVICE)
    assert twin.config is model.config
    mixkern.patch(model)
    assert (calls(model), calls(twin)) == (3, 0)
    assert twin.config._attn_implementation == "eager"
    assert model.config is model.model.layers[0].self_attn.config


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_unpatch_undoes_any_number_of_patches(implementation):
    model = tiny.build("llama")
    model.set_attn_implementation(implementation)
    ids, mask = tiny.batch()
    before = tiny.logits(model, ids, mask)
    assert mixkern.patch(model) == mixkern.patch(model)
    assert calls(model) == 3
    for _ in range(2):
        mixkern.unpatch(model)
        assert model.config._attn_implementation == implementation
        assert type(model.model) is LlamaModel
        assert torch.equal(tiny.logits(model, ids, mask), before)


def test_unpatch_keeps_changes_to_the_config():
    model = tiny.patched(tiny.build("llama"))
    model.resize_token_embeddings(100, mean_resizing=False)
    mixkern.unpatch(model)
    assert model.config.vocab_size == 100


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_patched_and_independent(clone):
    model = tiny.patched(tiny.build("llama"))
    twin = clone(model)
    assert calls(twin) == 3
    mixkern.unpatch(twin)
    assert (calls(model), calls(twin)) == (3, 0)


def test_choosing_another_attention_is_refused():
    model = tiny.patched(tiny.build("llama"))
    model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match="another attention implementation"):
        model(tiny.batch()[0])


@pytest.mark.parametrize(
    "make",
    [
        AutoModel.from_config,
        LlamaForSequenceClassification,
        lambda config: torch.nn.Sequential(LlamaForCausalLM(config)),
    ],
    ids=["bare", "classifier", "wrapped"],
)
def test_other_heads_and_wrappers(make):
    model = make(tiny.build("llama").config).to(DEVICE)
    mixkern.patch(model)
    assert calls(model) == 3
    mixkern.unpatch(model)
    assert calls(model) == 0


def test_importing_mixkern_does_not_import_transformers():
    code = "import sys, mixkern; mixkern.patch; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(mixkern.__file__).parents[1])


@pytest.mark.parametrize("name", tiny.MODELS)
def test_unpatch_leaves_no_trace(name):
    stock = tiny.build(name)
    model = tiny.patched(stock)
    assert repr(model) == repr(stock)
    assert inspect.signature(model.base_model.forward) == inspect.signature(
        stock.base_model.forward
    )
    mixkern.unpatch(model)
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
        if hasattr(theirs, "config"):
            assert ours.config is model.config


@pytest.mark.parametrize("name", tiny.KINDS)
def test_deleting_a_model_frees_its_weights_at_once(name):
    model = tiny.patched(tiny.build(name))
    model.generate(tiny.batch(lengths=(5,))[0], max_new_tokens=2)
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.collect()
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_a_pickled_model_runs_in_a_new_process(tmp_path):
    drawn, cases = rows.draw(0), []
    for name in ("gpt_oss", "falcon_h1", "deepseek_v32"):
        stock = tiny.build(name)
        with torch.no_grad():
            cases.append((tiny.patched(stock).cpu(), rows.alone(stock, drawn).cpu()))
    inputs = {name: x.cpu() for name, x in drawn.marked_by("position_ids").items()}
    torch.save((cases, inputs), tmp_path / "models.pt")
    code = """
import torch
cases, inputs = torch.load("models.pt", weights_only=False)
for model, expected in cases:
    out = model(**inputs).logits[inputs["attention_mask"].bool()]
    assert (out - expected).norm() < 1e-4 * expected.norm()
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path, env=environment)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("llama", dict(head_dim=520), "its head size is 520"),
        ("falcon_h1", dict(mamba_d_conv=9), "its filter width is 9"),
        ("deepseek_v32", dict(kv_lora_rank=640), "its latent size is 656"),
    ],
)
def test_the_report_says_which_layers_miss_the_kernels(name, settings, reason):
    assert "without" not in str(mixkern.patch(tiny.build(name)))
    assert f"without the GPU kernels: {reason}" in str(mixkern.patch(tiny.build(name, **settings)))
    assert "do not compute in float64" in str(mixkern.patch(tiny.build(name).double()))
