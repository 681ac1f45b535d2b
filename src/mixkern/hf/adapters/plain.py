"""The checks that an adapter makes at each call, since wrappers and hooks may follow `patch`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from mixkern._core.checks import autocasting
from mixkern._core.ops import full_precision
from mixkern._versions.torch import has_hooks, member, own_modules
from mixkern.hf import packed_weights
from mixkern.hf.inputs.masks import DRAFT
from mixkern.hf.packed_linear import PackedLinear
from mixkern.ops.quant import PackedWeight

_TYPES = (Tensor, nn.Parameter)
# Stock layers round float64 to float32 here and there, and no kernel computes in it.
_DTYPES = (torch.bfloat16, torch.float32, torch.float16)
_UNCHANGED = nullcontext()

# Set in a graph's step. It may take `turn_heads`'s arguments, and give stand-ins for q and k.
postponer: ContextVar[Callable[..., Any] | None] = ContextVar("postponer", default=None)


def is_plain(x: Any) -> bool:
    """Whether it is a tensor for our operations: not sharded, quantized or otherwise wrapped."""
    return type(x) in _TYPES and x.dtype in _DTYPES


def sole_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The one plain tensor that a layer is called with. None sends the call to the stock code.

    So does a compiler, which fuses that code with its neighbours and cannot see into our ops.
    """
    if torch.compiler.is_compiling() or kwargs or len(args) != 1:
        return None
    return args[0] if is_plain(args[0]) else None


def is_cpu_step(x: Any, token_axis: int = 1) -> bool:
    """Whether x is one token's or a draft's, on the CPU, where checks outlast an operation."""
    if type(x) is not Tensor or not x.is_cpu or torch.is_grad_enabled() or x.ndim < 3:
        return False
    is_short = x.shape[token_axis] <= DRAFT or x.shape[-2] == 1  # a norm may take heads first
    return is_short and not torch.compiler.is_compiling() and postponer.get() is None


def is_bare(module: nn.Module) -> bool:
    """Whether a call of it runs its class's `forward` and nothing else."""
    own = vars(module).get("forward")
    if own is not None and getattr(own, "__func__", None) is not type(module).forward:
        return False
    return not has_hooks(module)


def is_plain_linear(module: Any) -> bool:
    """Whether its weights may be read in place of a call."""
    return type(module) is nn.Linear and is_bare(module) and is_plain(member(module, "weight"))


def plain_operands(module: Any) -> tuple[Tensor, Tensor | None] | None:
    """A linear layer's weight and bias, if they may be read in place of a call."""
    if type(module) is not nn.Linear or not is_bare(module):
        return None
    weight, bias = member(module, "weight"), member(module, "bias")
    return (weight, bias) if is_plain(weight) and (bias is None or is_plain(bias)) else None


def step_operands(module: Any) -> tuple[Tensor | PackedWeight, Tensor | None] | None:
    """The same for `linear_step`, which also takes a packed weight."""
    if type(module) is not PackedLinear:
        return plain_operands(module)
    if not is_bare(module) or not ((bias := member(module, "bias")) is None or is_plain(bias)):
        return None
    return packed_weights.weight(module, "weight"), bias


def format_of(weight: Tensor | PackedWeight) -> Any:
    """Weights can share a call of `linear_step` if this is equal."""
    if isinstance(weight, Tensor):
        return None
    return tuple(x.dtype if isinstance(x, Tensor) else x for x in weight)


def has_settings(module: nn.Module, settings: dict[str, Any]) -> bool:
    return settings.items() <= vars(module).items()


def keeping_dtype(x: Tensor) -> AbstractContextManager[Any]:
    """A context in which autocast leaves x alone, as it does in the stock norms and rotations."""
    if autocasting(x) and x.dtype != torch.get_autocast_dtype(x.device.type):
        return full_precision(x)
    return _UNCHANGED


def with_parts(module: nn.Module, **parts: Any) -> Any:
    """A twin of the module for one call of its stock code, with these in place of submodules."""
    twin = object.__new__(type(module))
    # As attributes, its submodules are found without `nn.Module`'s slow lookup.
    object.__setattr__(twin, "__dict__", {**own_modules(module), **vars(module), **parts})
    return twin
