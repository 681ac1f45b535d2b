"""The `forward` of a multimodal model that would make masks, positions or a cache.

It reads the inputs while they still show the documents, and hands the result past the stock code.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern.hf.adapters.adapter import Adapter
from mixkern.hf.architectures import WRAPPERS
from mixkern.hf.inputs.batch import Batch, cached_slots
from mixkern.hf.inputs.images import find_images
from mixkern.hf.inputs.positions import default_positions
from mixkern.hf.patching.classes import stock_forward
from mixkern.hf.patching.decoder import Handed, cache_in, goes_uncached, read, takes_as_prepared


def hand_on(model: Any, *args: Any, **kwargs: Any) -> Any:
    inputs = dict(zip(model._mixkern_state, args, strict=False)) | kwargs
    tokens = inputs.get("input_ids")
    if tokens is None:
        tokens = inputs.get("inputs_embeds")
    decoder = model.get_decoder()
    # After `unpatch` of the decoder alone, the stock masks are the right ones.
    is_patched = hasattr(decoder, "_mixkern")
    if tokens is not None and is_patched and not takes_as_prepared(decoder, inputs):
        inputs |= _for_decoder(model, decoder, inputs, tokens)
    return stock_forward(model)(model, **inputs)


def _for_decoder(
    model: Any, decoder: Any, inputs: dict[str, Any], tokens: Tensor
) -> dict[str, Any]:
    row, mask = WRAPPERS[model.config.model_type], inputs.get("attention_mask")
    batch: Batch = read(decoder, inputs, tokens)
    changes: dict[str, Any] = {}
    if (images := row.images) is not None:
        changes["attention_mask"] = {}  # it takes a dict as finished
        if (types := inputs.get(images.argument)) is not None:
            types = _own_types(types, cached_slots(cache_in(inputs)), batch.length)
            found = find_images(images, decoder.config, types, batch.real, batch.documents, tokens)
            batch = replace(batch, images=found)
    elif isinstance(mask, Tensor):
        changes["attention_mask"] = mask.bool()  # it would sum the documents' numbers
    if goes_uncached(decoder, inputs, batch, tokens):
        changes["use_cache"] = False
    unplaced = inputs.get("position_ids") is None
    if unplaced and row.positions == "counted":
        cached = cached_slots(cache_in(inputs))
        changes["position_ids"] = default_positions(batch, cached, tokens, False)
    return changes | {"mixkern_handed": Handed(batch, unplaced and row.positions == "spatial")}


def _own_types(types: Tensor, cached: Tensor | int, length: int) -> Tensor:
    """Unless they are just this pass's, they count from the first slot, and text follows them."""
    if (width := types.shape[-1]) == length:
        return types
    cached = cached.to(types.device) if isinstance(cached, Tensor) else cached
    slots = torch.arange(length, device=types.device) + cached
    return F.pad(types, (0, 1))[..., slots.clamp(max=width)]


WRAPPER = Adapter("", forward=hand_on)
