"""The adapter for attention layers, which transformers looks up by a name in the config."""

import copy
import inspect
from typing import Any

from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from mixkern.hf.architectures import find_decoder
from mixkern.hf.inputs import check_inputs, refuse
from mixkern.hf.masks import Mask, describe_mask
from mixkern.ops.attention import attention

OPERATION = "mixkern.attention"
IMPLEMENTATION = "mixkern"


def replaces(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def install(model: nn.Module) -> None:
    decoder = find_decoder(model)
    if not hasattr(decoder, "_mixkern_guard"):
        decoder._mixkern_guard = _Guard(decoder)
    _select(model, IMPLEMENTATION)


def remove(model: nn.Module) -> None:
    for module in model.modules():
        if guard := vars(module).pop("_mixkern_guard", None):
            guard.handle.remove()
            _select(model, guard.stock)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """(B, H, T, D) in, (B, T, H, D) out. As in eager attention, only the mask sets the window."""
    if not isinstance(attention_mask, Mask):
        refuse("a mask that was prepared elsewhere; it needs a padding mask, (batch, tokens)")
    if dropout and module.training:
        refuse(f"attention dropout ({dropout}) in training; load the model with it set to 0")
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        causal=True,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        **attention_mask.arguments(query, key),
    )
    return out.contiguous(), None


class _Guard:
    """Checks a decoder's inputs, and remembers the attention that it had."""

    def __init__(self, decoder: PreTrainedModel) -> None:
        # A model that was built from a patched one's config never had another.
        stock = decoder.config._attn_implementation
        self.stock = "eager" if stock == IMPLEMENTATION else stock
        self.parameters = list(inspect.signature(decoder.forward).parameters)
        self.handle = decoder.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, decoder: PreTrainedModel, args: tuple, kwargs: dict[str, Any]) -> None:
        if decoder.config._attn_implementation == IMPLEMENTATION:
            check_inputs(dict(zip(self.parameters, args, strict=False)) | kwargs)


def _select(model: nn.Module, implementation: str) -> None:
    """Name the attention in copies of the model's configs: other models may share the originals."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, config in list(vars(module).items()):
            if isinstance(config, PreTrainedConfig):
                config = copy.deepcopy(config, copies)
                config._attn_implementation = implementation
                setattr(module, name, config)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
