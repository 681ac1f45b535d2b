"""A short way to the kernels, for a group that is given the same memory again and again.

For 32 members, the checks, the dispatcher and finding the table take about as long as the kernels.
None of them can come out differently while addresses, shapes, strides and dtypes stay the same.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import use_kernels
from mixkern._core.cache import entry
from mixkern._versions.torch import current_stream
from mixkern.ops.quant.recipe import Recipe

_PLAIN = (Tensor, torch.nn.Parameter)


class Shortcut:
    """A group's key to the host cache, where the last call that was accepted is noted."""

    def run(
        self,
        tensors: Sequence[Tensor],
        signature: Any,
        recipe: Recipe,
        backend: str,
        buffers: tuple[Tensor | None, ...],
    ) -> bool:
        """Quantize the tensors if the last accepted call had this signature. Says if it did."""
        last = entry(self).value
        if last is None or signature != last.signature:
            return False
        if last.launch is None:
            if not use_kernels("quantize", backend, tensors[0]):
                return False
            from mixkern.ops.quant.kernels import quantize, tables

            last.launch = quantize.quantize, tables.tile_tensors(tensors, recipe, False)
        quantize_with, tiling = last.launch
        # As the op does: autograd does not see a kernel's writes.
        torch.autograd.graph.increment_version([x for x in buffers[:3] if x is not None])
        quantize_with(tensors[0], tiling, recipe, *buffers, None)
        return True

    def accept(self, signature: Any) -> None:
        entry(self).value = SimpleNamespace(signature=signature, launch=None)


def signature_of(
    tensors: Sequence[Tensor], backend: str, device: torch.device
) -> tuple[Any, ...] | None:
    """All that a call depends on besides values, or None if it must take the long way."""
    if not isinstance(tensors, (list, tuple)) or not tensors:
        return None
    stream = None
    if device.type == "cuda":
        index = device.index
        if index != torch.cuda.current_device() or torch.cuda.is_current_stream_capturing():
            return None
        stream = current_stream(index)
    # An address also says which device it is on.
    places = [(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in tensors if type(x) in _PLAIN]
    return (places, stream, backend) if len(places) == len(tensors) else None
