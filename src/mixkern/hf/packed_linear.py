"""A linear layer whose weight stays as a checkpoint has it.

Its `weight` stands for the values: it has their shape and dtype, a read expands them for that one
use, and a write, even through a view, makes the layer a plain one. So code that knows nothing of
packing, such as a model's own or PEFT's merge, gets right results.
"""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mixkern._versions.torch import map_leaves, without_subclasses, write_count
from mixkern.hf import packed_weights
from mixkern.hf.patching.classes import move
from mixkern.ops.linear_step import packed_linear
from mixkern.ops.quant import PackedWeight

_PLACE = {"device", "get_device", "is_cpu", "is_cuda", "is_meta"}
_FACTS = {"shape", "ndim", "dtype", "layout", "__len__"}
_FACTS |= {"size", "dim", "numel", "element_size", "is_floating_point", "is_complex"}
_FACTS |= {"requires_grad", "grad", "grad_fn", "is_leaf"}
# These change the tensor itself, and not its values.
_REBINDING = {"data_", "set_", "requires_grad_", "resize_", "resize_as_", "as_strided_", "t_"}
_REBINDING |= {"transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"}


class PackedLinear(nn.Linear):
    """Made by `convert`. Its weight is frozen, and its bias is an ordinary parameter."""

    stock: type[nn.Linear] = nn.Linear
    weight_like: Tensor  # empty; it follows the model's casts, which the packed tensors ignore
    restored: "_Restored"

    def forward(self, input: Tensor) -> Tensor:
        return packed_linear(input, _packed(self), self.bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if torch.compiler.is_compiling():
            return values_of(self)
        packed = _packed(self)
        # `other.data = weight` takes its memory without asking, but refuses a meta tensor.
        blank = torch.empty(packed.shape, dtype=self.weight_like.dtype, device="meta")
        whole = _stand_in(blank, self, self.restored)
        whole.beside = packed.codes.new_empty(0)
        return whole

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
    device = _packed(linear).codes.device
    like = torch.empty(0, dtype=dtype, device="cpu" if device.type == "meta" else device)
    linear.register_buffer("weight_like", like, persistent=False)
    if not isinstance(linear, PackedLinear):
        stock: Any = type(linear)
        vars(linear)["restored"] = _Restored()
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
    restored = vars(layer).pop("restored")
    restored.weight, restored.memory = layer.weight, layer.weight.detach()
    with without_subclasses():
        for view in restored.views.values():  # or else `other.data = view` would miss later writes
            view.data = _plain(view)


def values_of(layer: nn.Linear) -> Tensor:
    """Its weight as a plain tensor, only to be read."""
    if isinstance(layer, PackedLinear):
        return _packed(layer).dequantize(layer.weight_like.dtype)
    return layer.weight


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


@dataclass
class _Restored:
    """Where the stand-ins that a layer gave out find its weight, once it is a plain layer."""

    weight: Tensor | None = None
    memory: Any = None  # which stays the same when `weight.data` is replaced
    views: "weakref.WeakValueDictionary[int, _Values]" = field(
        default_factory=weakref.WeakValueDictionary
    )

    def __reduce__(self) -> tuple:
        return _Restored, ()  # a copy of a layer has given out nothing


class _Values(Tensor):
    """A packed weight, which has no memory, or a view of one, which is on an expanded copy."""

    layer: PackedLinear
    restored: _Restored
    beside: Tensor  # empty, on the device of the weight's values
    part: Tensor | None = None  # a view, as a plain tensor
    copy_like: tuple[torch.dtype, torch.device] | None = None  # of the copy that it is on

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__ + ("_" if name == "__set__" else "")
        if name == "requires_grad_" and False in (*args[1:], *kwargs.values()):
            return args[0]
        with without_subclasses():
            if name in _PLACE:
                x = args[0] if args else kwargs["input"]
                return function(x.beside if x.part is None else x)
            if name in _FACTS:
                return function(*args, **kwargs)
            if name == "data_ptr" and _is_packed(args[0]) and args[0].part is None:
                raise NotImplementedError(
                    "a packed weight has no address; mixkern.unpatch expands it"
                )
            if name in _REBINDING and isinstance(args[0], cls):
                if args[0].part is not None:
                    if name == "data_" and _call(Tensor.is_set_to, args, {}):  # as after `+=`
                        return None
                    raise NotImplementedError(
                        f"a view of a packed weight cannot take {name}; clone it first"
                    )
                _freeze(args[0])
            return _call(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Only calls that skip `__torch_function__` get here, such as `other.set_(weight)`."""

        def memory(x: Any) -> Any:
            if isinstance(x, _Values) and x.part is None:
                raise NotImplementedError(
                    f"a packed weight has no memory for {function}; clone it first"
                )
            return _plain(x) if isinstance(x, _Values) else x

        args, kwargs = map_leaves(memory, (args, kwargs or {}))
        return function(*args, **kwargs)


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    """Run it on copies. Any that it writes go to their layers, and views of them stay watched."""
    copies: list[tuple[_Values, Tensor, int]] = []

    def values(x: Any) -> Any:
        if not isinstance(x, _Values):
            return x
        with torch.inference_mode(False):  # which counts no writes
            if (plain := _plain(x)).is_inference() and _is_packed(x):
                place = plain.storage_offset(), plain.shape, plain.stride()
                plain = plain.new_empty(0).set_(plain.untyped_storage(), *place)
        if _is_packed(x):
            copies.append((x, plain, write_count(plain)))
        return plain

    def watched(y: Any) -> Any:
        if isinstance(y, np.ndarray) and copies:
            y.flags.writeable = False
        if type(y) is Tensor and y.layout == torch.strided:
            for x, copy, _ in copies:
                if y.untyped_storage() is copy.untyped_storage():
                    view = _stand_in(y := y.detach(), x.layer, x.restored)
                    view.part, view.copy_like = y, x.copy_like or (copy.dtype, copy.device)
                    x.restored.views[id(view)] = view
                    return view
        return y

    args, kwargs = map_leaves(values, (args, kwargs))
    result = function(*args, **kwargs)
    for x, copy, count in copies:
        if write_count(copy) != count:
            _freeze(x)
            _plain(x).detach().copy_(copy.detach())
    return map_leaves(watched, result)


def _stand_in(x: Tensor, layer: PackedLinear, restored: _Restored) -> _Values:
    values = x.as_subclass(_Values)
    values.layer, values.restored = layer, restored
    return values


def _plain(x: _Values) -> Tensor:
    weight, memory = x.restored.weight, x.restored.memory
    if x.part is None:
        return weight if weight is not None else _packed(x.layer).dequantize(x.dtype)
    if weight is None or (memory.dtype, memory.device) != x.copy_like:  # a cast detaches any view
        return x.part.detach()
    return memory.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def _packed(layer: nn.Module) -> PackedWeight:
    return packed_weights.weight(layer, "weight")


def _is_packed(x: Any) -> bool:
    return isinstance(x, _Values) and x.restored.weight is None


def _freeze(x: _Values) -> None:
    """Expand its layer, if that is still packed, to a weight that takes no gradient."""
    if _is_packed(x):
        with torch.inference_mode(False):
            restore(x.layer)
        x.layer.weight.requires_grad_(False)
