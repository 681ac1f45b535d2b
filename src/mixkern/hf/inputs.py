"""Refusing the inputs that a patched model cannot honour, before it touches its cache."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

_REFUSAL = (
    "a model patched by mixkern cannot take {}. mixkern.unpatch(model) restores the stock one"
)
_PACKED = "packed documents ({}); give each document its own row, with a padding mask"


def refuse(what: str) -> NoReturn:
    raise ValueError(_REFUSAL.format(what))


def refuse_if(found: Tensor, what: str) -> None:
    """Refuse by a tensor's value. A graph cannot read it on the host, so it asserts instead."""
    if is_tracing(found):
        torch._assert_async(~found, _REFUSAL.format(what))
    elif found:
        refuse(what)


def check_inputs(inputs: dict[str, Any]) -> None:
    """Check the arguments of a decoder's `forward`."""
    if inputs.get("output_attentions"):
        refuse("output_attentions=True, since it never forms the attention weights")
    if inputs.get("is_causal") is False:
        refuse("is_causal=False")
    mask = inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim != 2:
        refuse(f"a {mask.ndim}-D attention_mask; it needs a padding mask, (batch, tokens)")

    if (offsets := inputs.get("cu_seq_lens_q")) is not None and len(offsets) > 2:
        refuse(_PACKED.format("cu_seq_lens_q"))
    if (documents := inputs.get("seq_idx")) is not None:
        refuse_if(documents.diff().any(), _PACKED.format("seq_idx"))
    positions = inputs.get("position_ids")
    # Any other mask was prepared by `generate`, which never packs.
    if positions is not None and positions.shape[-1] > 1 and isinstance(mask, Tensor | None):
        restarts = positions.diff() <= 0
        if mask is not None:
            real = mask[:, -positions.shape[-1] :].to(positions.device, torch.bool)
            restarts = restarts & real[:, 1:] & real[:, :-1]
        refuse_if(restarts.any(), _PACKED.format("position_ids that restart"))
