"""Reaching the operands of a language model's head, through whatever wraps it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mixkern._versions.torch import has_forward_hooks, has_plain_weight, hooks_see_output, untraced
from mixkern.hf.adapters.lora import peft_class
from mixkern.hf.packed_linear import PackedLinear, values_of
from mixkern.hf.patching.classes import is_wrapped, stock_forward


class Operands(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    low_rank: tuple[Tensor, Tensor] | None


def obstacle(head: Any) -> str | None:
    """Why the head's output may not be that of its operands."""
    if _is_saved_copy(head) and not _is_intercepted(head):
        head = _active_copy(head)
    if _is_lora(head) and not _is_intercepted(head):
        if head.disable_adapters and head.merged:
            return "its head's adapter is both merged and disabled"
        for name in _active_adapters(head):
            up = head.lora_B[name]
            is_linear = stock_forward(up) is nn.Linear.forward
            if name in head.lora_variant or not is_linear or up.bias is not None:
                return "its head's adapter is not plain LoRA"
            if _is_intercepted(up) or not has_plain_weight(up):
                return "its head's lora_B is hooked or sharded by itself"
        head = head.base_layer
    if hooks_see_output(head) or is_wrapped(head):
        return "a hook or a wrapper reads its head's output"
    if type(head) is PackedLinear:
        return "its head is packed, and offloaded or hooked" if _is_intercepted(head) else None
    if stock_forward(head) is not nn.Linear.forward:
        return f"its head is a {type(head).__name__}, not a plain linear layer"
    if not has_plain_weight(head):
        return f"its head's weight is a {type(head.weight).__name__}"
    return None


def through(head: Any, hidden: Tensor, use: Callable[[Operands], Tensor]) -> Tensor:
    """`use` in place of the product of a head that has no obstacle."""
    if _is_saved_copy(head):
        head = _active_copy(head)
    low_rank = None
    if _is_lora(head):
        if names := _active_adapters(head):
            lows = [_down(head, name, hidden) for name in names]
            ups = [head.lora_B[name].weight for name in names]
            low_rank = torch.cat(lows, -1), torch.cat(ups, -1)
        head = head.base_layer
    if _is_intercepted(head):
        return _called(
            head, hidden, lambda x, weight, bias: use(Operands(x, weight, bias, low_rank))
        )
    return use(Operands(hidden, values_of(head), head.bias, low_rank))


@untraced
def _called(linear: nn.Linear, hidden: Tensor, product: Callable[..., Tensor]) -> Tensor:
    """Sharding and offloading bring the weight in only for the length of a call."""

    class Replacing(TorchFunctionMode):
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if function is F.linear and args[1].shape == (linear.out_features, linear.in_features):
                return product(*args)
            return function(*args, **(kwargs or {}))

    with Replacing():
        return linear(hidden)


def _down(head: Any, name: str, hidden: Tensor) -> Tensor:
    down = head.lora_A[name]
    if head.cast_input_dtype_enabled:
        hidden = hidden.to(down.weight.dtype)
    return down(head.lora_dropout[name](hidden)) * head.scaling[name]


def _is_intercepted(module: nn.Module) -> bool:
    return has_forward_hooks(module) or hooks_see_output(module) or "forward" in vars(module)


def _is_lora(head: nn.Module) -> bool:
    cls = peft_class()
    return cls is not None and stock_forward(head) is cls.forward


def _active_adapters(head: Any) -> list[str]:
    if head.disable_adapters or head.merged:
        return []
    return [name for name in head.active_adapters if name in head.lora_A]


def _is_saved_copy(head: nn.Module) -> bool:
    return (type(head).__module__, type(head).__name__) == (
        "peft.utils.other",
        "ModulesToSaveWrapper",
    )


def _active_copy(head: Any) -> nn.Module:
    names = [] if head.disable_adapters else head.active_adapters
    if names and all(name in head.modules_to_save for name in names):
        return head.modules_to_save[names[0]]
    return head.original_module
