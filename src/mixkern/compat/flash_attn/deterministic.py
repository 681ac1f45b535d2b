"""One call's backward pass in PyTorch's deterministic mode, which the kernels follow."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from mixkern._core.autograd import needs_grad
from mixkern.compat.flash_attn.options import Results

_MODE = threading.Lock()  # the mode is the process's, and each device has its own backward thread


def deterministically(attend: Callable[..., Results], *inputs: Tensor) -> Results:
    if not needs_grad(*inputs) or torch.are_deterministic_algorithms_enabled():
        return attend(*inputs)
    if torch.compiler.is_compiling():  # a compiled backward pass keeps its forward pass's mode
        return torch.compiler.disable(deterministically)(attend, *inputs)
    return _Deterministic.apply(attend, *inputs)


class _Deterministic(torch.autograd.Function):
    """Keeps the call's graph, and saves its tensors for it, so that a checkpoint can drop them."""

    @staticmethod
    def forward(ctx: Any, attend: Callable[..., Results], *inputs: Tensor) -> Results:
        ctx.kept = kept = []

        def keep(x: Tensor) -> int:
            kept.append(x.detach())
            return len(kept) - 1

        with torch.enable_grad(), saved_tensors_hooks(keep, kept.__getitem__):
            views = [x.view_as(x) for x in inputs]  # or the inputs' hooks would run twice
            results = attend(*views)
            ctx.sources = [get_gradient_edge(x) for x in views if x.requires_grad]
            ctx.results = [get_gradient_edge(x) if x.requires_grad else None for x in results]
        ctx.save_for_backward(*kept)
        kept.clear()
        return tuple(x.detach() for x in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        ctx.kept[:] = ctx.saved_tensors
        edges, seeds = zip(*[x for x in zip(ctx.results, grads, strict=True) if x[0]], strict=True)
        again = torch.is_grad_enabled()
        with _MODE:
            mode = torch.get_deterministic_debug_mode()
            torch.set_deterministic_debug_mode(mode or "warn")
            try:
                found = iter(torch.autograd.grad(edges, ctx.sources, seeds, True, again))
            finally:
                torch.set_deterministic_debug_mode(mode)
                ctx.kept.clear()
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)
