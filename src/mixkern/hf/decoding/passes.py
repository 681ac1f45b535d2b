"""The model's passes in one call of `generate`, after its prompt.

A graph serves them if it can. The call's cache can be moved out of the graph's buffers between any
two steps, so the model's own code can always go on from there, to the same results.
"""

import contextlib
import logging
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mixkern._versions.transformers import after_tokens, is_callers, tuned_for_decoding
from mixkern.hf.decoding import fusing, graphs
from mixkern.hf.decoding.code import check_model
from mixkern.hf.decoding.contents import (
    Rows,
    bytes_per_slot,
    check_kind,
    holds_keys,
    is_compressed,
    layout_of,
    padding_of,
    rows_of,
)
from mixkern.hf.decoding.engine import engine_for
from mixkern.hf.decoding.fingerprint import fingerprint
from mixkern.hf.decoding.loan import Loan
from mixkern.hf.decoding.obstacles import watched
from mixkern.hf.decoding.step import Step, outliving, signature_of
from mixkern.hf.decoding.trainers import autocast_of
from mixkern.hf.inputs.batch import cached_slots
from mixkern.hf.inputs.pages import PAGE
from mixkern.hf.options import Options
from mixkern.hf.patching.decoder import cache_in, is_latent
from mixkern.hf.refusals import Obstacle

log = logging.getLogger("mixkern")

# The cache grows by an eighth, rounded up to so many bytes, but to within so many slots.
GROWTH_BYTES, FEWEST_SLOTS, MOST_SLOTS = 256 << 20, 2 * PAGE, 1024


class Passes:
    """Making it changes nothing, and raises `Obstacle` for what shows before the prompt has run."""

    def __init__(self, model: Any, options: Options, kwargs: dict[str, Any]) -> None:
        self.model, self.options, self.kwargs = model, options, kwargs
        self.config, self.device = model.config.get_text_config(), model.device
        self.capturer = graphs.capturer_for(self.device)
        if model.dtype == torch.float64 or (options.fp8 and model.training):
            raise Obstacle("the model computes in float64, or trains in FP8")
        if (cache := cache_in(kwargs)) is not None:
            check_kind(cache)
        check_model(model)
        self.autocast = autocast_of(model)
        # Now, so that the host need not wait for the prompt's pass.
        self.padding = padding_of(kwargs.get("attention_mask"))
        positions = kwargs.get("position_ids")
        self.position = 0 if positions is None else int(positions[..., -1].max())  # the latest
        self.is_lent = is_callers(cache) and holds_keys(cache)
        self.context = contextlib.ExitStack()
        self.step: Step | None = None
        self.loan: Loan | None = None
        self.is_possible = True
        self.taken = 0  # the graph's steps, which `kwargs` does not show yet
        self.vocabulary = 0

    def absorb(self, outputs: Any) -> Tensor:
        """Take in a pass of the model's own code, and give its last logits."""
        self.kwargs = after_tokens(self.model, outputs, self.kwargs, 1)
        self.vocabulary = outputs.logits.shape[-1]
        return outputs.logits[:, -1]

    def is_ready(self, input_ids: Tensor, remaining: int) -> bool:
        """Prepare a graph for the next step, which may prove needless. False if there is none."""
        slots = self._slots() if self.step else cached_slots(cache_in(self.kwargs))
        limit = getattr(self.config, "max_position_embeddings", None) or torch.inf
        # A table of positions may end here.
        if self.position + 1 >= limit or (isinstance(slots, int) and slots >= limit):
            return False
        self._prepare(input_ids, remaining)
        return self.step is not None

    def __call__(self, input_ids: Tensor, remaining: int) -> Tensor:
        """The next logits, in a tensor that the next step may overwrite."""
        self._prepare(input_ids, remaining)
        self.position += 1
        if (step := self.step) is None or step.graph is None:
            return self.absorb(self.model(**self._inputs(input_ids), return_dict=True))
        step.inputs["input_ids"].copy_(input_ids[:, -1:])
        step.graph.replay()
        self.taken += 1
        return step.logits

    def close(self, with_cache: bool) -> None:
        """Without `with_cache`, the call's cache stays empty."""
        with self.context:
            self._leave(with_cache)

    def _leave(self, with_cache: bool) -> None:
        step, self.step = self.step, None
        if self.loan is not None:
            self.loan.end()
            self.loan = None
        if step is None:
            return
        keep = self.is_possible and step.nbytes() <= self.capturer.idle_bytes
        if with_cache:
            rows = replace(self.rows, slots=self._slots())
            step.cache.give(cache_in(self.kwargs), rows, self.taken, keep)
            self.kwargs = after_tokens(self.model, {}, self.kwargs, self.taken)
        if keep:
            self.engine.put_back(self.key, step, self.capturer)
        log.debug("generate: a graph served %d steps", self.taken)
        self.taken = 0

    def _recall(self) -> None:
        log.debug("generate runs without a graph: %s", "other code reads its cache")
        self._leave(True)
        self.is_possible = False

    def _slots(self) -> int:
        return self.rows.slots + self.taken

    def _is_full(self, step: Step) -> bool:
        return bool(step.cache.keyed) and self._slots() == step.capacity

    def _inputs(self, input_ids: Tensor) -> dict[str, Any]:
        prepare = self.model.prepare_inputs_for_generation
        return prepare(input_ids, next_sequence_length=1, **self.kwargs)

    def _prepare(self, input_ids: Tensor, remaining: int) -> None:
        # Here some models run all tokens again, under other frequencies.
        if input_ids.shape[1] - 1 == getattr(self.config, "original_max_position_embeddings", -1):
            self._leave(True)
        elif self.is_possible and (self.step is None or self._is_full(self.step)):
            self._make_room(input_ids, remaining)

    def _make_room(self, input_ids: Tensor, remaining: int) -> None:
        self.is_possible = False  # until this succeeds, so that no half-made step is kept
        try:
            with outliving(self.device, self.autocast):
                if self.step is None:
                    self._enter(input_ids, remaining)
                else:
                    self.step.graph = None
                    self.step.cache.paginate(self._room(remaining), self.rows.holes)
                    self._capture(self.step)
        except Obstacle as obstacle:
            log.debug("generate runs without a graph: %s", obstacle)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            warnings.warn(f"generate runs without a CUDA graph, after {reason}", stacklevel=2)
        else:
            self.is_possible = True
            return
        self._leave(True)
        self.context.enter_context(tuned_for_decoding(self.model))

    def _enter(self, input_ids: Tensor, remaining: int) -> None:
        cache, inputs = cache_in(self.kwargs), self._inputs(input_ids)
        for name in "attention_mask", "tokenizer":  # the second is for the stopping criteria
            inputs.pop(name, None)
        if inputs.get(name := "output_router_logits") or getattr(self.config, name, False):
            inputs[name] = False  # only a loss reads them
        if (types := inputs.get("mm_token_type_ids")) is not None:
            inputs["mm_token_type_ids"] = types[..., -1:]  # transformers 5.17 passes them all
        if cache_in(inputs) is not cache or inputs["input_ids"].shape[1] != 1:
            raise Obstacle("the model does not go on from its cache")
        layout = layout_of(cache)
        mask = self.kwargs.get("attention_mask")
        self.rows: Rows = rows_of(cache, mask, *self.padding, self.is_lent)
        self.slot_bytes, self.is_compressed = bytes_per_slot(cache), is_compressed(cache)
        self.key = self.capturer, layout, signature_of(inputs), self.rows.holes, self._modes()
        # Only now, since the prompt's pass may have moved a buffer, such as RoPE's frequencies.
        self.found = fingerprint(self.model)
        self.engine = engine_for(self.model, self.found)
        if isinstance(known := self.engine.known.get(self.key), str):
            raise Obstacle(known)

        capacity, step = self._room(remaining), self.engine.idle.pop(self.key, None)
        if step is None or not self._fits(step, capacity):
            step = Step(inputs, self.config, self.vocabulary, self.options.fp8_cache)
            step.cache.paginate(capacity, self.rows.holes)
        self.step = step
        step.load(inputs, cache, self.rows)
        if step.graph is None:
            self._capture(step)
        if is_callers(cache):
            self.loan = Loan(cache, self._recall)

    def _fits(self, step: Step, capacity: int) -> bool:
        if is_latent(self.config):  # its rounding depends on the capacity, and a seed must repeat
            return step.capacity == capacity or not step.cache.keyed
        return step.capacity >= capacity or not step.cache.keyed

    def _capture(self, step: Step) -> None:
        try:
            plan: Any = self.engine.known.get(self.key)
            if not (is_known := isinstance(plan, (fusing.Plan, bool))):
                plan = self._rehearse(step) or False
                self.engine.learn(self.key, plan)
            model = fusing.Fused(self.model, plan) if plan else fusing.bare(self.model)
            if is_known and is_latent(self.config):  # another capacity may need other kernels
                with step.undone():
                    step.run(model)
            step.graph = self.capturer.capture(lambda: step.run(model))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.engine.learn(self.key, str(error))
            raise
        log.debug("generate: captured a graph for %d slots", step.capacity)

    def _rehearse(self, step: Step) -> fusing.Plan | None:
        """Runs the step, which also compiles its kernels, and finds what can be fused in it."""
        observer = fusing.Observer(self.model)
        with step.undone(), watched(self.device):
            step.run(observer)
        plan = observer.plan()
        try:
            with step.undone():
                step.run(fusing.Fused(self.model, plan))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            warnings.warn(f"generate's graph fuses no layers, after {error!r}", stacklevel=2)
            return None
        return plan

    def _room(self, remaining: int) -> int:
        """The capacity for a cache that is full."""
        slots = self._slots()
        least = min(max(GROWTH_BYTES // max(self.slot_bytes, 1), FEWEST_SLOTS), MOST_SLOTS)
        least -= least % PAGE
        wanted = slots + min(remaining, slots // 8 + 1)
        if self.is_compressed:
            # Its graph serves only one capacity, and a spare slot costs only a part of an entry.
            return coarse_capacity(wanted, least)
        return wanted + -wanted % least

    def _modes(self) -> tuple[Any, ...]:
        """PyTorch's switches that choose among kernels."""
        matmul = torch.backends.cuda.matmul
        return (
            self.autocast,
            torch.are_deterministic_algorithms_enabled(),
            matmul.fp32_precision,
            matmul.allow_bf16_reduced_precision_reduction,
            matmul.allow_fp16_reduced_precision_reduction,
        )


def coarse_capacity(wanted: int, unit: int) -> int:
    """The first that is enough, of multiples of `unit` that lie about an eighth apart.

    The larger ones are no powers of two, so lengths on both sides of such a round one share theirs.
    """
    units = 1
    while units * unit < wanted:
        units += -(-units // 8)
    return units * unit
