"""The adapter for PEFT's LoRA on a linear layer.

PEFT casts the input to the adapter's dtype, which autocast then undoes, and scales and adds over
the whole output. Here the scale and the sum are part of the matrix products, in both passes.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixkern._core.autograd import Needs, differentiable, needs_grad
from mixkern._core.checks import autocasting
from mixkern._core.ops import full_precision
from mixkern._versions.torch import has_plain_weight, is_dispatch_watched, own_modules
from mixkern.hf.adapters import expert_lora
from mixkern.hf.adapters.adapter import Adapter, Layer
from mixkern.hf.adapters.plain import is_bare, is_plain, is_plain_linear, sole_input
from mixkern.hf.options import Options
from mixkern.hf.packed_linear import PackedLinear
from mixkern.hf.patching.classes import is_replaced, is_wrapped, replace_forward, stock_forward
from mixkern.patch_report import Left


def find(model: nn.Module, options: Options) -> Iterator[Layer | Left]:
    if not options.lora or (cls := peft_class()) is None:
        return
    for path, module in model.named_modules():
        if hasattr(module, "lora_A") and hasattr(module, "base_layer"):
            if reason := _obstacle(module, cls):
                yield Left(path, type(module).__name__, reason)
            else:
                yield Layer(path, module, LORA)


def adopt(module: nn.Module) -> None:
    """Take the layers that PEFT has put into a module since `patch`."""
    if (cls := peft_class()) is None:
        return
    stacked = expert_lora.peft_class()
    parts: list[Any] = [*own_modules(module).values()]  # `children` would take a millisecond a pass
    for part in parts:
        if type(part) is stacked and expert_lora.is_wrapper(part):
            replace_forward(part, expert_lora.run_wrapper)
        if not isinstance(part, cls):
            parts += () if part is None else own_modules(part).values()
        elif not is_replaced(part) and _is_lora(part, cls):
            replace_forward(part, run_lora)


def run_lora(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    x = sole_input(args, kwargs)
    if x is None or (name := _sole_adapter(layer)) is None:
        return stock_forward(layer)(layer, *args, **kwargs)
    base, first, second = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    if (dtype := _common_dtype(x, base, first, second)) is None:
        return stock_forward(layer)(layer, x)
    a, b, scale = first.weight.to(dtype), second.weight.to(dtype), layer.scaling[name]
    if is_plain_linear(base) and not needs_grad(base.weight, base.bias):
        dropped = layer.lora_dropout[name](x)
        rows, other = _rows(x, dtype), None if dropped is x else _rows(dropped, dtype)
        weight, bias = base.weight.to(dtype), None if base.bias is None else base.bias.to(dtype)
        out = _project((rows, other, a, b), rows, other, a, b, weight, scale, bias)
        return out.view(*x.shape[:-1], len(weight))
    result = base(x)
    narrow = F.linear(_rows(layer.lora_dropout[name](x), dtype), a)
    if not is_plain(result) or result.dtype != dtype:  # a hook has changed it
        return (result + F.linear(narrow, b).view(result.shape) * scale).to(result.dtype)
    return torch.addmm(_rows(result, dtype), narrow, b.T, alpha=scale).view(result.shape)


def peft_class() -> Any:
    """PEFT's layer, without importing PEFT."""
    return getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)


def _is_lora(module: Any, cls: Any) -> bool:
    if not isinstance(module, cls) or stock_forward(module) is not cls.forward:
        return False
    is_reached = is_replaced(module) or not is_wrapped(module)
    return is_reached and isinstance(module.base_layer, nn.Linear)


def _obstacle(layer: Any, cls: Any) -> str | None:
    """Why a call would now run PEFT's code, whatever its input."""
    base = layer.base_layer
    if not (_is_lora(layer, cls) and (isinstance(base, PackedLinear) or has_plain_weight(base))):
        return "it is not LoRA on a plain linear layer"
    if (name := _sole_adapter(layer)) is None:
        return "it does not have just one active adapter that is plain LoRA and unmerged"
    parts = layer.lora_A[name], layer.lora_B[name]
    if not all(type(x) is nn.Linear and is_bare(x) and x.bias is None for x in parts):
        return "its lora_A or lora_B has a bias, a hook or a wrapper"
    return None


def _sole_adapter(layer: Any) -> str | None:
    """The name of its one active adapter, if that is plain LoRA and is not merged."""
    if layer.disable_adapters or layer.merged or len(names := layer.active_adapters) != 1:
        return None
    name = names[0]
    is_variant = name in layer.lora_variant  # such as DoRA
    if is_variant or name not in layer.lora_A or type(layer.scaling[name]) not in (int, float):
        return None
    return name


def _common_dtype(x: Tensor, base: Any, first: Any, second: Any) -> torch.dtype | None:
    """The dtype in which PEFT would compute all three products, if there is one."""
    if not (is_plain_linear(first) and is_plain_linear(second) and isinstance(base, nn.Linear)):
        return None
    like = base.weight_like if isinstance(base, PackedLinear) else base.weight
    if first.bias is not None or second.bias is not None or not is_plain(like):
        return None
    if autocasting(x):
        return torch.get_autocast_dtype(x.device.type)
    is_shared = x.dtype == like.dtype == first.weight.dtype == second.weight.dtype
    return x.dtype if is_shared else None


def _rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.reshape(-1, x.shape[-1]).to(dtype)


def _gradients(
    x: Tensor,
    dropped: Tensor | None,
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    scale: float,
    needs: Needs,
    narrow: Tensor,
    grad: Tensor,
) -> list[Tensor]:
    found = []
    with full_precision(grad):
        d_narrow = (grad @ b).mul_(scale)
        if needs[0]:
            found.append((d_narrow @ a).addmm_(grad, weight) if dropped is None else grad @ weight)
        if needs[1]:
            found.append(d_narrow @ a)
        if needs[2]:
            found.append(d_narrow.T @ (x if dropped is None else dropped))
        if needs[3]:
            found.append(grad.T @ narrow)
    return found


@differentiable(_gradients)
def _project(
    x: Tensor,
    dropped: Tensor | None,
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    scale: float,
    bias: Tensor | None,
) -> tuple[Tensor, list[Tensor]]:
    """The wide product comes last: it is bound by arithmetic, so it reads the sum for free."""
    narrow = F.linear(x if dropped is None else dropped, a) * scale
    out = F.linear(narrow, b, bias)
    # Selective checkpointing keeps the results of products, and refuses one that has changed.
    return out.addmm(x, weight.T) if is_dispatch_watched() else out.addmm_(x, weight.T), [narrow]


LORA = Adapter("LoRA with its scale and sum inside the products", forward=run_lora)
