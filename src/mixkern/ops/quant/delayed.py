"""The step of delayed scaling that turns recorded amaxes into the next scales."""

import torch
from torch import Tensor

from mixkern._core.checks import check_choice, check_float, check_int
from mixkern._core.ops import define_op
from mixkern.ops.quant.recipe import ELEMENTS, FLOAT32_MAX, Recipe

MAX_MARGIN = 64


def update_scale(
    scale: Tensor,
    amax: Tensor,
    history: Tensor | None,
    recipe: Recipe,
    margin: float,
    history_len: int,
    algo: str,
) -> Tensor:
    """Update `scale` and zero `amax`. Returns the history, (history_len, members), latest first."""
    margin = check_float("margin", margin, -MAX_MARGIN)
    if margin > MAX_MARGIN:
        raise ValueError(f"margin is {margin}; it needs to be at most {MAX_MARGIN}")
    history_len = check_int("history_len", history_len, 1)
    check_choice("algo", algo, ("max", "most_recent"))
    if history is None or len(history) != history_len:
        old, history = history, amax.new_zeros(history_len, amax.numel())
        if old is not None:
            history[: len(old)] = old[:history_len]
    target = ELEMENTS[recipe.element].largest * 2.0**-margin
    with torch.no_grad():
        _advance(scale, amax, history, target, algo == "max")
    return history


# An op, because the quotients of compiled code are not correctly rounded.
@define_op("update_scale", fake=lambda *_: None, mutates=["scale", "amax", "history"])
def _advance(scale: Tensor, amax: Tensor, history: Tensor, target: float, longest: bool) -> None:
    history.copy_(torch.cat([amax.view(1, -1), history[:-1]]))
    peak = (history.amax(0) if longest else history[0]).view_as(scale)
    # Between these bounds a scale and its inverse are both finite.
    wanted = torch.full_like(peak, target).div_(peak).clamp_(2.0**-127, FLOAT32_MAX)
    scale.copy_(torch.where(peak > 0, wanted, scale))
    amax.zero_()
