"""Replacing one module's `forward`, by moving the module to a subclass of the same name.

A function kept on the instance would be bound to it: that makes a reference cycle, and sends
`nn.DataParallel`'s replicas to the first model's weights.
"""

import functools
import inspect
from typing import Any

from torch import nn

from mixkern._versions.accelerate import HOOKED_FORWARD
from mixkern.hf.adapters.adapter import Forward

_SLOTS = ("forward", HOOKED_FORWARD)
_STOCK_PACKAGES = ("transformers.", "torch.nn.modules.")


def replace_forward(module: Any, forward: Forward) -> None:
    if getattr(type(module), "_mixkern_forward", None) is not forward:
        restore_forward(module)
        move(module, _subclass(module.__class__, forward))


def restore_forward(module: nn.Module) -> None:
    if is_replaced(module):
        move(module, _without_replacement(type(module)))


def is_replaced(module: nn.Module) -> bool:
    return hasattr(type(module), "_mixkern_stock")


def stock_forward(module: Any) -> Forward:
    """The function that its class had before any replacement."""
    return getattr(type(module), "_mixkern_stock", type(module)).forward


def stock_class(module: nn.Module) -> type:
    """The nearest of its classes that transformers or PyTorch defines."""
    return next(
        cls
        for cls in type(module).__mro__
        if cls.__module__.startswith(_STOCK_PACKAGES) and not hasattr(cls, "_mixkern_stock")
    )


def has_own_forward(module: nn.Module) -> bool:
    if stock_forward(module) is not stock_class(module).forward:  # type: ignore[attr-defined]
        return True
    # A wrapper that came after an earlier `patch` calls our replacement.
    return is_wrapped(module) and not is_replaced(module)


def is_dispatcher(function: Any) -> bool:
    """Whether it is the `forward` of one of our subclasses."""
    return getattr(function, "__globals__", None) is globals()


def forward_slot(module: nn.Module) -> str:
    return HOOKED_FORWARD if HOOKED_FORWARD in vars(module) else "forward"


def is_wrapped(module: nn.Module) -> bool:
    """Whether something else has put a `forward` of its own on this instance."""
    slot = forward_slot(module)
    return slot in vars(module) and not _is_own(module, slot)


def _is_own(module: nn.Module, slot: str) -> bool:
    return getattr(vars(module).get(slot), "__func__", None) is type(module).forward


def move(module: nn.Module, cls: type) -> None:
    """Change its class, and with that any `forward` that a hook has bound."""
    bound = [slot for slot in _SLOTS if _is_own(module, slot)]
    module.__class__ = cls
    if "forward" in bound:
        del vars(module)["forward"]
    if HOOKED_FORWARD in bound:
        vars(module)[HOOKED_FORWARD] = type(module).forward.__get__(module)


@functools.cache
def _subclass(stock: Any, replacement: Forward) -> type:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A wrapper may still hold this method after `unpatch`, or after another `patch`.
        return getattr(type(self), "_mixkern_forward", stock.forward)(self, *args, **kwargs)

    @functools.wraps(stock.__init__)
    def construct(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        self.__class__ = stock  # `type(layer)(...)` makes a layer that nothing has patched
        stock.__init__(self, *args, **kwargs)

    def reduce(self: nn.Module, _: int) -> tuple:
        return _new, (stock, replacement), self.__getstate__()

    # `generate`, Trainer and PEFT choose their arguments by it.
    vars(forward)["__signature__"] = inspect.signature(stock.forward)
    # transformers finds a class's source, its checkpoint's names and its FSDP units by these.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    members = {"forward": forward, "__init__": construct, "__reduce_ex__": reduce}
    ours = {"_mixkern_stock": stock, "_mixkern_forward": replacement}
    return type(stock)(stock.__name__, (stock,), names | members | ours)


def _new(stock: type, replacement: Forward) -> Any:
    return object.__new__(_subclass(stock, replacement))


def _without_replacement(cls: Any) -> type:
    """FSDP2 and parametrizations may have put subclasses of their own on top."""
    if "_mixkern_stock" in vars(cls):
        return cls._mixkern_stock
    if not hasattr(cls, "_mixkern_stock"):
        return cls
    bases = tuple(map(_without_replacement, cls.__bases__))
    return type(cls)(cls.__name__, bases, dict(vars(cls)))
