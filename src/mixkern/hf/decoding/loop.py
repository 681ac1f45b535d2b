"""The loop of greedy search and sampling, for a patched model on a GPU.

Processors, criteria and streamers get the very calls that transformers' loop would make. Only the
model runs ahead: its next step starts before the host knows whether that step is needed.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from mixkern._versions.transformers import CACHE_FIELD, is_callers, pad_token, prefill
from mixkern.hf.decoding.choice import chooser
from mixkern.hf.decoding.obstacles import check_call
from mixkern.hf.decoding.passes import Passes, log
from mixkern.hf.patching.decoder import cache_in
from mixkern.hf.patching.models import models_in
from mixkern.hf.refusals import Obstacle


def decode(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for transformers' loop, which is `stock`, and leaves other calls to it."""
    patched = None
    if "create_masks_for_generate" in vars(model) and len(args) == 1:
        patched = vars(models_in(model)[-1]).get("_mixkern")
    if patched is None or not patched.options.graphs:
        return stock(model, *args, **kwargs)
    inputs = dict(kwargs)
    names = "logits_processor", "stopping_criteria", "generation_config", "streamer"
    processors, criteria, config, streamer = (inputs.pop(name, None) for name in names)
    try:
        check_call(config, inputs)
        if pad_token(config) is None and _has_end(criteria):
            raise Obstacle("it has no token to pad with")
        inputs.pop("synced_gpus", None)
        passes = Passes(model, patched.options, inputs)
    except Obstacle as obstacle:
        log.debug("generate runs without a graph: %s", obstacle)
    else:
        return _decode(passes, args[0], processors, criteria, config, streamer)
    return stock(model, *args, **kwargs)


def _decode(
    passes: Passes, input_ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any
) -> Any:
    in_full = config.return_dict_in_generate
    scores: Any = () if in_full and config.output_scores else None
    raw: Any = () if in_full and config.output_logits else None
    keeps_cache = in_full or is_callers(cache_in(passes.kwargs))
    pad = pad_token(config).to(input_ids.device) if _has_end(criteria) else None
    choose = chooser(processors, config.do_sample, scores is not None)
    longest = criteria.max_length or sys.maxsize
    finished = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
    logits = passes.absorb(prefill(passes.model, input_ids, config, passes.kwargs))
    try:
        while True:
            logits = logits.to(input_ids.device, torch.float32, copy=True)
            tokens, processed = choose(input_ids, logits)
            scores = None if scores is None else (*scores, processed)
            raw = None if raw is None else (*raw, logits)
            if pad is not None:
                tokens = torch.where(finished, pad, tokens)
            input_ids = torch.cat([input_ids, tokens[:, None]], -1)
            finished = finished | criteria(input_ids, scores).bool()
            wait = _send(finished, *[tokens] * (streamer is not None))
            remaining = longest - input_ids.shape[1]
            # A graph is made while the GPU runs the prompt, unless that would hold up a streamer.
            is_due = remaining > 0 and (streamer is None or passes.step is not None)
            # A state cannot be taken back, so a cache that the caller will see gets no extra step.
            is_ahead = is_due and passes.is_ready(input_ids, remaining) and not keeps_cache
            if is_ahead:
                logits = passes(input_ids, remaining)
            ended, *news = wait()
            if streamer is not None:
                streamer.put(*news)
            if all(ended.tolist()):
                break
            if not is_ahead:
                logits = passes(input_ids, max(remaining, 1))
    finally:
        passes.close(keeps_cache)
    if streamer is not None:
        streamer.end()
    if not in_full:
        return input_ids
    cache = {CACHE_FIELD: cache_in(passes.kwargs)}
    return GenerateDecoderOnlyOutput(sequences=input_ids, scores=scores, logits=raw, **cache)


def _has_end(criteria: Any) -> bool:
    return any(hasattr(criterion, "eos_token_id") for criterion in criteria)


def _send(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Start copying them to the host. The result waits for the copies, and for no later work."""
    if not tensors[0].is_cuda:
        return lambda: list(tensors)
    pinned = [x.to("cpu", non_blocking=True) for x in tensors]
    done = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait() -> list[Tensor]:
        done.synchronize()
        return [x.clone() for x in pinned]  # a streamer may keep them, and pinned memory is scarce

    return wait
