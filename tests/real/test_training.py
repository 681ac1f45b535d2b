"""Fifty steps of training, against the stock model on the same batches."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import mixkern
from tests.real.capture import MODEL, download
from tests.support import DEVICE

STEPS, TEXT = 50, "".join(topics.values())  # Python's language reference
each_method = pytest.mark.parametrize("method", ["lora", "full"])


def curve(model, batches, rate, mixed):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.AdamW(weights, lr=rate), []
    for ids in batches:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def check_curves(stock, method, ids, shape, rate, mixed):
    if method == "lora":
        peft = pytest.importorskip("peft")
        stock = peft.get_peft_model(stock, peft.LoraConfig(r=16, target_modules="all-linear"))
        rate *= 10
    starts = torch.randint(len(ids) - shape[1], (STEPS, shape[0], 1))
    batches = torch.tensor(ids)[starts + torch.arange(shape[1])].to(DEVICE)
    trained = copy.deepcopy(stock.to(DEVICE).train())
    expected, gaps = curve(trained, batches, rate, mixed), []
    assert trained(batches[0], labels=batches[0]).loss < 0.95 * expected[0]
    for fp8 in False, True:
        mixkern.patch(trained := copy.deepcopy(stock), fused_loss=True, fp8=fp8)
        gaps.append((curve(trained, batches, rate, mixed) / expected - 1).abs())
        print(
            f"{method}, {fp8=}: from stock by {gaps[-1].mean():.4%}, at most {gaps[-1].max():.4%}"
        )
    assert gaps[0].max() <= (5e-3 if mixed else 1e-3) and gaps[1].max() <= 0.02


@pytest.mark.download
@pytest.mark.slow
@each_method
def test_smollm2_follows_stocks_loss(method):
    try:
        folder = download()
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(folder)(TEXT, verbose=False).input_ids
    check_curves(stock, method, ids, (4, 128), 2e-5, mixed=False)


@pytest.mark.gpu
@each_method
def test_a_new_model_follows_stocks_loss_in_mixed_precision(method):
    """It needs no download, and is large enough for Hopper's kernels."""
    sizes = dict(hidden_size=1024, intermediate_size=2048, num_hidden_layers=2, vocab_size=256)
    config = AutoConfig.for_model("qwen3", num_attention_heads=8, num_key_value_heads=4, **sizes)
    stock = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    check_curves(stock, method, list(TEXT.encode()), (8, 512), 2e-5, mixed=True)
