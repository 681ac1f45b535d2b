"""A patched decoder's `forward`. It reads the inputs, or refuses them before any cache changes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.utils.import_utils import is_tracing

from mixkern._versions.transformers import attention_of, is_checkpointed_reentrantly
from mixkern.hf.adapters import lora
from mixkern.hf.adapters.adapter import NAME, Forward
from mixkern.hf.architectures import ARCHITECTURES
from mixkern.hf.batching.step import is_batched, step_of
from mixkern.hf.inputs.batch import Batch, cached_slots, read_batch
from mixkern.hf.inputs.chunks import chunked_masks
from mixkern.hf.inputs.positions import default_positions, restart_positions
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


@dataclass(frozen=True)
class Handed:
    """What a wrapper has read for its decoder, which receives it as `mixkern_handed`."""

    batch: Batch
    running: bool  # whether the wrapper makes the positions, with no regard for documents


def decode(decoder: Any, *args: Any, **kwargs: Any) -> Any:
    patched: Patched = decoder._mixkern
    inputs = dict(zip(patched.parameters, args, strict=False)) | kwargs
    handed, tokens = inputs.pop("mixkern_handed", None), inputs.get("input_ids")
    if tokens is None:
        tokens = inputs.get("inputs_embeds")
    elif tokens.ndim > 2:  # multiple choices, which the decoder takes as further rows
        tokens = tokens.flatten(0, -2)
        given = [x for x in ("attention_mask", "position_ids") if inputs.get(x) is not None]
        inputs |= {name: inputs[name].flatten(0, -2) for name in given}
    if tokens is not None:  # or else the model has its own error
        inputs |= _for_layers(decoder, inputs, tokens, handed)
    if decoder.training and patched.options.lora and not torch.compiler.is_compiling():
        lora.adopt(decoder)
    if patched.wrapper is not None:
        return patched.wrapper(**inputs)
    return stock_forward(decoder)(decoder, **inputs)


def cache_in(inputs: dict[str, Any]) -> Any:
    return next((inputs[name] for name in _CACHE_NAMES if inputs.get(name) is not None), None)


def is_latent(config: Any) -> bool:
    """Whether its layers compute from all of their cache, and do not just attend over it."""
    return ARCHITECTURES[config.model_type].indexed or bool(getattr(config, "kv_lora_rank", 0))


def takes_as_prepared(decoder: Any, inputs: dict[str, Any]) -> bool:
    row = ARCHITECTURES[decoder.config.model_type]
    return decoder._mixkern.alone and not row.classes and is_prepared(inputs.get("attention_mask"))


def read(decoder: Any, inputs: dict[str, Any], tokens: Tensor) -> Batch:
    cache, mask = cache_in(inputs), inputs.get("attention_mask")
    _check_settings(decoder, inputs, tokens, cache)
    if is_batched(cache):  # the engine's own keywords say where its requests lie
        return Batch(tokens.shape[1])
    return mask if isinstance(mask, Batch) else read_batch(inputs, tokens, cache)


def goes_uncached(decoder: Any, inputs: dict[str, Any], batch: Batch, tokens: Tensor) -> bool:
    if batch.documents is None:
        return False
    # In a graph the rows may prove to be single documents, and the pass a prompt.
    marked = inputs.get("seq_idx") is not None or inputs.get("cu_seq_lens_q") is not None
    return marked or not is_tracing(tokens) or (decoder.training and not inputs.get("use_cache"))


def _for_layers(
    decoder: Any, inputs: dict[str, Any], tokens: Tensor, handed: Handed | None
) -> dict[str, Any]:
    """The arguments with which the stock code leaves masking and packing to our layers."""
    config, row = decoder.config, ARCHITECTURES[decoder.config.model_type]
    cache = cache_in(inputs)
    if handed is None and takes_as_prepared(decoder, inputs):
        _check_settings(decoder, inputs, tokens, cache)
        return {"attention_mask": read_prepared(config, inputs, tokens, cache)}
    batch = read(decoder, inputs, tokens) if handed is None else handed.batch
    if handed is not None and batch.length != tokens.shape[1]:
        refuse("placeholders that the model expands itself; let its processor expand them")

    changes: dict[str, Any] = {"attention_mask": batch}
    if is_batched(cache):
        return changes | {"mixkern_step": step_of(cache, inputs)}
    if row.classes:
        changes[row.keyword] = batch
    if row.indexed:
        changes["attention_mask"] = dict.fromkeys(["indexed_attention", *config.layer_types])
    if row.chunked:
        changes["attention_mask"] = chunked_masks(config, batch, tokens, cache)
    if "position_ids" in decoder._mixkern.parameters and inputs.get("position_ids") is None:
        cached = cached_slots(cache)
        changes["position_ids"] = default_positions(batch, cached, tokens, row.skips_masked)
    elif handed is not None and handed.running:
        changes["position_ids"] = restart_positions(inputs["position_ids"], batch)
    if goes_uncached(decoder, inputs, batch, tokens):
        changes["use_cache"] = False
    return changes


def _check_settings(decoder: Any, inputs: dict[str, Any], tokens: Tensor, cache: Any) -> None:
    if attention_of(decoder.config) != NAME:
        refuse("another attention implementation while it is patched")
    if inputs.get("output_attentions"):
        refuse("output_attentions=True, since it never forms the attention weights")
    if inputs.get("is_causal") is False:
        refuse("is_causal=False")
    if cache is not None and not isinstance(cache, Cache) and not is_batched(cache):
        refuse(f"a cache of type {type(cache).__name__}")
    if _loses_gradients(decoder):
        refuse("use_reentrant=True, which loses the gradients of the keys that its layers share")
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


def _loses_gradients(decoder: Any) -> bool:
    """A reentrant checkpoint tracks only a layer's results, and shared keys leave by a dict."""
    if not (decoder.training and getattr(decoder.config, "num_kv_shared_layers", 0)):
        return False
    return torch.is_grad_enabled() and any(map(is_checkpointed_reentrantly, decoder.layers))
