"""From a step's logits to its tokens."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from mixkern._versions.torch import assert_on_device
from mixkern.hf.decoding.graphs import CAPTURING
from mixkern.ops.sample import sample

# Those that `sample` can stand for, in its order. Their attributes have its arguments' names.
_FILTERS = {
    TemperatureLogitsWarper: "temperature",
    TopKLogitsWarper: "top_k",
    TopPLogitsWarper: "top_p",
    MinPLogitsWarper: "min_p",
}
_BROKEN = "a row's scores hold NaN or inf, or allow no token"


def chooser(
    processors: Any, samples: bool, keeps_scores: bool
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """A function from the tokens so far and the logits, to the next tokens and their scores."""
    filters: dict[str, Any] = {}
    if samples and not keeps_scores and type(processors) is LogitsProcessorList:
        processors = LogitsProcessorList(processors)
        for kind, name in reversed(_FILTERS.items()):
            if processors and type(processors[-1]) is kind and _is_usual(processors[-1]):
                filters[name] = getattr(processors.pop(), name)

    def choose(input_ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = processors(input_ids, logits)
        if not samples:
            return scores.argmax(-1), scores
        with CAPTURING:
            if not filters:
                return torch.multinomial(scores.softmax(-1), 1)[:, 0], scores
            # `sample` would draw any token where `torch.multinomial` fails.
            assert_on_device(scores.amax(-1).isfinite().all(), _BROKEN)
            return sample(scores, **filters), scores

    return choose


def _is_usual(processor: Any) -> bool:
    is_dropping = getattr(processor, "filter_value", -math.inf) == -math.inf
    return is_dropping and getattr(processor, "min_tokens_to_keep", 1) == 1
