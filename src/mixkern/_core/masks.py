"""Which keys a query sees: the checks of windows, bounds and biases."""

from torch import Tensor

from mixkern._core.checks import (
    Arguments,
    check_flag,
    check_int,
)

# Offsets are clipped to ±FAR and a window's sides to UNLIMITED, so their sums fit in int64.
FAR = 2**60
UNLIMITED = 2**61


def check_bias(bias: Tensor, full: tuple[int, int, int, int]) -> Tensor:
    shape = (1,) * (4 - bias.ndim) + tuple(bias.shape)
    if bias.ndim > 4 or any(n != 1 and n != m for n, m in zip(shape, full, strict=True)):
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}; it needs to broadcast to (B, Hq, Tq, Tk) = {full}"
        )
    return bias.view(shape)


def check_bounds(
    args: Arguments,
    Tq: int,
    Tk: int,
    kv_start: int | Tensor | None,
    kv_end: int | Tensor | None,
    q_offset: int | Tensor | None,
) -> tuple[int | Tensor, int | Tensor, int | Tensor | None]:
    start = 0 if kv_start is None else _bound(args, "kv_start", kv_start, 0, Tk)
    end = Tk if kv_end is None else _bound(args, "kv_end", kv_end, 0, Tk)
    if q_offset is not None:
        q_offset = _bound(args, "q_offset", q_offset, -FAR, FAR)
    elif not isinstance(end, Tensor):
        q_offset = end - Tq
    return start, end, q_offset


def _bound(args: Arguments, name: str, value: int | Tensor, least: int, most: int) -> int | Tensor:
    if isinstance(value, Tensor):
        args.index(name, value, "B")
        return value
    return min(max(check_int(name, value), least), most)


def check_window(causal: bool, window: int | tuple[int, int] | None) -> tuple[int, int]:
    """How many keys a query sees before its own position, and how many after."""
    check_flag("causal", causal)
    if window is None:
        left = right = UNLIMITED
    elif isinstance(window, (tuple, list)):
        if len(window) != 2:
            raise ValueError(f"window is {window!r}; it needs to be an int or (left, right)")
        sides = [check_int("a side of window", side, least=-1) for side in window]
        left, right = (UNLIMITED if side == -1 else min(side, UNLIMITED) for side in sides)
    else:
        left = right = min(check_int("window", window, least=1) - 1, UNLIMITED)
    return left, 0 if causal else right
