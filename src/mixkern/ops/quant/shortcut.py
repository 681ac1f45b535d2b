"""A short way to the kernels, for a group that is given the same memory again and again.

For 32 members, the checks, the dispatcher and finding the table take about as long as the kernels.
None of them can come out differently while addresses, shapes, strides and dtypes stay the same.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mixkern._core.backends import use_kernels

if TYPE_CHECKING:
    from mixkern.ops.quant.grouped import GroupedTensor

_PLAIN = (Tensor, torch.nn.Parameter)


class Shortcut:
    def __init__(self) -> None:
        self.signature: tuple[Any, ...] | None = None  # of the last call that was accepted
        self.launch: Any = None

    def run(self, group: "GroupedTensor", tensors: Sequence[Tensor], signature: Any) -> bool:
        """Quantize the tensors if the last accepted call had this signature. Says if it did."""
        if signature != self.signature:
            return False
        if self.launch is None:
            assert group.quantizer is not None and group.recipe is not None
            if not use_kernels("quantize", group.quantizer.backend, tensors[0]):
                return False
            from mixkern.ops.quant.kernels import quantize, tables

            self.launch = quantize.quantize, tables.tile_tensors(tensors, group.recipe, False)
        quantize_with, tiling = self.launch
        buffers = group.data, group.scale_inv, group.amax, group.scale
        # As the op does: autograd does not see a kernel's writes.
        torch.autograd.graph.increment_version([x for x in buffers[:3] if x is not None])
        quantize_with(tensors[0], tiling, group.recipe, *buffers, None)
        return True

    def accept(self, signature: Any) -> None:
        self.signature, self.launch = signature, None


def signature_of(group: "GroupedTensor", tensors: Sequence[Tensor]) -> tuple[Any, ...] | None:
    """All that a call depends on besides values, or None if it must take the long way."""
    quantizer, stream = group.quantizer, None
    if quantizer is None or quantizer.recipe.stochastic or not isinstance(tensors, (list, tuple)):
        return None
    if group.columnwise is not None or group.row_offsets is not None or not tensors:
        return None
    if group.device.type == "cuda":
        index = group.device.index
        if index != torch.cuda.current_device() or torch.cuda.is_current_stream_capturing():
            return None
        stream = torch._C._cuda_getCurrentRawStream(index)
    # An address also says which device it is on.
    places = [(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in tensors if type(x) in _PLAIN]
    return (places, stream, quantizer.backend) if len(places) == len(tensors) else None
