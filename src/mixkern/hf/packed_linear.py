"""A linear layer whose weight stays as a checkpoint has it.

Its `weight` stands for the values: it has their shape and dtype, a read expands them for that one
use, and a write makes the layer a plain one. So code that knows nothing of packing, such as a
model's own or PEFT's merge, gets right results.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from mixkern._versions.torch import map_leaves, without_subclasses
from mixkern.hf import packed_weights
from mixkern.hf.patching.classes import move
from mixkern.ops.linear_step import packed_linear

_FACTS = {"shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "__len__"}
_FACTS |= {"size", "dim", "numel", "element_size", "get_device", "is_floating_point", "is_complex"}
_FACTS |= {"requires_grad", "grad", "grad_fn", "is_leaf"}


class PackedLinear(nn.Linear):
    """Made by `convert`. Its weight is frozen, and its bias is an ordinary parameter."""

    stock: type[nn.Linear] = nn.Linear
    weight_like: Tensor  # empty; it follows the model's casts, which the packed tensors ignore

    def forward(self, input: Tensor) -> Tensor:
        return packed_linear(input, packed_weights.weight(self, "weight"), self.bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        device = packed_weights.weight(self, "weight").codes.device
        one = torch.empty((), dtype=self.weight_like.dtype, device=device)
        values = one.expand(self.out_features, self.in_features).as_subclass(_Values)
        values.layer = self
        return values

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            restore(self)
        nn.Module.__setattr__(self, name, value)

    def __reduce_ex__(self, _: Any) -> tuple:
        return _new, (self.stock,), self.__getstate__()


def convert(linear: nn.Linear, dtype: torch.dtype) -> None:
    """For a layer that holds packed tensors. `dtype` is the one that their values stand in for.

    Call it once the model is initialised, since initialising is a write.
    """
    device = packed_weights.weight(linear, "weight").codes.device
    like = torch.empty(0, dtype=dtype, device="cpu" if device.type == "meta" else device)
    linear.register_buffer("weight_like", like, persistent=False)
    if not isinstance(linear, PackedLinear):
        stock: Any = type(linear)
        move(linear, _packed_class(stock))


def restore(layer: PackedLinear) -> None:
    """Make it the layer that it was, with its values as a parameter."""
    cls = type(layer)
    move(layer, layer.stock)
    try:
        packed_weights.expand(layer, layer.weight_like.dtype)
    except BaseException:  # it is offloaded, or the values do not fit
        move(layer, cls)
        raise
    del layer.weight_like


def unpack(layer: nn.Module, dtype: torch.dtype) -> None:
    """Expand a packed layer of either kind. `dtype` is for experts, which keep none."""
    if isinstance(layer, PackedLinear):
        restore(layer)
    else:
        packed_weights.expand(layer, dtype)


@functools.cache
def _packed_class(stock: Any) -> type[PackedLinear]:
    """A subclass of `nn.Linear` keeps its own `forward`, which then reads `weight`."""
    if stock is nn.Linear:
        return PackedLinear
    return type(f"Packed{stock.__name__}", (stock, PackedLinear), {"stock": stock})


def _new(stock: Any) -> PackedLinear:
    return object.__new__(_packed_class(stock))


class _Values(Tensor):
    layer: Any

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__ + ("_" if name == "__set__" else "")
        if name in _FACTS:
            with without_subclasses():
                return function(*args, **kwargs)
        if name == "data_ptr" and _is_packed(args[0]):  # it would point at freed memory
            raise NotImplementedError("a packed weight has no address; mixkern.unpatch expands it")
        if name in ("data", "detach"):  # a write may follow
            return args[0]
        if name == "requires_grad_" and False in (*args[1:], *kwargs.values()):
            return args[0]
        written = kwargs.get("out")
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            written = args[0] if args else kwargs.get("tensor")  # `nn.init` passes it by name
        if _is_packed(written):
            restore(written.layer)
            written.layer.weight.requires_grad_(False)
        args, kwargs = map_leaves(_values, (args, kwargs))
        with torch.set_grad_enabled(torch.is_grad_enabled() and not isinstance(written, cls)):
            return function(*args, **kwargs)


def _is_packed(x: Any) -> Any:
    return isinstance(x, _Values) and isinstance(x.layer, PackedLinear)


def _values(x: Any) -> Any:
    if _is_packed(x):
        return packed_weights.weight(x.layer, "weight").dequantize(x.dtype)
    return x.layer.weight if isinstance(x, _Values) else x
