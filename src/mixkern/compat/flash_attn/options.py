"""The arguments that all of flash-attention's functions share, and their checks."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixkern._core.checks import Arguments, autocasting, check_float, check_int, wide
from mixkern._core.ops import full_precision

Results = tuple[Tensor, ...]  # the output, then the lse if it is wanted


class Options(NamedTuple):
    scale: float | None
    left: int  # −1 is no limit
    right: int
    softcap: float
    slopes: Tensor | None  # (B or 1, Hq, 1)
    lse: bool
    half: bool  # whether the caller's tensors are 16-bit

    @property
    def keywords(self) -> dict[str, Any]:
        """As the operations take them. They replay a call only if its window is not a pair."""
        window: Any = self.left, self.right
        if self.right in (0, self.left):
            window = None if self.left < 0 else self.left + 1
        rest = {"softcap": self.softcap, "scale": self.scale, "return_lse": self.lse}
        return {"causal": self.right == 0, "window": window, **rest}


def check_options(
    args: Arguments,
    q: Tensor,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    lse: bool,
) -> Options:
    """`args` knows B, Hq and Hkv."""
    Hq, Hkv = args.sizes["Hq"], args.sizes["Hkv"]
    if Hkv == 0 or Hq % Hkv:
        raise ValueError(f"the keys have {Hkv} heads; they need a number that divides q's {Hq}")
    window_size = number(window_size)
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r}; it needs to be (left, right)")
    left, right = (max(check_int("a side of window_size", number(x)), -1) for x in window_size)
    if softmax_scale is not None:
        softmax_scale = check_float("softmax_scale", number(softmax_scale))
    softcap = max(check_float("softcap", number(softcap)), 0.0)
    if alibi_slopes is not None:
        shared = getattr(alibi_slopes, "ndim", 1) == 1
        args.small("alibi_slopes", alibi_slopes, "Hq" if shared else "B Hq")
        alibi_slopes = alibi_slopes.detach().to(wide(q.dtype)).reshape(-1, Hq, 1)
    right, half = 0 if causal else right, q.dtype.itemsize == 2
    return Options(softmax_scale, left, right, softcap, alibi_slopes, bool(lse), half)


def number(x: Any) -> Any:
    """flash-attention's bindings take a tensor wherever they take a number."""
    return x.tolist() if isinstance(x, Tensor) else x


def check_range(name: str, x: Tensor | None, most: int, reason: str) -> None:
    """Check a tensor's values on the CPU. Elsewhere that would stall the device."""
    if x is None or not x.is_cpu or torch.compiler.is_compiling():
        return
    if ((x < 0) | (x > most)).any():
        raise ValueError(f"{name} is {x}; each needs to be from 0 to {most}, {reason}")


def uncast(q: Tensor) -> contextlib.AbstractContextManager[Any]:
    """flash-attention keeps its inputs' dtype under autocast."""
    return full_precision(q) if autocasting(q) else contextlib.nullcontext()


def as_results(returned: Tensor | Results) -> Results:
    return returned if isinstance(returned, tuple) else (returned,)


def flash_lse(lse: Tensor) -> Tensor:
    """flash-attention gives +inf for a query that sees no key."""
    return lse.masked_fill(lse.isneginf(), torch.inf)
