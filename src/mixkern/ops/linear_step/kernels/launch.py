"""Handing a call to a kernel, or to cuBLAS."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._device.gpu import gpu_of
from mixkern.ops.linear_step import portable
from mixkern.ops.linear_step.inputs import Linear
from mixkern.ops.linear_step.kernels import configs, packed, product
from mixkern.ops.moe.kernels import matmul
from mixkern.ops.quant.kernels.expand import expand
from mixkern.ops.quant.operands import Operand, member


def forward(call: Linear) -> Tensor:
    x, weights, biases, norm_weight, eps, offset, activation, residual, format, scales, factors = (
        call
    )
    if not (x.numel() and all(map(len, weights))):
        return portable.forward(call, "triton")
    K, contiguous = x.shape[-1], all(weight.is_contiguous() for weight in weights)
    if format.scaling:
        aligned = all(weight.data_ptr() % 16 == 0 for weight in weights)
        contiguous = aligned and len({None if s is None else s.dtype for s in scales}) == 1
    sizes = x.numel() // K, call.shape[-1], K, activation is not None, x.element_size()
    bits = 8 // format.per_byte if format.scaling else 0
    choice = configs.choose(configs.Problem(*sizes, contiguous, bits), gpu_of(x))
    if choice is None or choice.kernel == "grouped":
        return portable.forward(call, "triton", _grouped if choice else _expanded)
    if choice.kernel == "matrix":  # its tiles go from memory to the tensor cores unchanged
        x, norm_weight = portable.normed(call, "triton"), None
    tensors = _dense(x), tuple(weights), tuple(map(_dense, biases)), _dense(norm_weight)
    call = Linear(
        *tensors, eps, offset, activation, _dense(residual), format, (*scales,), (*factors,)
    )
    return packed.forward(call, choice.tiles) if format.scaling else product.forward(call, choice)


def _expanded(x: Tensor, w: Operand, bias: Tensor | None) -> Tensor:
    return F.linear(x, expand(w, x.dtype), bias)


def _grouped(x: Tensor, w: Operand, bias: Tensor | None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    sizes = x.new_full((1,), len(rows), dtype=torch.int32)
    out = matmul(
        Operand(rows), member(w, None), sizes, None if bias is None else bias[None], x.dtype
    )
    return out.view(*x.shape[:-1], -1)


def _dense(x: Tensor | None) -> Any:
    return None if x is None else x.contiguous()
