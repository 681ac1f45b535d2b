"""What `mixkern generate` does."""

import inspect
import time
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel, TextStreamer

from mixkern._versions import transformers as private
from mixkern.hf.checkpoints import files, source
from mixkern.hf.patching.models import models_in
from mixkern.models import from_pretrained


def stream(name: str, prompt: str, max_new_tokens: int, chat: bool) -> str:
    """Print the reply as it comes, and return a line about the speed."""
    # The prompt is checked first, because the weights can take minutes.
    origin = source.resolve(name, {})
    tokenizer, skeleton = _tokenizer(name, origin), origin.skeleton()
    if "pixel_values" in inspect.signature(skeleton.generate).parameters:
        raise ValueError(f"{name} generates only from an image, and this command takes only text")
    ids = _encode(tokenizer, prompt, chat, skeleton.get_input_embeddings().num_embeddings)
    limit, length = _position_limit(skeleton), ids.numel()
    if limit is not None and length > limit:
        raise ValueError(f"the prompt has {length} tokens, and the model has {limit} positions")
    # The last token of the reply is never read, so it needs no position.
    room = max_new_tokens if limit is None else min(max_new_tokens, limit - length + 1)

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        model, ids = from_pretrained(name).to(device), ids.to(device)
        streamer = _TimedStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        options = {"max_new_tokens": room, "do_sample": False, "num_beams": 1}
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **options)
    except torch.OutOfMemoryError as error:
        raise ValueError(f"the model and its cache do not fit on {device}: {error}") from error

    start, first, *later = streamer.times
    ends = model.generation_config.eos_token_id
    ended = ends is not None and streamer.last in torch.tensor(ends)
    if 1 + len(later) == room < max_new_tokens and not ended:
        raise ValueError(f"the reply stops after {room} tokens: the model has {limit} positions")
    line = f"{length} prompt tokens, first token after {first - start:.2f} s on {device}"
    if later:
        line += f"; {len(later)} more at {len(later) / (later[-1] - first):.1f} tokens/s"
    return line


def _tokenizer(name: str, origin: source.Source) -> Any:
    if origin.adapter and not private.find_file(name, "tokenizer_config.json", origin.hub):
        name = origin.name
    for pattern in ("*token*.json", "*.model", "vocab.*", "merges.txt"):
        for file in Path(name).glob(pattern):
            files.refuse_pointer(file)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises no narrower class
        raise ValueError(f"cannot read the tokenizer of {name}: {error}") from error
    # With no files to read, transformers makes one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"{name} has no tokenizer")
    return tokenizer


def _encode(tokenizer: Any, prompt: str, chat: bool, vocabulary: int) -> torch.Tensor:
    if chat and tokenizer.chat_template:
        messages: list[dict[str, Any]] = [{"role": "user", "content": prompt}]
        try:
            # Some multimodal models' templates drop a message that is not a list of parts.
            empty = [{"role": "user", "content": ""}]
            given, blank = tokenizer.apply_chat_template([messages, empty], tokenize=False)
            if prompt.strip() and given == blank:
                messages[0]["content"] = [{"type": "text", "text": prompt}]
            inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
        except TemplateError as error:
            raise ValueError(f"the chat template fails ({error}); --no-chat skips it") from error
    else:
        inputs = tokenizer(prompt, return_tensors="pt", verbose=False)
    ids = inputs["input_ids"]
    if not ids.numel():
        raise ValueError("the prompt has no tokens; it needs at least one")
    if (largest := int(ids.max())) >= vocabulary:
        raise ValueError(f"the tokenizer gives token {largest}, and the model has {vocabulary}")
    return ids


def _position_limit(model: PreTrainedModel) -> int | None:
    """A model that looks its positions up in a table cannot go past it. Others can."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    model = models_in(model)[-1]  # a tower has tables of its own
    tokens = model.get_input_embeddings()
    tables = [x.weight for x in model.modules() if isinstance(x, nn.Embedding) and x is not tokens]
    tables += [x for x in model.buffers() if x.ndim == 2]
    # OPT's table starts with two unused rows.
    return limit if limit and any(len(table) - limit in (0, 2) for table in tables) else None


class _TimedStreamer(TextStreamer):
    times: tuple[float, ...] = ()  # of the prompt, then of each token
    last = -1

    def put(self, value: torch.Tensor) -> None:
        self.times += (time.perf_counter(),)
        self.last = int(value.flatten()[-1])
        super().put(value)
