"""Experts' weights held as a checkpoint has them, in MXFP4 or block FP8.

They are buffers of integers, so that they follow `.to(device)`, take no gradient, and no cast of
the model changes them. `state_dict` shows them in the checkpoint's dtypes.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mixkern.ops.quant import Float8BlockQuantizer, GroupedTensor

_FP8 = Float8BlockQuantizer()
_BITS = {torch.float8_e4m3fn: torch.uint8, torch.float32: torch.int32, torch.uint8: torch.uint8}


class Packed:
    """What a layer needs to know of its packed weights."""

    def __init__(self, experts: nn.Module, tensors: dict[str, tuple[str, str]]) -> None:
        """`tensors` names each projection's data and scales, which are parameters until now."""
        self.tensors = tensors
        self.dtypes = {}
        for pair in tensors.values():
            for name in pair:
                tensor = getattr(experts, name).data
                self.dtypes[name] = tensor.dtype
                delattr(experts, name)
                experts.register_buffer(name, tensor.contiguous().view(_BITS[tensor.dtype]))
        self.handles = [
            experts.register_state_dict_post_hook(_show_dtypes),
            experts.register_load_state_dict_pre_hook(_take_bits),
        ]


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
    weights = {}
    for projection in packed.tensors:
        members = group(experts, projection).dequantize(dtype)
        weights[projection] = torch.stack([w.T if experts.is_transposed else w for w in members])
    for name in packed.dtypes:
        delattr(experts, name)
    for projection, weight in weights.items():
        experts.register_parameter(projection, nn.Parameter(weight))
    for handle in packed.handles:
        handle.remove()
    del experts._mixkern_packed


def _show_dtypes(experts: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name, dtype in experts._mixkern_packed.dtypes.items():
        state[prefix + name] = state[prefix + name].view(dtype)


def _take_bits(experts: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, dtype in experts._mixkern_packed.dtypes.items():
        if (tensor := state.get(prefix + name)) is None:
            continue
        if tensor.dtype != dtype:
            raise ValueError(f"{prefix}{name} has dtype {tensor.dtype}; it needs {dtype}")
        state[prefix + name] = tensor.view(_BITS[dtype])
