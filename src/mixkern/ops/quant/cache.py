"""Keeping the FP8 copies of weights from one call to the next."""

import contextlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixkern._core.backends import use_kernels
from mixkern._core.checks import check_flag
from mixkern._versions.torch import current_stream, write_count
from mixkern.ops.quant import copies
from mixkern.ops.quant.copies import Copies, Copy
from mixkern.ops.quant.recipe import SQUARES, Recipe

_PLAIN = (Tensor, torch.nn.Parameter)


class Float8Cache:
    """Keeps weights quantized between calls of `fp8_linear` and `moe_experts(fp8=True)`.

    Each call reads the weight, compares it with a 64-bit fingerprint on the device, and quantizes
    only what has changed. So it does not matter what wrote the weight, and results have the same
    bits as without a cache. It holds two bytes a weight, for as long as the weight's memory lives.
    A copy or a pickle of it is empty. `torch.compile` and CUDA graphs pass it by.

    Args:
        share_inputs: `fp8_linear` quantizes a tensor once for all the weights that it meets in a
            row, as those of q, k and v. Between those calls, write it only as autograd sees.
    """

    def __init__(self, *, share_inputs: bool = False) -> None:
        check_flag("share_inputs", share_inputs)
        self.share_inputs = share_inputs
        self._weights = weakref.WeakKeyDictionary[Any, dict[Hashable, _Kept]]()  # by storage
        self._last_input: list[_Input] = []

    def clear(self) -> None:
        """Free all that it holds."""
        self._weights.clear()
        self._last_input.clear()

    @property
    def nbytes(self) -> int:
        """The memory that the weights' copies take."""
        return sum(kept.nbytes for views in self._weights.values() for kept in views.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Float8Cache, (), {"share_inputs": self.share_inputs}


class Loan(NamedTuple):
    """A weight's copies, which are up to date for one forward pass."""

    kept: "_Kept"
    weight: Tensor
    turn: int

    @property
    def copies(self) -> Copies:
        return self.kept.copies

    def extend_to(self, result: Tensor) -> None:
        """And for its backward pass: a call in between may meet other values in the same memory."""
        if result.grad_fn is not None:
            result.grad_fn.register_prehook(self._renew)

    def _renew(self, _: Any) -> None:
        if self.kept.turn != self.turn:
            self.kept.update(self.weight)


def usable(cache: Float8Cache | None, x: Tensor) -> Float8Cache | None:
    """Check the argument. Returns None where a graph would hold on to the cache's memory."""
    if cache is not None and not isinstance(cache, Float8Cache):
        raise TypeError(f"cache is of type {type(cache).__name__}; it needs to be a Float8Cache")
    if cache is None or torch.compiler.is_compiling() or type(x) not in _PLAIN or x.is_meta:
        return None
    return None if x.is_cuda and torch.cuda.is_current_stream_capturing() else cache


def borrow(
    cache: Float8Cache,
    weight: Tensor,
    dtype: torch.dtype,
    recipe: Recipe,
    operation: str,
    backend: str,
) -> Loan | None:
    """The copies of `weight.to(dtype)`, if they can be kept."""
    if type(weight) not in _PLAIN or weight.numel() == 0:
        return None
    weight = weight.detach()
    views = cache._weights.setdefault(weight.untyped_storage(), {})
    view = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
    # Another stream could read the copies while this one writes them.
    setting = dtype, recipe, use_kernels(operation, backend, weight), _stream(weight)
    kept = views.get(view)
    if kept is None or kept.setting != setting:
        kept = views[view] = _Kept(weight, setting)
    kept.update(weight)
    return Loan(kept, weight, kept.turn)


def shared_input(
    cache: Float8Cache, x: Tensor, weight: Tensor, setting: Hashable, quantize: Callable[[], Any]
) -> Any:
    """`quantize()`, or what it gave for the last call, if that had this x and another weight."""
    if not cache.share_inputs or x.is_inference():
        return quantize()
    last, state = cache._last_input, (setting, write_count(x), x.data_ptr(), _stream(x))
    for known in last:
        if known.x() is x and known.state == state and id(weight) not in known.users:
            known.users.add(id(weight))
            return known.copies
    last.clear()
    made = quantize()
    last[:] = [_Input(weakref.ref(x, lambda _: last.clear()), state, {id(weight)}, made)]
    return made


class _Input(NamedTuple):
    x: weakref.ref
    state: Hashable
    users: set[int]
    copies: Any


class _Kept:
    """One weight's copies. It holds no reference to the weight."""

    def __init__(
        self, weight: Tensor, setting: tuple[torch.dtype, Recipe, bool, int | None]
    ) -> None:
        self.setting, self.turn, self._flipped = setting, 0, copies.is_transposed(weight)
        stored = weight.mT if self._flipped else weight
        with torch.inference_mode(False), torch.no_grad():  # a later call may save them
            first = copies.empty_rowwise(stored, SQUARES)
            second = copies.empty_columnwise(stored, SQUARES)
            self._written = first, second, torch.zeros_like(first.scales, dtype=torch.int64)
            # With version counters of their own, since an update restores what a graph has saved.
            first, second = (Copy(x.data.data, x.scales.data) for x in (first, second))
            second = copies.unpadded(second, stored.shape[-2])
        self.copies = Copies(second, first) if self._flipped else Copies(first, second)

    @property
    def nbytes(self) -> int:
        first, second, fingerprints = self._written
        return sum(x.nbytes for x in (*first, *second, fingerprints))

    def update(self, weight: Tensor) -> None:
        dtype, recipe, on_kernels, _ = self.setting
        self.turn += 1
        elsewhere = weight.is_cuda and weight.get_device() != torch.cuda.current_device()
        with torch.cuda.device(weight.device) if elsewhere else contextlib.nullcontext():
            stored = weight.mT if self._flipped else weight
            writer = copies.writer(on_kernels)
            writer.write(stored, dtype, (recipe, recipe), *self._written)


def _stream(x: Tensor) -> int | None:
    return current_stream(x.get_device()) if x.is_cuda else None
