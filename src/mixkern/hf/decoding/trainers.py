"""Seeing through the wrappers that trainers put on a model's `forward`, as in GRPO's sampling."""

import inspect
from typing import Any

import torch

from mixkern._versions.accelerate import FLOAT32_WRAPPER
from mixkern._versions.torch import AUTOCAST_WRAPPER, autocast_in
from mixkern._versions.trl import HEAD_WRAPPER
from mixkern.hf.refusals import Obstacle

# Apart from turning autocast on, none changes a step's logits.
_WRAPPERS = {x[:2]: x[2] for x in (AUTOCAST_WRAPPER, FLOAT32_WRAPPER, HEAD_WRAPPER)}


def autocast_of(model: Any) -> torch.dtype | None:
    """The dtype to which a call of the model would cast. A step calls its class's `forward`."""
    kind, function = model.device.type, model.forward
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    while (function := getattr(function, "__func__", function)) is not type(model).forward:
        place = None
        if inspect.isfunction(function):
            place = function.__globals__.get("__name__"), function.__code__.co_name
        if place not in _WRAPPERS:
            raise Obstacle("the model has a forward of its own, as with offloading")
        held = inspect.getclosurevars(function).nonlocals
        if place == AUTOCAST_WRAPPER[:2]:
            dtype = autocast_in(held, kind, dtype)
        function = held.get(name := _WRAPPERS[place])  # type: ignore[index]
        function = function if inspect.isroutine(function) else getattr(function, name, None)
    return dtype
