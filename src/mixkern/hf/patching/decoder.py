"""A patched decoder's `forward`. It reads the inputs, or refuses them before any cache changes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.utils.import_utils import is_tracing

from mixkern._versions.transformers import attention_of
from mixkern.hf.adapters import lora
from mixkern.hf.adapters.adapter import NAME, Forward
from mixkern.hf.architectures import ARCHITECTURES
from mixkern.hf.inputs.batch import Batch, cached_slots, read_batch
from mixkern.hf.inputs.positions import default_positions
from mixkern.hf.inputs.prepared import is_prepared, read_prepared
from mixkern.hf.options import Options
from mixkern.hf.patching.classes import is_replaced, stock_forward
from mixkern.hf.refusals import refuse, refuse_if

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_WEIGHED = (
    "a mask that numbers its documents together with output_router_logits, since the routers' "
    "loss would weigh each token by its number; mark the documents with position_ids"
)


@dataclass(frozen=True)
class Patched:
    """What a patched decoder keeps as `_mixkern`."""

    attention: str  # the implementation to go back to
    parameters: tuple[str, ...]  # of its `forward`
    alone: bool  # whether it was patched without its head, which may then prepare its masks
    replaced: tuple[type, ...]  # the stock classes of its mixers and sparse layers
    wrapper: Forward | None  # a `forward` that something else had put on the instance
    options: Options = Options()  # noqa: RUF009, since it is frozen


def decode(decoder: Any, *args: Any, **kwargs: Any) -> Any:
    patched: Patched = decoder._mixkern
    inputs = dict(zip(patched.parameters, args, strict=False)) | kwargs
    tokens = inputs.get("input_ids")
    if tokens is None:
        tokens = inputs.get("inputs_embeds")
    elif tokens.ndim > 2:  # multiple choices, which the decoder takes as further rows
        tokens = tokens.flatten(0, -2)
        given = [x for x in ("attention_mask", "position_ids") if inputs.get(x) is not None]
        inputs |= {name: inputs[name].flatten(0, -2) for name in given}
    if tokens is not None:  # or else the model has its own error
        inputs |= _for_layers(decoder, inputs, tokens)
    if decoder.training and patched.options.lora and not torch.compiler.is_compiling():
        lora.adopt(decoder)
    if patched.wrapper is not None:
        return patched.wrapper(**inputs)
    return stock_forward(decoder)(decoder, **inputs)


def _for_layers(decoder: Any, inputs: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
    """The arguments with which the stock code leaves masking and packing to our layers."""
    config, row = decoder.config, ARCHITECTURES[decoder.config.model_type]
    cache = next((inputs[name] for name in _CACHE_NAMES if inputs.get(name) is not None), None)
    _check_settings(decoder, inputs, tokens, cache)
    batch = inputs.get("attention_mask")
    if decoder._mixkern.alone and not row.classes and is_prepared(batch):
        return {"attention_mask": read_prepared(config, inputs, tokens, cache)}
    if not isinstance(batch, Batch):
        batch = read_batch(inputs, tokens, cache)

    changes: dict[str, Any] = {"attention_mask": batch}
    if row.classes:
        changes["mixkern_batch"] = batch
    if row.indexed:
        changes["attention_mask"] = dict.fromkeys(["indexed_attention", *config.layer_types])
    if "position_ids" in decoder._mixkern.parameters and inputs.get("position_ids") is None:
        cached = cached_slots(cache)
        changes["position_ids"] = default_positions(batch, cached, tokens, row.skips_masked)
    if batch.documents is not None:
        # In a graph the rows may prove to be single documents, and the pass a prompt.
        marked = inputs.get("seq_idx") is not None or inputs.get("cu_seq_lens_q") is not None
        if marked or not is_tracing(tokens) or (decoder.training and not inputs.get("use_cache")):
            changes["use_cache"] = False
    return changes


def _check_settings(decoder: Any, inputs: dict[str, Any], tokens: Tensor, cache: Any) -> None:
    if attention_of(decoder.config) != NAME:
        refuse("another attention implementation while it is patched")
    if inputs.get("output_attentions"):
        refuse("output_attentions=True, since it never forms the attention weights")
    if inputs.get("is_causal") is False:
        refuse("is_causal=False")
    if cache is not None and not isinstance(cache, Cache):
        refuse(f"a cache of type {type(cache).__name__}")
    if tokens.shape[1] == 1:
        return
    mask = inputs.get("attention_mask")
    if (routed := inputs.get("output_router_logits")) is None:
        routed = getattr(decoder.config, "output_router_logits", False)
    if routed and isinstance(mask, Tensor) and mask.ndim == 2 and mask.dtype != torch.bool:
        refuse_if((mask > 1).any(), _WEIGHED)
    if decoder._mixkern.replaced:
        # A stock mixer would silently ignore the padding and the documents.
        for module in decoder.modules():
            if isinstance(module, decoder._mixkern.replaced) and not is_replaced(module):
                refuse(f"a {type(module).__name__} that was added after patch; patch it again")
