"""PEFT's methods, added before or after `patch`."""

import copy

import pytest
import torch

import mixkern
from tests.hf import rows, tiny
from tests.hf.checkpoints.written import write

peft = pytest.importorskip("peft")

TARGETS = {
    "gpt_oss": dict(
        target_modules=["q_proj", "v_proj"],
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    ),
    "bamba": dict(target_modules="all-linear"),
    "mamba2": dict(target_modules=["in_proj"]),
}


def with_lora(model, **targets):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **targets))


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("name", TARGETS)
def test_logits_and_gradients(name, patch_first):
    stock = tiny.build(name)
    model = with_lora(tiny.patched(stock) if patch_first else copy.deepcopy(stock), **TARGETS[name])
    if not patch_first:
        mixkern.patch(model)
    stock = with_lora(stock, **TARGETS[name])
    tiny.check_logits(model, stock, "left")
    tiny.check_gradients(model, stock, "packed")


def test_around_quantized_experts(tmp_path):
    stock = with_lora(write("gpt_oss", tmp_path), target_modules=["q_proj"])
    model = mixkern.from_pretrained(tmp_path).to(stock.device)
    tiny.check_gradients(with_lora(model, target_modules=["q_proj"]), stock, "right")


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("granitemoehybrid", peft.LNTuningConfig(target_modules=["mamba.norm"])),
        (
            "granitemoehybrid",
            peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["conv1d", "mamba.norm"]),
        ),
        ("deepseek_v32", peft.IA3Config(target_modules=["kv_b_proj"], feedforward_modules=[])),
        ("deepseek_v32", peft.LoraConfig(target_modules=["kv_b_proj"], use_dora=True)),
        (
            "deepseek_v4",
            peft.LoraConfig(target_modules=["q_a_proj"], modules_to_save=["compressor.kv_norm"]),
        ),
    ],
    ids=["layer norms", "whole modules", "IA3", "DoRA", "compressor"],
)
def test_other_methods(name, config, patch_first):
    def adapted(model):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, copy.deepcopy(config))
        for weight in model.parameters():
            if weight.requires_grad:  # so that the base layer no longer gives the same
                weight.data.add_(0.1 * torch.randn_like(weight))
        return model

    stock = tiny.build(name)
    model = adapted(tiny.patched(stock) if patch_first else copy.deepcopy(stock))
    mixkern.patch(model)
    rows.check_backward(model, adapted(stock), rows.draw(0))


@pytest.mark.parametrize("name", ["gemma2", "granitemoehybrid", "deepseek_v32"])
def test_prompt_tuning_with_left_padding(name):
    """The virtual tokens come before the padding."""
    stock, (ids, mask) = tiny.build(name), tiny.batch()
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(tiny.patched(stock), config)
    out = model(input_ids=ids, attention_mask=mask).logits
    prompt = model.get_prompt(3)
    embeds = torch.cat([prompt, stock.get_input_embeddings()(ids)], 1)
    real = torch.nn.functional.pad(mask, (3, 0), value=1).bool()
    if name in tiny.RECURRENT:  # it has no positions
        logits = [
            stock(inputs_embeds=x[keep][None]).logits[0]
            for x, keep in zip(embeds, real, strict=True)
        ]
        expected = torch.cat(logits)
    else:
        expected = stock(inputs_embeds=embeds, attention_mask=real.long()).logits[real]
    tiny.assert_close(out[real], expected)


def test_an_embedding_model_keeps_documents_apart():
    stock, (inputs, ids, mask) = tiny.build("falcon_h1").model, tiny.packed()
    model = with_lora(
        tiny.patched(stock), target_modules=["q_proj"], task_type="FEATURE_EXTRACTION"
    )
    stock = with_lora(stock, target_modules=["q_proj"], task_type="FEATURE_EXTRACTION")
    expected = stock(input_ids=ids, attention_mask=mask).last_hidden_state[mask.bool()]
    tiny.assert_close(model(**inputs).last_hidden_state[0], expected)


def test_lora_on_a_mixers_convolution_is_refused():
    model = tiny.patched(tiny.build("granitemoehybrid"))
    groups = model.model.layers[0].mamba.conv1d.groups
    model = peft.get_peft_model(model, peft.LoraConfig(r=groups, target_modules=["conv1d"]))
    with pytest.raises(ValueError, match="adapter on a mixer's conv1d"):
        model(tiny.batch()[0])
