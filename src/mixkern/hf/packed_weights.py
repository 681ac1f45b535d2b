"""The weights of experts and of dense layers, held as a checkpoint has them.

They are buffers of integers, so that they follow `.to(device)`, take no gradient, and no cast of
the model changes them. `state_dict` shows them in the checkpoint's dtypes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mixkern._versions.accelerate import is_offloaded
from mixkern._versions.torch import own_buffers, replace_buffers
from mixkern.ops.quant import PackedWeight

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The ends of the names of codes and scales. Those of experts are the ones that transformers uses.
_SUFFIXES = {"mxfp4": ("_blocks", "_scales"), "block_fp8": ("", "_scale_inv")}


class Held(NamedTuple):
    """A `PackedWeight` with the names of buffers in place of its tensors."""

    format: str
    buffers: tuple[str | None, ...]
    divide: bool


@dataclass(frozen=True)
class Packed:
    """What a layer needs to know of its packed weights. It does not refer to the layer."""

    weights: dict[str, Held]
    dtypes: dict[str, torch.dtype]
    handles: list[RemovableHandle]


class _Buffers(dict[str, Any]):
    """A layer's buffers. A packed one is stored as bits, but has its own dtype when got by name.

    Offloading casts a tensor from `state_dict` to the dtype of the attribute that it restores,
    which would round FP8 values to integers.
    """

    def __init__(self, dtypes: dict[str, torch.dtype], buffers: dict[str, Any]) -> None:
        super().__init__(buffers)
        self.dtypes = dtypes

    def __getitem__(self, name: str) -> Any:
        tensor = super().__getitem__(name)
        return (
            tensor.view(self.dtypes[name]) if name in self.dtypes and not tensor.is_meta else tensor
        )

    def __setitem__(self, name: str, tensor: Any) -> None:
        if (dtype := self.dtypes.get(name)) is not None:
            # Saving tells offloaded tensors apart by identity, so those are not viewed anew.
            tensor = tensor.to(dtype) if tensor.is_meta else _bits(name, tensor, dtype)
        super().__setitem__(name, tensor)

    def __reduce__(self) -> tuple[type, tuple]:
        return _Buffers, (self.dtypes, dict(self.items()))


def buffer_names(name: str, format: str) -> tuple[str, str, str]:
    """What `hold` calls a weight's codes, scales and factors."""
    codes, scales = _SUFFIXES.get(format, ("_codes", "_scales"))
    if name == "weight":  # which is left for a dense layer's values
        codes, scales = "_codes", "_scales"
    return name + codes, name + scales, f"{name}_factors"


def hold(module: Any, weights: dict[str, PackedWeight]) -> None:
    """Swap the named parameters for buffers: all of a layer's matrices at once."""
    tensors: dict[str, Tensor] = {}
    held = {}
    for name, w in weights.items():
        parts = dict(zip(buffer_names(name, w.format), w[1:4], strict=True))
        held[name] = Held(w.format, tuple(None if x is None else k for k, x in parts.items()), w[4])
        tensors |= {key: x for key, x in parts.items() if x is not None}
        delattr(module, name)
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    replace_buffers(module, _Buffers(dtypes, own_buffers(module)))
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    handles = [
        module.register_state_dict_post_hook(_show_dtypes),
        module.register_load_state_dict_pre_hook(_take_bits),
    ]
    module._mixkern_packed = Packed(held, dtypes, handles)


def is_packed(module: nn.Module) -> bool:
    return "_mixkern_packed" in vars(module)


def names(module: Any) -> tuple[str, ...]:
    """The parameters that a layer holds packed."""
    return tuple(module._mixkern_packed.weights)


def weight(module: Any, name: str) -> PackedWeight:
    """The matrices (…, N, K), on the layer's own memory."""
    packed, buffers = module._mixkern_packed, own_buffers(module)
    format, keys, divide = packed.weights[name]
    # `get` gives the bits, and the operations take those of one byte as they are.
    codes, scales, factors = (
        None if key is None else _numbers(buffers.get(key), packed.dtypes[key]) for key in keys
    )
    assert codes is not None
    if codes.ndim == 4:  # gpt-oss's have an axis for the blocks
        codes = codes.flatten(2)
    return PackedWeight(format, codes, scales, factors, divide)


def expand(module: Any, dtype: torch.dtype) -> None:
    """Turn them into the stock parameters."""
    packed = module._mixkern_packed
    if is_offloaded(module):
        raise ValueError(
            "packed weights cannot be expanded while they are offloaded; load the model with "
            'quantization_config={"dequantize": True}'
        )
    values = {}
    for name in packed.weights:
        x = weight(module, name).dequantize(dtype)
        values[name] = x.mT.contiguous() if getattr(module, "is_transposed", False) else x
    others = {k: x for k, x in own_buffers(module).items() if k not in packed.dtypes}
    replace_buffers(module, others)
    for name, x in values.items():
        module.register_parameter(name, nn.Parameter(x))
    for handle in packed.handles:
        handle.remove()
    del module._mixkern_packed


def _numbers(bits: Any, dtype: torch.dtype) -> Any:
    return bits if dtype.itemsize == 1 or bits.dtype == dtype else bits.view(dtype)


def _bits(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    bits = _BITS[dtype.itemsize] if dtype.is_floating_point else dtype
    if tensor.dtype not in (dtype, bits):
        raise ValueError(f"{name} has dtype {tensor.dtype}; it needs {dtype}")
    return tensor if tensor.dtype == bits else tensor.view(bits)


def _show_dtypes(module: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name, dtype in module._mixkern_packed.dtypes.items():
        state[prefix + name] = state[prefix + name].view(dtype)


def _take_bits(module: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, dtype in module._mixkern_packed.dtypes.items():
        if (tensor := state.get(prefix + name)) is not None:
            widened = tensor.dtype == torch.float32 != dtype and dtype.is_floating_point
            if widened and tensor.to(dtype).float().equal(tensor):
                tensor = tensor.to(dtype)
            state[prefix + name] = _bits(prefix + name, tensor, dtype)
