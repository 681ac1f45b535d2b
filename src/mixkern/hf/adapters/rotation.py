"""Stand-ins for the functions with which transformers' attention layers turn queries and keys."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixkern.hf.adapters import probing
from mixkern.hf.adapters.norm import Gain
from mixkern.hf.adapters.plain import is_plain, keeping_dtype, postponer
from mixkern.ops.rotary import rotary

# How cos and sin hold each pair's angle: in both halves, twice in a row, or once.
_ANGLES: dict[str, Callable[[Tensor], Tensor]] = {
    "halves": lambda x: x[..., : x.shape[-1] // 2],
    "pairs": lambda x: x[..., ::2],
    "once": lambda x: x,
}


class Form(NamedTuple):
    angles: str
    interleaved: bool
    regroups: bool  # whether adjacent pairs come out as two halves
    backwards: bool
    promotes: bool = False  # whether wider angles widen the results


class Unnormalized:
    """Heads whose norm is left to the rotation. Code that takes them for a tensor fails."""

    def __init__(self, norm: Callable[[Tensor], Tensor], gain: Gain, x: Tensor) -> None:
        self.norm, self.gain, self.x = norm, gain, x

    def transpose(self, first: int, second: int) -> "Unnormalized":
        assert (first, second, self.x.ndim) == (1, 2, 4)
        return Unnormalized(self.norm, self.gain, self.x.transpose(1, 2))


def is_rotation(name: str, function: Any) -> bool:
    return name.startswith("apply_") and ("rotary" in name or "rope" in name) and callable(function)


@functools.cache
def replacement(stock: Any) -> Callable[..., Any] | None:
    """A function that gives what `stock` gives, if `rotary` can."""
    if not stock.__module__.startswith("transformers."):
        return None
    # With the `kernels` package installed, the function is a module.
    names = list(inspect.signature(getattr(stock, "forward", stock)).parameters)
    turn: Any = _turn_one if names[1:3] == ["cos", "sin"] else _turn_both
    form = _form(stock, turn is _turn_one)
    return form and functools.partial(turn, stock, form)


def form_of(stock: Any) -> Form | None:
    """That of a function which turns both q and k."""
    ours: Any = replacement(stock)
    return ours.args[1] if ours and ours.func is _turn_both else None


def _turn_both(stock: Any, form: Form, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """For a call with q and k as (B, H, T, D), cos and sin."""
    if len(args) == 4 and not kwargs:
        q, k, cos, sin = args
        gains = None
        if type(q) is Unnormalized:
            gains, q, k = (q.gain, k.gain), q.x, k.x
        if _takes(form, q, cos, sin, 2) and is_plain(k) and k.dtype == q.dtype:
            call = form, q.transpose(1, 2), k.transpose(1, 2), cos, sin, gains
            if (postpone := postponer.get()) and (waiting := postpone(*call)):
                return waiting
            q, k = turn_heads(*call)
            return q.transpose(1, 2), k.transpose(1, 2)
    return stock(*(x.norm(x.x) if type(x) is Unnormalized else x for x in args), **kwargs)


def _turn_one(stock: Any, form: Form, *args: Any, **kwargs: Any) -> Tensor:
    """For a call with x as (B, T, H, D), cos and sin."""
    if len(args) == 3 and kwargs == {"unsqueeze_dim": 2}:
        x, cos, sin = args
        if _takes(form, x, cos, sin, 1):
            return turn_heads(form, x, x.detach()[:, :, :1], cos, sin)[0]  # the kernel needs a k
    return stock(*args, **kwargs)


def _takes(form: Form, x: Any, cos: Any, sin: Any, token_axis: int) -> bool:
    is_heads = is_plain(x) and x.ndim == 4
    return is_heads and takes_angles(form, cos, sin, x.shape[0], x.shape[token_axis])


def takes_angles(form: Form, cos: Any, sin: Any, B: int, T: int) -> bool:
    if not (is_plain(cos) and is_plain(sin) and cos.ndim == 3):
        return False
    if cos.requires_grad or sin.requires_grad:  # learned frequencies
        return False
    rows, tokens, width = cos.shape
    is_even = form.angles == "once" or width % 2 == 0
    return is_even and tokens == T and rows in (1, B)


def turn_heads(
    form: Form,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    gains: tuple[Gain, Gain] | None = None,
) -> tuple[Tensor, Tensor]:
    q_dtype = k_dtype = q.dtype
    if gains is not None:
        q_dtype, k_dtype = gains[0].dtype(q), gains[1].dtype(k)
    arguments = arguments_of(form, cos, sin, gains)
    with keeping_dtype(q):
        q, k = rotary(q, k, **arguments)
    return _finish(form, q, q_dtype, cos.dtype), _finish(form, k, k_dtype, cos.dtype)


def arguments_of(
    form: Form, cos: Tensor, sin: Tensor, gains: tuple[Gain, Gain] | None
) -> dict[str, Any]:
    """Those of `rotary` that follow q and k."""
    angles = _ANGLES[form.angles]
    cos, sin = angles(cos), angles(-sin if form.backwards else sin)
    found: dict[str, Any] = {"cos": cos, "sin": sin, "interleaved": form.interleaved}
    if gains is not None:
        first, second = gains
        found |= {"q_weight": first.weight, "k_weight": second.weight}
        found |= {"eps": first.eps, "offset": first.offset}
    return found


def _finish(form: Form, x: Tensor, dtype: torch.dtype, angles: torch.dtype) -> Tensor:
    if form.regroups:
        x = x.unflatten(-1, (-1, 2)).mT.flatten(-2)
    if form.promotes and angles != dtype:
        dtype = torch.promote_types(dtype, angles)
    return x if x.dtype == dtype else x.to(dtype)


@probing.probe
def _form(stock: Any, single: bool) -> Form | None:
    angle = 3 * probing.waves(2, 5, 4)
    stored = {
        "halves": angle.repeat(1, 1, 2),
        "pairs": angle.repeat_interleave(2, -1),
        "once": angle,
    }

    def call(function: Any, form: Form, width: int, dtype: torch.dtype) -> Tensor:
        # Their scale shows a function that expects cos² + sin² to be 1, which YaRN's are not.
        angles = 1.3 * stored[form.angles].cos(), 1.3 * stored[form.angles].sin()
        q, k = (probing.waves(2, 5, heads, width, phase=heads).to(dtype) for heads in (3, 1))
        if single:
            return function(q, *angles, unsqueeze_dim=2)
        return torch.cat(function(q.transpose(1, 2), k.transpose(1, 2), *angles), 1)

    either = False, True
    for form in itertools.starmap(Form, itertools.product(_ANGLES, either, either, either)):
        ours = functools.partial(_turn_one if single else _turn_both, None, form)
        # Heads that are wider than the angles are turned in part, or else are an error in stock.
        whole, part = (probing.probe(call)(stock, form, x, torch.float32) for x in (8, 12))
        if probing.agree(whole, call(ours, form, 8, torch.float32), 1e-5) and (
            part is None or probing.agree(part, call(ours, form, 12, torch.float32), 1e-5)
        ):
            return form._replace(promotes=call(stock, form, 8, torch.bfloat16).itemsize == 4)
    return None
