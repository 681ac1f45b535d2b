"""How a patched model refuses an input that it cannot honour."""

from typing import NoReturn

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

_REFUSAL = (
    "a model patched by mixkern cannot take {}. mixkern.unpatch(model) restores the stock one"
)
RECURRENT_HOLES = "padding between tokens, which its convolutions would see; pad on the left"


def refuse(what: str) -> NoReturn:
    raise ValueError(_REFUSAL.format(what))


def refuse_if(found: Tensor, what: str) -> None:
    """Refuse by a tensor's value. A graph cannot read it on the host, so it asserts instead."""
    if is_tracing(found):
        torch._assert_async(~found, _REFUSAL.format(what))
    elif found:
        refuse(what)
