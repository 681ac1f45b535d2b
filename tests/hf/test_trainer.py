"""The fine-tuning example, packed and patched, against stock on the same documents unpacked."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.hf import tiny

pytest.importorskip("peft")

EXAMPLE = Path(__file__).parents[2] / "examples/finetune.py"


def padded(features):
    ids = pad_sequence([torch.tensor(x["input_ids"]) for x in features], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    labels[:, 0] = -100  # as when packed: Trainer divides the loss by the number of labels
    return dict(input_ids=ids, attention_mask=(ids != 0).long(), labels=labels)


@pytest.mark.parametrize("name", ["gpt_oss", "bamba", "deepseek_v32", "deepseek_v4"])
def test_the_loss_curve_is_stocks(name, tmp_path):
    finetune = runpy.run_path(str(EXAMPLE))["finetune"]
    documents = [torch.randint(3, tiny.VOCAB, (n,)).tolist() for n in (23, 2, 9, 30, 14, 5)]
    stock = tiny.build(name)
    model = tiny.patched(stock)
    settings = dict(max_steps=6, per_device_train_batch_size=3, learning_rate=3e-3, bf16=False)
    ours = finetune(model, documents, str(tmp_path / "packed"), **settings)
    theirs = finetune(stock, documents, str(tmp_path / "padded"), padded, **settings)
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert sum(ours[-2:]) < 0.99 * sum(ours[:2])
    assert (tmp_path / "packed/adapter_model.safetensors").exists()
