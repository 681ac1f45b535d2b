"""What `mixkern generate` does."""

import time

import torch
from transformers import AutoTokenizer, TextStreamer

from mixkern.hf.api import from_pretrained


def stream(name: str, prompt: str, max_new_tokens: int, chat: bool) -> str:
    """Print the reply as it comes, and return a line about the speed."""
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = from_pretrained(name).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    ids = inputs["input_ids"].to(device)
    if not ids.numel():
        raise ValueError("the prompt has no tokens; it needs at least one")
    streamer = _TimedStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    options = {"max_new_tokens": max_new_tokens, "do_sample": False, "num_beams": 1}
    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **options)

    start, first, *later = streamer.times
    line = f"{ids.numel()} prompt tokens, first token after {first - start:.2f} s on {device}"
    if later:
        line += f"; {len(later)} more at {len(later) / (later[-1] - first):.1f} tokens/s"
    return line


class _TimedStreamer(TextStreamer):
    times: tuple[float, ...] = ()  # of the prompt, then of each token

    def put(self, value: torch.Tensor) -> None:
        self.times += (time.perf_counter(),)
        super().put(value)
