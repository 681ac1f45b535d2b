"""Results that wait for their use, so that one kernel can compute both.

Any use but the expected one computes them as usual, so the model's code is right whatever it does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mixkern._versions.torch import map_leaves, write_count
from mixkern.hf.adapters import norm, rotation
from mixkern.ops.linear_step import linear_step
from mixkern.ops.quant import PackedWeight
from mixkern.ops.rotary_append import rotary_append

_SUMS = torch.add, Tensor.add, Tensor.__add__


class Pending:
    def __init__(self, x: Tensor, shape: tuple[int, ...], compute: Callable[[], Tensor]) -> None:
        self.shape, self.ndim = torch.Size(shape), len(shape)
        self.dtype, self.device = x.dtype, x.device
        self.compute, self.result = compute, None
        self.source, self.writes = x, write_count(x)

    def check(self) -> None:
        if write_count(self.source) != self.writes:
            raise RuntimeError("a layer changed its input in place before using a result of it")

    def value(self) -> Tensor:
        if self.result is None:
            self.check()
            self.result = self.compute()  # type: ignore[assignment]
        return self.result  # type: ignore[return-value]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value(), name)

    def __add__(self, other: Any) -> Tensor:
        return self.value() + other

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _SUMS and len(args) == 2 and not kwargs and isinstance(args[1], Pending):
            return args[1] + value_of(args[0])
        args, kwargs = map_leaves(value_of, (args, kwargs or {}))
        return function(*args, **kwargs)


def _forwarded(name: str) -> Any:
    return lambda self, *args: getattr(self.value(), name)(*args)


# Python looks for operators on the class.
for _name in (
    "getitem",
    "setitem",
    "len",
    "neg",
    "radd",
    "sub",
    "mul",
    "rmul",
    "truediv",
    "matmul",
):
    setattr(Pending, f"__{_name}__", _forwarded(f"__{_name}__"))


def value_of(x: Any) -> Any:
    return x.value() if isinstance(x, Pending) else x


class Normed(Pending):
    """It waits for projections."""

    def __init__(self, x: Tensor, gain: norm.Gain) -> None:
        super().__init__(x, x.shape, lambda: norm.apply(gain, x))
        self.gain = gain


def project(x: Any, weights: list[Any], biases: list[Any], **options: Any) -> Tensor:
    if isinstance(x, Normed) and x.result is None:
        x.check()
        options |= {"norm_weight": x.gain.weight, "eps": x.gain.eps, "offset": x.gain.offset}
        x = x.source
    return linear_step(value_of(x), weights, biases, **options)


class Product(Pending):
    """A projection that waits for a residual."""

    def __init__(self, x: Tensor, weight: Tensor | PackedWeight, bias: Tensor | None) -> None:
        super().__init__(x, (*x.shape[:-1], weight.shape[0]), lambda: linear_step(x, weight, bias))
        self.operands = x, weight, bias

    def __add__(self, other: Any) -> Tensor:
        other = value_of(other)
        fits = isinstance(other, Tensor) and (other.shape, other.dtype) == (self.shape, self.dtype)
        if self.result is not None or not fits:
            return self.value() + other
        self.check()
        return linear_step(*self.operands, residual=other)


class Turned(Pending):
    """Queries or keys, (B, H, T, D), whose rotation waits for the keys' append."""

    def __init__(self, turn: "Turn", index: int) -> None:
        x = turn.heads[index].transpose(1, 2)
        super().__init__(x, x.shape, lambda: turn.apart(index).transpose(1, 2))
        self.turn, self.index = turn, index

    def append_with(self, v: Any, pages: dict[str, Any]) -> bool:
        """Whether it has appended these keys and values."""
        turn, v = self.turn, value_of(v)
        if self.index != 1 or turn.results or v.dtype != self.dtype:
            return False
        self.check()
        options = rotation.arguments_of(turn.form, turn.cos, turn.sin, turn.gains)
        q = rotary_append(turn.heads[0], turn.heads[1], v.transpose(1, 2), **options, **pages)
        turn.results[0] = q
        return True


class Turn:
    def __init__(self, form: rotation.Form, q: Tensor, k: Tensor, *rest: Any) -> None:
        self.form, self.heads, (self.cos, self.sin, self.gains) = form, (q, k), rest
        self.results: dict[int, Tensor] = {}

    def apart(self, index: int) -> Tensor:
        if index not in self.results:
            turned = rotation.turn_heads(self.form, *self.heads, self.cos, self.sin, self.gains)
            self.results = dict(enumerate(turned)) | self.results
        return self.results[index]


def postpone(
    form: rotation.Form, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, gains: Any
) -> Any:
    """Takes the arguments of `turn_heads`. None if its results would need more than the kernel."""
    widens = form.promotes and cos.dtype != q.dtype
    if form.regroups or widens or any(gain.dtype(q) != q.dtype for gain in gains or ()):
        return None
    turn = Turn(form, q, k, cos, sin, gains)
    return Turned(turn, 0), Turned(turn, 1)
