"""The multimodal model around a decoder that is patched by itself.

It may turn a mask that numbers documents into ones, or sum it for positions, and the decoder
cannot tell afterwards. So it has to read the inputs first, as it does when it is patched whole.
"""

import gc
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mixkern.hf.architectures import WRAPPERS
from mixkern.hf.patching.classes import (
    has_own_forward,
    replace_forward,
    restore_forward,
    stock_forward,
)
from mixkern.hf.patching.wrapper import hand_on
from mixkern.hf.refusals import refuse_if

_NUMBERED = (
    "a mask that numbers its documents through {}, which may lose the numbers; mark the "
    "documents with position_ids"
)


def enlist(decoder: PreTrainedModel) -> None:
    for model in _around(decoder):
        row = WRAPPERS.get(model.config.model_type)
        if row is None or row.positions is not None:
            parameters = tuple(inspect.signature(stock_forward(model)).parameters)[1:]
            vars(model)["_mixkern_state"] = parameters
            replace_forward(model, _guard if row is None or has_own_forward(model) else hand_on)


def dismiss(decoder: PreTrainedModel) -> None:
    for model in _around(decoder):
        restore_forward(model)
        vars(model).pop("_mixkern_state", None)


def _around(decoder: PreTrainedModel) -> list[PreTrainedModel]:
    """A module does not know its parents, so only the garbage collector can find them."""
    kind = decoder.config.model_type
    models = [x for x in gc.get_objects() if issubclass(type(x), PreTrainedModel)]
    return [x for x in models if _holds(x, decoder) and x.config.model_type != kind]


def _holds(model: nn.Module, decoder: nn.Module) -> bool:
    """Whether it is the nearest transformers model. One whose constructor failed has no config."""
    parts = model.children() if "config" in vars(model) else ()
    return any(
        x is decoder or (decoder in x.modules() and not _has_another(x, decoder)) for x in parts
    )


def _has_another(part: nn.Module, decoder: nn.Module) -> bool:
    return any(isinstance(x, PreTrainedModel) and x is not decoder for x in part.modules())


def _guard(model: Any, *args: Any, **kwargs: Any) -> Any:
    mask = (dict(zip(model._mixkern_state, args, strict=False)) | kwargs).get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.dtype != torch.bool:
        refuse_if((mask > 1).any(), _NUMBERED.format(type(model).__name__))
    return stock_forward(model)(model, *args, **kwargs)
