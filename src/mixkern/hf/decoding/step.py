"""One decoding step, as a function over buffers that keep their addresses."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from mixkern.hf.decoding.cache import StepCache
from mixkern.hf.decoding.contents import Rows
from mixkern.hf.decoding.graphs import Graph
from mixkern.hf.inputs.batch import Batch
from mixkern.hf.refusals import Obstacle

_SIMPLE = (bool, int, float, str, type(None))


class Step:
    """`inputs` are the model's for the first step, without its mask.

    Of these, `generate` changes only the tokens, the positions and the cache from step to step.
    """

    graph: Graph | None = None

    def __init__(self, inputs: dict[str, Any], config: Any, vocabulary: int, fp8: bool) -> None:
        tokens, positions = inputs["input_ids"], inputs.get("position_ids")
        B, P = len(tokens), 0 if positions is None else positions.numel()
        # All that counts the steps, so that one launch advances it.
        self.counters = torch.zeros(B + P + 1, dtype=torch.long, device=tokens.device)
        self.lengths, self.slots = self.counters[:B], self.counters[-1]
        self.start = torch.zeros_like(self.lengths)
        self.logits = tokens.new_empty(B, vocabulary, dtype=torch.float32)
        self.inputs = dict(inputs)
        for name, x in inputs.items():
            if isinstance(x, Cache):
                self.cache = self.inputs[name] = StepCache(x, config, fp8, self.lengths, self.slots)
            elif name == "position_ids" and x is not None:
                self.inputs[name] = self.counters[B:-1].view(x.shape)
            elif isinstance(x, Tensor):
                self.inputs[name] = torch.empty_like(x)

    @property
    def capacity(self) -> int:
        return self.cache.pages.capacity

    def nbytes(self) -> int:
        return self.cache.nbytes() + self.logits.nbytes + (self.graph.nbytes if self.graph else 0)

    def load(self, inputs: dict[str, Any], cache: Cache, rows: Rows) -> None:
        for name, x in inputs.items():
            if isinstance(x, Tensor):
                self.inputs[name].copy_(x)
        self.slots.fill_(rows.slots)
        if rows.real is None:
            self.lengths.fill_(rows.slots)
            self.start.zero_()
        else:
            self.lengths.copy_(rows.real.sum(1))
            self.start.copy_(rows.real.cumsum(1).eq(0).sum(1))
        self.cache.take(cache, rows, self.lengths)
        self.lengths.add_(1)

    def run(self, model: Callable[..., Any]) -> None:
        batch = Batch(1, None, self.start, self.lengths, pages=self.cache.pages)
        logits = model(**self.inputs, attention_mask=batch, return_dict=True).logits[:, -1]
        self.logits.copy_(logits)
        self.counters.add_(1)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """A context for a step that is to leave no trace. The next one overwrites its keys."""
        carried = [self.counters, *self.cache.carried()]
        before = [x.clone() for x in carried]
        try:
            yield
        finally:
            for x, value in zip(carried, before, strict=True):
                x.copy_(value)


def signature_of(inputs: dict[str, Any]) -> tuple[Any, ...]:
    """All that a graph depends on in the model's inputs, apart from the cache."""
    parts: list[Any] = []
    for name, x in inputs.items():
        if isinstance(x, Tensor):
            parts.append((name, x.shape, x.dtype, x.device))
        elif isinstance(x, _SIMPLE):
            parts.append((name, x))
        elif not isinstance(x, Cache):
            raise Obstacle(f"the model takes {name}, a {type(x).__name__}, at each step")
    return tuple(parts)


@contextlib.contextmanager
def outliving(device: torch.device, autocast: torch.dtype | None) -> Iterator[None]:
    """A context for making and capturing what later calls use, in inference mode or not.

    Autocast's copies of the weights would go stale, so a graph makes its own at each step.
    """
    casting = torch.autocast(device.type, autocast, autocast is not None, cache_enabled=False)
    with torch.inference_mode(False), torch.no_grad(), casting:
        yield
