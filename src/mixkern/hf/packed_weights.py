"""Experts' weights held as a checkpoint has them, in MXFP4 or block FP8.

They are buffers of integers, so that they follow `.to(device)`, take no gradient, and no cast of
the model changes them. `state_dict` shows them in the checkpoint's dtypes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mixkern._versions.accelerate import is_offloaded
from mixkern._versions.torch import own_buffers, replace_buffers
from mixkern.ops.quant import Float8BlockQuantizer, GroupedTensor

_FP8 = Float8BlockQuantizer()
_BITS = {torch.float8_e4m3fn: torch.uint8, torch.float32: torch.int32, torch.uint8: torch.uint8}


@dataclass(frozen=True)
class Packed:
    """What a layer needs to know of its packed weights. It does not refer to the layer."""

    tensors: dict[str, tuple[str, ...]]  # the names of each projection's codes and scales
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


def pack(experts: Any, projections: dict[str, dict[str, Tensor]], check: Callable) -> None:
    """Swap each projection's parameter for its named codes and scales.

    `check` is a hook that runs before `load_state_dict` for as long as they stay packed.
    """
    tensors = {name: x for parts in projections.values() for name, x in parts.items()}
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    for projection in projections:
        delattr(experts, projection)
    replace_buffers(experts, _Buffers(dtypes, own_buffers(experts)))
    for name, tensor in tensors.items():
        experts.register_buffer(name, tensor)
    handles = [
        experts.register_state_dict_post_hook(_show_dtypes),
        experts.register_load_state_dict_pre_hook(_take_bits),
        experts.register_load_state_dict_pre_hook(check),
    ]
    names = {projection: tuple(parts) for projection, parts in projections.items()}
    experts._mixkern_packed = Packed(names, dtypes, handles)


def is_packed(module: nn.Module) -> bool:
    return "_mixkern_packed" in vars(module)


def group(experts: Any, projection: str) -> GroupedTensor:
    data, scales = (getattr(experts, name) for name in experts._mixkern_packed.tensors[projection])
    if scales.dtype == torch.uint8:
        return GroupedTensor.from_mxfp4(data, scales)
    return GroupedTensor.from_quantized(data, scales.view(torch.float32), _FP8)


def expand(experts: Any, dtype: torch.dtype) -> None:
    """Turn them into the stock parameters."""
    packed = experts._mixkern_packed
    if is_offloaded(experts):
        raise ValueError(
            "quantized experts cannot be expanded while they are offloaded; load the model with "
            'quantization_config={"dequantize": True}'
        )
    weights = {}
    for projection in packed.tensors:
        members = group(experts, projection).dequantize(dtype)
        weights[projection] = torch.stack([w.T if experts.is_transposed else w for w in members])
    others = {k: x for k, x in own_buffers(experts).items() if k not in packed.dtypes}
    replace_buffers(experts, others)
    for projection, weight in weights.items():
        experts.register_parameter(projection, nn.Parameter(weight))
    for handle in packed.handles:
        handle.remove()
    del experts._mixkern_packed


def _bits(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype not in (dtype, _BITS[dtype]):
        raise ValueError(f"{name} has dtype {tensor.dtype}; it needs {dtype}")
    return tensor if tensor.dtype == _BITS[dtype] else tensor.view(_BITS[dtype])


def _show_dtypes(experts: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name, dtype in experts._mixkern_packed.dtypes.items():
        state[prefix + name] = state[prefix + name].view(dtype)


def _take_bits(experts: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, dtype in experts._mixkern_packed.dtypes.items():
        if (tensor := state.get(prefix + name)) is not None:
            state[prefix + name] = _bits(prefix + name, tensor, dtype)
