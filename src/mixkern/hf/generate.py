"""What `mixkern generate` does."""

import functools
import inspect
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel, TextStreamer
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from mixkern._versions import transformers as private
from mixkern.hf.architectures import originals
from mixkern.hf.checkpoints import files, source
from mixkern.hf.patching.models import models_in
from mixkern.models import from_pretrained

_COLDEST = 1e-5  # below this temperature a draw is the greedy token, and logits may overflow
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_OTHER = "--tokenizer names another"


@dataclass(frozen=True)
class Sampling:
    """The command's options. None stands for one that was not given."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, holds, needed in (
            ("temperature", lambda x: 0 <= x < math.inf, "finite, and at least 0"),
            ("top_k", lambda x: x >= 1, "at least 1"),
            ("top_p", lambda x: 0 < x <= 1, "above 0, and at most 1"),
            ("min_p", lambda x: 0 <= x <= 1, "from 0 to 1"),
            ("repetition_penalty", lambda x: 0 < x < math.inf, "finite, and above 0"),
            ("seed", lambda x: 0 <= x < 2**64, "from 0 to 2^64 - 1"),
        ):
            if (value := getattr(self, name)) is not None and not holds(value):
                raise ValueError(f"--{name.replace('_', '-')} is {value}; it needs to be {needed}")

    def keywords(self) -> dict[str, Any]:
        """For `generate`, which would otherwise add the checkpoint's filters, or its own top 50."""
        keywords: dict[str, Any] = {"do_sample": False, "num_beams": 1}
        if self.repetition_penalty is not None:
            keywords["repetition_penalty"] = self.repetition_penalty
        asked = any(x is not None for x in (self.temperature, self.top_k, self.top_p, self.min_p))
        temperature = 1.0 if self.temperature is None else self.temperature
        if not asked or temperature < _COLDEST:
            return keywords
        filters = {"top_k": self.top_k or 0, "top_p": self.top_p or 1.0, "min_p": self.min_p}
        return keywords | {"do_sample": True, "temperature": temperature} | filters


def stream(
    name: str,
    prompt: str,
    max_new_tokens: int,
    chat: bool,
    sampling: Sampling,
    device_name: str | None,
    dtype: str,
    tokenizer_name: str | None = None,
    trust_remote_code: bool = False,
) -> str:
    """Print the reply as it comes, and return a line about the speed."""
    # The prompt is checked first, because the weights can take minutes.
    device = _device(device_name)
    origin = source.resolve(name, {})
    tokenizer = _tokenizer(tokenizer_name or _tokenizer_name(name, origin), trust_remote_code)
    skeleton = origin.skeleton()
    if "pixel_values" in inspect.signature(skeleton.generate).parameters:
        raise ValueError(f"{name} generates only from an image, and this command takes only text")
    ids = _encode(tokenizer, prompt, chat, skeleton.get_input_embeddings().num_embeddings)
    limit, length = _position_limit(skeleton), ids.numel()
    if limit is not None and length > limit:
        raise ValueError(f"the prompt has {length} tokens, and the model has {limit} positions")
    # The last token of the reply is never read, so it needs no position.
    room = max_new_tokens if limit is None else min(max_new_tokens, limit - length + 1)

    try:
        model, ids = from_pretrained(name, packed="all", dtype=dtype).to(device), ids.to(device)
        streamer = _TimedStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        options = {"max_new_tokens": room} | sampling.keywords()
        if sampling.seed is not None:
            torch.manual_seed(sampling.seed)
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


def _device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    names = ["cpu"]
    if accelerator is not None:
        kind = accelerator.type
        names += [kind, *(f"{kind}:{i}" for i in range(torch.accelerator.device_count()))]
    if name not in names:
        raise ValueError(f"--device is {name!r}; this machine has {', '.join(names)}")
    return torch.device(name)


def _tokenizer_name(name: str, origin: source.Source) -> str:
    for place in name, origin.name:  # an adapter's folder, and then its base
        if any(private.find_file(place, file, origin.hub) for file in _TOKENIZER_FILES):
            return place
    return originals.tokenizer(origin.config) or origin.name


def _tokenizer(name: str, trust_remote_code: bool) -> Any:
    for pattern in ("*token*.json", "*.model", "vocab.*", "merges.txt"):
        for file in Path(name).glob(pattern):
            files.refuse_pointer(file)
    try:
        if not trust_remote_code and _needs_code(name):
            raise ValueError("it needs the repository's own code, which --trust-remote-code runs")
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises no narrower class
        raise ValueError(f"cannot read the tokenizer of {name}: {error}; {_OTHER}") from error
    # With no files to read, transformers makes one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"{name} has no tokenizer; {_OTHER}")
    return tokenizer


def _needs_code(name: str) -> bool:
    """tiktoken's file lacks the rule for splitting text, and transformers would guess one."""
    has = functools.partial(private.find_file, name, hub=private.HUB_DEFAULTS)
    if has("tokenizer.json") or not has("tiktoken.model"):
        return False
    return "auto_map" in get_tokenizer_config(name)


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
