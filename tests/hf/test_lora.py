"""PEFT's LoRA, added before or after `patch`."""

import copy

import pytest
import torch

import mixkern
from tests.hf import tiny
from tests.hf.test_loading import write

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
