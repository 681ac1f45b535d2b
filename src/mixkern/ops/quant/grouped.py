"""Matrices of any shapes in one buffer, quantized together."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixkern._core.checks import FLOATS, Arguments, check_int
from mixkern.ops.quant import delayed, dispatch
from mixkern.ops.quant.quantizers import Device, Float8Quantizer, Quantizer
from mixkern.ops.quant.recipe import Shape, size, split
from mixkern.ops.quant.tensor import QuantizedTensor, check_dtype

_BUFFERS = ("data", "scale_inv", "amax", "scale", "amax_history")


class GroupedTensor:
    """2-D members of any shapes, back to back with no gaps, each with scales of its own.

    Make one with `make_grouped_tensor_with_shapes` or `create_and_quantize`.

    Attributes:
        shape: the members' (rows, columns), as a list.
        data: their payloads, flat: uint8, or values of `dtype` if there is no quantizer.
        scale_inv: their scales, flat.
        amax: float32 (num_tensors,), for delayed and current scaling and NVFP4; else None.
        scale: float32 (num_tensors,), for delayed scaling; else None.
    """

    def __init__(
        self,
        shape: list[Shape],
        quantizer: Quantizer | None,
        dtype: torch.dtype,
        data: Tensor,
        scale_inv: Tensor | None = None,
        amax: Tensor | None = None,
        scale: Tensor | None = None,
    ) -> None:
        self.shape = shape
        self.quantizer = quantizer
        self.dtype = dtype
        self.data: Tensor | None = data
        self.scale_inv = scale_inv
        self.amax = amax
        self.scale = scale
        self.amax_history: Tensor | None = None
        self._views: list[Any] | None = None

    @classmethod
    def make_grouped_tensor_with_shapes(
        cls,
        num_tensors: int,
        shape: Sequence[Sequence[int]],
        quantizer: Quantizer | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> "GroupedTensor":
        """A group of zeros with these shapes.

        `device` defaults to the quantizer's, or else PyTorch's default. `dtype` (float32 unless
        given) is that of the values, which are stored as they are if there is no quantizer.
        """
        shapes = _check_shapes(check_int("num_tensors", num_tensors, 0), shape)
        dtype = torch.float32 if dtype is None else dtype
        check_dtype(dtype)
        if quantizer is None:
            data = torch.zeros(_total(shapes), dtype=dtype, device=device)
            return cls(shapes, None, dtype, data)
        if not isinstance(quantizer, Quantizer):
            raise TypeError(f"quantizer is {quantizer!r}; it needs to be a Quantizer or None")
        recipe, device = quantizer.recipe, quantizer.device if device is None else device
        for i, one in enumerate(shapes):
            recipe.check_columns(f"member {i}", one)
        payloads = _total([recipe.data_shape(one) for one in shapes])
        scales = _total([recipe.scale_shape(one) for one in shapes])
        data = torch.zeros(payloads, dtype=torch.uint8, device=device)
        scale_inv = data.new_zeros(scales, dtype=recipe.scale_dtype)
        amax = data.new_zeros(len(shapes), dtype=torch.float32) if recipe.has_amax else None
        scale = None
        if isinstance(quantizer, Float8Quantizer):
            scale = quantizer.scale.detach().to(data.device).view(1).repeat(len(shapes))
        return cls(shapes, quantizer, dtype, data, scale_inv, amax, scale)

    @classmethod
    def create_and_quantize(
        cls, tensors: Sequence[Tensor], quantizer: Quantizer | None, device: Device | None = None
    ) -> "GroupedTensor":
        """A group that holds these matrices, on their device unless `device` names another."""
        tensors = _check_tensors(tensors)
        if device is not None:
            tensors = [x.to(device) for x in tensors]
        device, dtype = (tensors[0].device, tensors[0].dtype) if tensors else (device, None)
        shapes = [x.shape for x in tensors]
        group = cls.make_grouped_tensor_with_shapes(len(shapes), shapes, quantizer, device, dtype)
        group._write(tensors)
        return group

    def quantize(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Overwrite the members in place, and return their views.

        `tensors` have the members' shapes, one dtype and any strides. If they are refused, nothing
        has changed. Autocast leaves them alone, and no gradient flows.
        """
        device = self._data().device
        if not self._accepts(tensors, device):
            tensors = _check_tensors(tensors)
            self._check_members(tensors, device)
        self._write(tensors)
        return self.split_into_quantized_tensors()

    def split_into_quantized_tensors(self) -> list[Any]:
        """The members as views: `QuantizedTensor`s, or plain tensors if there is no quantizer."""
        if torch.compiler.is_compiling():  # kept views would be inputs that alias the buffers
            return self._make_views()
        if self._views is None:
            self._views = self._make_views()
        return self._views.copy()

    def dequantize(self, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """The members' values, in new memory."""
        check_dtype(dtype)
        data, quantizer = self._data(), self.quantizer
        if quantizer is None or not self.shape:
            return split(data.to(dtype, copy=True), self.shape)
        assert self.scale_inv is not None
        buffers = data, self.scale_inv, self.amax
        return dispatch.dequantize(self.shape, quantizer.recipe, quantizer.backend, *buffers, dtype)

    def update_scale(self, margin: float = 0, history_len: int = 1024, algo: str = "max") -> None:
        """`Float8Quantizer.update_scale` for each member, from that member's own history."""
        self._data()
        if self.quantizer is None or self.scale is None or self.amax is None:
            raise ValueError(
                f"the group's quantizer is {self.quantizer}; update_scale needs a Float8Quantizer"
            )
        recipe = self.quantizer.recipe
        self.amax_history = delayed.update_scale(
            self.scale, self.amax, self.amax_history, recipe, margin, history_len, algo
        )

    def to(self, device: Device) -> "GroupedTensor":
        """A copy on `device`, or this group if it is there already."""
        data = self._data().to(torch.device(device))
        if data is self.data:
            return self
        moved = copy.copy(self)
        moved.data, moved._views = data, None
        for name in _BUFFERS[1:]:
            if (buffer := getattr(self, name)) is not None:
                setattr(moved, name, buffer.to(device))
        return moved

    def clear(self) -> None:
        """Let go of the members and their buffers. Views taken earlier stay valid."""
        for name in _BUFFERS:
            setattr(self, name, None)
        self.shape, self.quantizer, self._views = [], None, None

    @property
    def num_tensors(self) -> int:
        return len(self.shape)

    @property
    def logical_shape(self) -> Shape:
        """(Σ rows, K), or (1, Σ elements) if K varies."""
        if not self.shape:
            return 0, 0
        if self.all_same_last_dim():
            return sum([rows for rows, _ in self.shape]), self.shape[0][1]
        return 1, _total(self.shape)

    @property
    def quantized_tensors(self) -> list[Any]:
        """The views that `split_into_quantized_tensors` gives; none after `clear`."""
        return self.split_into_quantized_tensors() if self.has_data() else []

    def has_data(self) -> bool:
        return self.data is not None

    def all_same_shape(self) -> bool:
        return self.all_same_first_dim() and self.all_same_last_dim()

    def all_same_first_dim(self) -> bool:
        return all(rows == self.shape[0][0] for rows, _ in self.shape)

    def all_same_last_dim(self) -> bool:
        return all(columns == self.shape[0][1] for _, columns in self.shape)

    def get_common_first_dim(self) -> int:
        if not self.shape or not self.all_same_first_dim():
            raise ValueError(f"the members have no common first dim: their shapes are {self.shape}")
        return self.shape[0][0]

    def get_common_last_dim(self) -> int:
        if not self.shape or not self.all_same_last_dim():
            raise ValueError(f"the members have no common last dim: their shapes are {self.shape}")
        return self.shape[0][1]

    def __repr__(self) -> str:
        return (
            f"GroupedTensor(num_tensors={self.num_tensors}, logical_shape={self.logical_shape}, "
            f"quantizer={self.quantizer})"
        )

    def __getstate__(self) -> dict[str, Any]:
        # Pickling would turn the views into copies.
        return self.__dict__ | {"_views": None}

    def _data(self) -> Tensor:
        if self.data is None:
            raise ValueError("the group has been cleared; it needs to hold data")
        return self.data

    def _make_views(self) -> list[Any]:
        if self.quantizer is None:
            return split(self._data(), self.shape)
        assert self.scale_inv is not None
        recipe, backend = self.quantizer.recipe, self.quantizer.backend
        members = recipe.members(self.shape, self._data(), self.scale_inv, self.amax)
        return [QuantizedTensor(*buffers, recipe, backend) for buffers in members]

    def _accepts(self, tensors: Sequence[Tensor], device: torch.device) -> bool:
        """A quick yes: the checks that explain a refusal take longer than the kernels do."""
        if not isinstance(tensors, (list, tuple)) or len(tensors) != len(self.shape):
            return False
        found = [(x.shape, x.dtype, x.device) for x in tensors if isinstance(x, Tensor)]
        dtype = found[0][1] if found else None
        return dtype in FLOATS and found == [(shape, dtype, device) for shape in self.shape]

    def _check_members(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        if len(tensors) != len(self.shape):
            raise ValueError(f"tensors has {len(tensors)} members; it needs {len(self.shape)}")
        for i, (x, shape) in enumerate(zip(tensors, self.shape, strict=True)):
            if x.shape != shape:
                raise ValueError(f"tensors[{i}] has shape {tuple(x.shape)}; it needs {shape}")
            if x.device != device:
                raise ValueError(
                    f"tensors[{i}] is on {x.device}; it needs to be on {device}, as the group is"
                )

    def _write(self, tensors: Sequence[Tensor]) -> None:
        if not tensors:
            return
        if self.quantizer is None:
            # Joined first, because the tensors may be this group's own views.
            self._data().copy_(torch.cat([x.detach().reshape(-1) for x in tensors]))
            return
        assert self.scale_inv is not None
        buffers = self._data(), self.scale_inv, self.amax, self.scale
        dispatch.quantize(tensors, self.quantizer.recipe, self.quantizer.backend, *buffers)


def _total(shapes: Sequence[Sequence[int]]) -> int:
    return sum([size(shape) for shape in shapes])


def _check_shapes(count: int, shapes: Sequence[Sequence[int]]) -> list[Shape]:
    if not isinstance(shapes, (list, tuple)):
        raise TypeError(f"shape is {shapes!r}; it needs to be a list of (rows, columns)")
    if len(shapes) != count:
        raise ValueError(f"shape has {len(shapes)} members; it needs num_tensors={count}")
    checked = []
    for i, shape in enumerate(shapes):
        if not isinstance(shape, (list, tuple)):
            raise TypeError(f"shape[{i}] is {shape!r}; it needs to be (rows, columns)")
        if len(shape) != 2:
            raise ValueError(f"shape[{i}] is {tuple(shape)}; it needs to be (rows, columns)")
        rows, columns = (check_int(f"shape[{i}][{axis}]", shape[axis], 0) for axis in (0, 1))
        checked.append((rows, columns))
    return checked


def _check_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Matrices of one float dtype on one device, as a list. A 3-D tensor is a stack of them."""
    if isinstance(tensors, Tensor) and tensors.ndim != 3:
        raise TypeError(
            f"tensors is one tensor of shape {tuple(tensors.shape)}; it needs to be a list of them"
        )
    if not isinstance(tensors, (list, tuple, Tensor, torch.nn.ParameterList)):
        raise TypeError(f"tensors is of type {type(tensors).__name__}; it needs to be a list")
    members, args = list(tensors), Arguments()
    for i, x in enumerate(members):
        args.tensor(f"tensors[{i}]", x, None, (members[0].dtype,) if i else FLOATS)
        if x.ndim != 2:
            raise ValueError(f"tensors[{i}] has shape {tuple(x.shape)}; it needs (rows, columns)")
    return members
