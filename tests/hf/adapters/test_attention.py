"""A patched model's attention dropout, against the stock model's with the same masks."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from mixkern.hf.architectures import ARCHITECTURES
from mixkern.ops.attention.reference import dropout_factors
from tests.hf import tiny
from tests.hf.survey import small_config

RATES = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")


def with_our_masks(dropout):
    def replaced(x, p=0.5, training=True, inplace=False):
        if x.ndim != 4 or not (training and p):
            return dropout(x, p, training, inplace)
        return x * dropout_factors(torch.randint(2**32, (2,), device=x.device), p, *x.shape).to(x)

    return replaced


def check_training(stock, inputs, checkpointing=False):
    model = tiny.patched(stock.train())
    if checkpointing:
        model.gradient_checkpointing_enable()
    torch.manual_seed(1)
    out = model(**inputs, use_cache=False).logits
    torch.manual_seed(1)
    with mock.patch.object(F, "dropout", with_our_masks(F.dropout)):
        expected = stock(**inputs, use_cache=False).logits
    tiny.assert_close(out, expected)
    tiny.compare_gradients(model, out, stock, expected)


def whole_rows():
    return {"input_ids": tiny.batch(lengths=(19, 19))[0]}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_gpt2_trains_with_its_default_rates(packed, checkpointing):
    stock = tiny.from_config(small_config("gpt2"))
    assert stock.config.attn_pdrop == 0.1
    check_training(stock, tiny.packed()[0] if packed else whole_rows(), checkpointing)


def test_nothing_is_dropped_in_evaluation():
    stock = tiny.build("llama", attention_dropout=0.1)
    tiny.check_logits(tiny.patched(stock), stock, "left")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, row in ARCHITECTURES.items() if not row.classes])
def test_every_dense_architecture_passes_its_rate_on(name):
    if name == "diffllama":
        pytest.skip("transformers gives it no dropout")
    if name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        pytest.skip("transformers gives it no head of its own")
    config = small_config(name)
    for settings in config, getattr(config, "attn_config", None):
        for rate in RATES:
            if hasattr(settings, rate):
                setattr(settings, rate, 0.3)
    stock = tiny.from_config(config)
    if name.startswith("gemma4"):  # its logits are not scaled, and stock itself would err by 1e-4
        for layer in stock.model.layers:
            layer.self_attn.q_norm.weight.data /= 4
    check_training(stock, whole_rows())
