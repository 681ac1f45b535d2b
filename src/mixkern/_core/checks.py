"""Argument checks. Each error names the argument, what it got and what it needs."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
GATES = ("silu", "gelu", "gelu_tanh")
INDICES = (torch.int32, torch.int64)
FP8 = torch.float8_e4m3fn
MAX_KEYS = 1 << 30  # indices are int32, with room for a tile's overhang
MAX_ROWS = 2**30  # row numbers are int32, with room for a tile's overhang


class DtypeError(TypeError, ValueError):
    """A tensor of the wrong dtype, which callers may fairly catch as either error."""


class Arguments:
    """Checks one call's tensors against each other: sizes by name, main dtype and device.

    args = Arguments()
    args.main("x", x, "b T H P")
    args.small("dt", dt, "b T H")  # raises unless b, T and H are those of x
    """

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self._first: tuple[str, torch.device] | None = None
        self._main: tuple[str, torch.dtype] | None = None

    def main(
        self, name: str, value: Tensor, axes: str | None, dtypes: Collection[torch.dtype] = FLOATS
    ) -> Tensor:
        """A main input, returned as autocast casts it. All main inputs share one dtype."""
        self.tensor(name, value, axes, dtypes)
        value = autocast(value)
        if self._main is None:
            self._main = name, value.dtype
        elif value.dtype != self._main[1]:
            other, dtype = self._main
            raise DtypeError(f"{name} has dtype {value.dtype}; it needs {dtype}, as {other} has")
        return value

    def rows(self, name: str, value: Tensor) -> Tensor:
        """A main input of shape (..., width)."""
        value = self.main(name, value, None)
        if value.ndim == 0:
            raise ValueError(f"{name} has shape (); it needs (..., width)")
        self.sizes["width"] = value.shape[-1]
        return value

    def like(self, name: str, value: Tensor, first: Tensor) -> Tensor:
        """A main input with the shape of the first one."""
        value = self.main(name, value, None)
        if value.shape != first.shape:
            assert self._main is not None
            needs = f"{tuple(first.shape)}, as {self._main[0]} has"
            raise ValueError(f"{name} has shape {tuple(value.shape)}; it needs {needs}")
        return value

    def small(self, name: str, value: Tensor | None, axes: str | None) -> None:
        """An optional input of any float dtype, which autocast leaves alone."""
        if value is not None:
            self.tensor(name, value, axes, FLOATS)

    def index(self, name: str, value: Tensor | None, axes: str | None) -> None:
        """An optional int32 or int64 input."""
        if value is not None:
            self.tensor(name, value, axes, INDICES)

    def tensor(
        self, name: str, value: Tensor, axes: str | None, dtypes: Collection[torch.dtype]
    ) -> None:
        """A required input. `axes` names its axes ("b T H"); None takes any shape."""
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is of type {type(value).__name__}; it needs to be a tensor")
        if value.dtype not in dtypes:
            choices = " or ".join(str(dtype) for dtype in dtypes)
            raise DtypeError(f"{name} has dtype {value.dtype}; it needs {choices}")
        if self._first is None:
            self._first = name, value.device
        elif value.device != self._first[1]:
            other, device = self._first
            raise ValueError(
                f"{name} is on {value.device}; it needs to be on {device}, as {other} is"
            )
        if axes is not None:
            self.shape(name, value.shape, axes)

    def shape(self, name: str, shape: Sequence[int], axes: str) -> None:
        names, sizes, bound = axes.split(), self.sizes, len(self.sizes)
        if len(names) == len(shape):
            for i, axis in enumerate(names):
                if sizes.setdefault(axis, shape[i]) != shape[i]:
                    break
            else:
                return
        needs = ", ".join(f"{a}={sizes[a]}" if a in list(sizes)[:bound] else a for a in names)
        raise ValueError(f"{name} has shape {tuple(shape)}; it needs ({needs})")


def autocast(x: Tensor) -> Tensor:
    """Cast x as autocast casts the inputs of a matrix product."""
    if autocasting(x) and x.dtype in (torch.float32, torch.bfloat16, torch.float16):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype of `autocast(x)`."""
    if autocasting(x) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def autocasting(x: Tensor) -> bool:
    """Whether autocast is on for x's device."""
    if x.is_cuda:  # naming a device's type takes longer than the rest of this
        return torch.is_autocast_enabled("cuda")
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums, states and scores for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_int(name: str, value: int, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}; it needs to be an int")
    if least is not None and value < least:
        raise ValueError(f"{name} is {value}; it needs to be at least {least}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def check_float(name: str, value: float, least: float = -math.inf, finite: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} is {value!r}; it needs to be a number")
    if finite and not -math.inf < value < math.inf:
        raise ValueError(f"{name} is {value}; it needs to be finite")
    if not value >= least:
        raise ValueError(f"{name} is {value}; it needs to be a number of at least {least}")
    return float(value)


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it needs to be True or False")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it needs to be one of {choices}")


def check_offsets(name: str, offsets: Tensor, total: int) -> None:
    """Check the values of `cu_seqlens` on the CPU. Elsewhere that would stall the device."""
    if not offsets.is_cpu:
        return
    if offsets[0] != 0 or offsets[-1] > total or (offsets.diff() < 0).any():
        raise ValueError(
            f"{name} is {offsets}; it needs to start at 0, never fall and end at or before {total}"
        )


def check_keys(name: str, keys: int) -> None:
    if keys > MAX_KEYS:
        raise ValueError(f"{name} has {keys} keys; it needs at most {MAX_KEYS}")


def check_rows(name: str, count: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(f"{name} makes {count} rows; it needs to make at most {MAX_ROWS}")


def check_topk(topk: int) -> int:
    topk = check_int("topk", topk, least=1)
    if topk > MAX_KEYS:
        raise ValueError(f"topk is {topk}; it needs to be at most {MAX_KEYS}")
    return topk
