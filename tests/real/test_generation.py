import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mixkern
from tests.hf.tiny import assert_close, on_mixkern
from tests.real.capture import MODEL, download
from tests.support import DEVICE

PROMPTS = [
    "Hi!",
    "What is the capital of France, and which river runs through it?",
    "Write a Python function that returns the n-th Fibonacci number, and say how long it takes.",
]


@pytest.mark.download
def test_greedy_tokens_match_eager_on_a_left_padded_batch():
    try:
        folder = download()
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(DEVICE)
    assert inputs["attention_mask"][:, 0].tolist() == [0, 0, 1]
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).to(DEVICE)

    options = dict(
        max_new_tokens=24, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    expected = model.generate(**inputs, **options)
    assert len(on_mixkern(mixkern.patch(model), "attention")) == 30
    out = model.generate(**inputs, **options)
    assert torch.equal(out.sequences, expected.sequences)
    assert_close(torch.stack(out.logits), torch.stack(expected.logits))
    assert "Paris" in tokenizer.decode(out.sequences[1])
