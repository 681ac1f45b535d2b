"""How a patched model refuses an input that it cannot honour."""

from typing import NoReturn

from torch import Tensor
from transformers.utils.import_utils import is_tracing

from mixkern._versions.torch import assert_on_device

_REFUSAL = (
    "a model patched by mixkern cannot take {}. mixkern.unpatch(model) restores the stock one"
)


class Obstacle(Exception):
    """Why no graph can serve a call of `generate`, which then runs without one."""


def refuse(what: str) -> NoReturn:
    raise ValueError(_REFUSAL.format(what))


def refuse_if(found: Tensor, what: str) -> None:
    """Refuse by a tensor's value. A graph asserts instead, so no valid batch may come here."""
    if is_tracing(found):
        assert_on_device(~found, _REFUSAL.format(what))
    elif found:
        refuse(what)


def refuse_dropout(rate: float, training: bool) -> None:
    if rate and training:
        refuse(f"attention dropout ({rate}) in training; load the model with it set to 0")


def refuse_unread() -> NoReturn:
    """For a layer or a mask that is reached without passing through a patched decoder."""
    raise ValueError(
        "mixkern's layers need their inputs to come through a patched decoder, which finds "
        "padding and packed documents. Call mixkern.patch(model) and then the model itself"
    )
