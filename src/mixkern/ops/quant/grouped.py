"""Matrices of any shapes in one buffer, quantized together."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixkern._core.autograd import needs_grad
from mixkern._core.backends import Backend
from mixkern._core.checks import Arguments, check_int
from mixkern.ops.quant import checks, delayed, op
from mixkern.ops.quant.quantizers import Device, Float8Quantizer, MXFP4Quantizer, Quantizer
from mixkern.ops.quant.recipe import Recipe, Shape, split, total
from mixkern.ops.quant.rows import Rows, buffer_sizes, offsets_of
from mixkern.ops.quant.shapes import MemberShapes
from mixkern.ops.quant.shortcut import Shortcut, signature_of
from mixkern.ops.quant.tensor import QuantizedTensor, check_dtype, check_swizzle, swizzle

BUFFERS = ("data", "scale_inv", "amax", "scale", "amax_history")


class GroupedTensor(MemberShapes):
    """2-D members of any shapes, back to back with no gaps, each with scales of its own.

    Make one with `make_grouped_tensor_with_shapes`, `create_and_quantize` or a `from_` method.

    Attributes:
        data: the payloads, flat: uint8, or values of `dtype` if there is no quantizer.
        scale_inv: the scales, flat. Both are None if the group has only the columnwise copy.
        amax: float32 (num_tensors,), for delayed and current scaling and NVFP4; else None.
        scale: float32 (num_tensors,), for delayed scaling; else None.
        columnwise: the group of the members' transposes, if the quantizer makes that copy.
        recipe: the format, or None.
        source: the x of `from_rows` if it needs a gradient, which products pass straight to it.
    """

    def __init__(
        self,
        layout: list[Shape] | Rows,
        quantizer: Quantizer | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """A group with no buffers yet."""
        self.layout = layout
        self.quantizer = quantizer
        self.recipe: Recipe | None = None if quantizer is None else quantizer.recipe
        self.dtype = dtype
        self.device = device
        self.data: Tensor | None = None
        self.scale_inv: Tensor | None = None
        self.amax: Tensor | None = None
        self.scale: Tensor | None = None
        self.amax_history: Tensor | None = None
        self.columnwise: GroupedTensor | None = None
        self.source: Tensor | None = None
        self._views: list[Any] | None = None
        self._shortcut = Shortcut()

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
        shapes = checks.check_shapes(check_int("num_tensors", num_tensors, 0), shape)
        dtype = torch.float32 if dtype is None else dtype
        check_dtype(dtype)
        if quantizer is not None:
            checks.check_quantizer(quantizer)
            device = quantizer.device if device is None else device
            for i, one in enumerate(shapes):
                quantizer.check_shape(f"member {i}", one)
        return cls(shapes, quantizer, dtype, torch.empty(0, device=device).device)._allocate()

    @classmethod
    def create_and_quantize(
        cls, tensors: Sequence[Tensor], quantizer: Quantizer | None, device: Device | None = None
    ) -> "GroupedTensor":
        """A group that holds these matrices, on their device unless `device` names another."""
        tensors = checks.check_tensors(tensors)
        if device is not None:
            tensors = [x.to(device) for x in tensors]
        device, dtype = (tensors[0].device, tensors[0].dtype) if tensors else (device, None)
        shapes = [x.shape for x in tensors]
        group = cls.make_grouped_tensor_with_shapes(len(shapes), shapes, quantizer, device, dtype)
        group._write(tensors)
        return group

    @classmethod
    def from_rows(
        cls, x: Tensor, group_sizes: Tensor, quantizer: Quantizer | None = None
    ) -> "GroupedTensor":
        """The group whose members are consecutive runs of x's (M, K) rows, of `group_sizes` (E,).

        The sizes stay on the device, so the buffers fit the worst case; what the members leave of
        them is zero. Asking for the members or their shapes waits for the device.
        """
        checks.check_rows(x, group_sizes, quantizer)
        height, width = x.shape
        plain = quantizer is None or len(group_sizes) == 0
        if plain:
            offsets = offsets_of(group_sizes, height)
        else:
            offsets = group_sizes.new_empty(len(group_sizes) + 1, dtype=torch.int64)
        group = cls(Rows(offsets, height, width), quantizer, x.dtype, x.device)
        if quantizer is None:
            used = torch.arange(height, device=x.device) < offsets[-1]
            group.data = torch.where(used[:, None], x.detach(), 0).flatten()
        else:
            group._allocate(zeroed=plain)._write([] if plain else [x], group_sizes)
        if isinstance(quantizer, Float8Quantizer) and group.amax is not None and not plain:
            quantizer.record_amax(group.amax.max())  # the next step's group starts from its scale
        group.source = x if needs_grad(x) else None
        return group

    @classmethod
    def from_quantized(
        cls, data: Tensor, scale_inv: Tensor, quantizer: Quantizer, amax: Tensor | None = None
    ) -> "GroupedTensor":
        """Wrap E members (N, K) that were quantized elsewhere, with no copy.

        Args:
            data: (E, N, K), or (E, N, K/2) for FP4, as uint8 or the payload's own dtype.
            scale_inv: the members' scales in the quantizer's format, stacked; (E,) if each has one.
            amax: float32 (E,). NVFP4 needs it; block scaling and MX have none.
        """
        shape = checks.check_quantized(data, scale_inv, quantizer, amax)
        group = cls([shape] * len(data), quantizer, torch.float32, data.device)
        group.data = data.detach().view(torch.uint8).view(-1)
        group.scale_inv = scale_inv.detach().view(quantizer.recipe.scale_dtype).view(-1)
        group._allocate_state()
        if amax is not None:
            group.amax = amax.detach().view(-1)
        return group

    @classmethod
    def from_mxfp4(
        cls, blocks: Tensor, scales: Tensor, *, backend: Backend = "auto"
    ) -> "GroupedTensor":
        """Wrap gpt-oss's `blocks` (E, N, K/32, 16) and `scales` (E, N, K/32), with no copy."""
        args = Arguments()
        args.sizes["bytes"] = 16
        args.tensor("blocks", blocks, "E N K/32 bytes", (torch.uint8,))
        args.tensor("scales", scales, "E N K/32", (torch.uint8, torch.float8_e8m0fnu))
        checks.check_contiguous(blocks=blocks, scales=scales)
        return cls.from_quantized(blocks.flatten(2), scales, MXFP4Quantizer(backend=backend))

    def quantize(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Overwrite the members in place, and return their views.

        `tensors` have the members' shapes, one dtype and any strides. If they are refused, nothing
        has changed. Autocast leaves them alone, and no gradient flows.
        """
        self._check_held()
        self._overwrite(tensors)
        if self.source is not None:
            self.source = None
        return self.split_into_quantized_tensors()

    def split_into_quantized_tensors(self) -> list[Any]:
        """The members as views: `QuantizedTensor`s, or plain tensors if there is no quantizer."""
        self._check_held()
        # To the compiler, kept views would be inputs that alias the buffers. And each replay of a
        # graph may move the members of `from_rows`.
        if torch.compiler.is_compiling() or isinstance(self.layout, Rows):
            return self._make_views()
        if self._views is None:
            self._views = self._make_views()
        return self._views.copy()

    @property
    def quantized_tensors(self) -> list[Any]:
        """The views that `split_into_quantized_tensors` gives; none after `clear`."""
        return self.split_into_quantized_tensors() if self.has_data() else []

    def dequantize(self, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """The members' values, in new memory."""
        check_dtype(dtype)
        if self.data is None or not self.num_tensors:
            return [member.dequantize(dtype) for member in self.split_into_quantized_tensors()]
        if self.quantizer is None:
            return split(self.data.to(dtype, copy=True), self.shape)
        assert self.recipe is not None and self.scale_inv is not None
        buffers = self.data, self.scale_inv, self.amax
        return op.dequantize(self.shape, self.recipe, self.quantizer.backend, *buffers, dtype)

    def swizzled_scale_inv(self) -> Tensor:
        """Each member's `QuantizedTensor.swizzled_scale_inv`, back to back."""
        self._check_held()
        flat = check_swizzle(self.scale_inv, self.recipe)
        assert self.recipe is not None
        shapes = [self.recipe.scale_shape(shape) for shape in self.shape]
        if not shapes:
            return flat.new_empty(0)
        if shapes == [shapes[0]] * len(shapes):
            return swizzle(flat[: total(shapes)].view(len(shapes), *shapes[0]))
        return torch.cat([swizzle(scales[None]) for scales in split(flat, shapes)])

    def update_scale(self, margin: float = 0, history_len: int = 1024, algo: str = "max") -> None:
        """`Float8Quantizer.update_scale` for each member, from that member's own history.

        After `from_rows` it also updates the quantizer, from which the next such group starts.
        """
        self._check_held()
        if self.recipe is None or self.scale is None or self.amax is None:
            raise ValueError(
                f"the group's quantizer is {self.quantizer}; update_scale needs a Float8Quantizer"
            )
        self.amax_history = delayed.update_scale(
            self.scale, self.amax, self.amax_history, self.recipe, margin, history_len, algo
        )
        if isinstance(self.layout, Rows) and isinstance(self.quantizer, Float8Quantizer):
            self.quantizer.update_scale(margin, history_len, algo)

    def to(self, device: Device) -> "GroupedTensor":
        """A copy on `device`, or this group if it is there already."""
        self._check_held()
        device = torch.empty(0, device=device).device
        return self if device == self.device else self._moved(device)

    def clear(self) -> None:
        """Let go of the members and their buffers. Views taken earlier stay valid."""
        for name in (*BUFFERS, "columnwise", "source", "quantizer", "recipe", "_views"):
            setattr(self, name, None)
        self.layout, self._shortcut = [], Shortcut()

    def has_data(self) -> bool:
        """Whether the group holds its buffers, as it does until `clear`."""
        return self.data is not None or self.columnwise is not None

    def __repr__(self) -> str:
        return (
            f"GroupedTensor(num_tensors={self.num_tensors}, logical_shape={self.logical_shape}, "
            f"quantizer={self.quantizer})"
        )

    def __getstate__(self) -> dict[str, Any]:
        # In a copy, the views would be copies too, and the shortcut would lead to another's table.
        return self.__dict__ | {"_views": None, "_shortcut": Shortcut()}

    def _overwrite(self, tensors: Sequence[Tensor]) -> None:
        recipe, signature = self.recipe, None
        plain = not torch.compiler.is_compiling() and self.columnwise is self.row_offsets is None
        if self.quantizer is not None and recipe is not None and plain and not recipe.stochastic:
            backend = self.quantizer.backend
            signature = signature_of(tensors, backend, self.device)
            buffers = self.data, self.scale_inv, self.amax, self.scale
            if signature and self._shortcut.run(tensors, signature, recipe, backend, buffers):
                return
        self._write(checks.check_members(tensors, self.shape, self.device))
        if signature is not None:
            self._shortcut.accept(signature)

    def _allocate(self, zeroed: bool = True) -> "GroupedTensor":
        """Make the buffers of the copies that the quantizer has in use."""
        quantizer, layout = self.quantizer, self.layout
        if quantizer is None:
            rows, columns = self.logical_shape
            self.data = torch.zeros(rows * columns, dtype=self.dtype, device=self.device)
            return self
        self._allocate_state()
        if quantizer.rowwise:
            self._allocate_codes(zeroed)
        if quantizer.columnwise:
            flipped = (
                layout.transpose() if isinstance(layout, Rows) else [(k, m) for m, k in layout]
            )
            other = self.columnwise = GroupedTensor(flipped, quantizer, self.dtype, self.device)
            other.recipe = quantizer.columnwise_recipe
            other._allocate_codes(zeroed)
            if other.recipe.amax_after:
                other._allocate_state()
                self.amax = self.amax if quantizer.rowwise else None
            self._share_state()
        return self

    def _share_state(self) -> None:
        """Both copies find the same amax, unless one looks for it after its transform."""
        other = self.columnwise
        if other is not None and other.recipe is not None and not other.recipe.amax_after:
            other.amax, other.scale = self.amax, self.scale

    def _allocate_codes(self, zeroed: bool) -> None:
        assert self.recipe is not None
        payloads, scales = buffer_sizes(self.layout, self.recipe)
        make = torch.zeros if zeroed else torch.empty
        self.data = make(payloads, dtype=torch.uint8, device=self.device)
        self.scale_inv = make(scales, dtype=self.recipe.scale_dtype, device=self.device)

    def _allocate_state(self) -> None:
        if self.recipe is not None and self.recipe.has_amax:
            self.amax = torch.zeros(self.num_tensors, dtype=torch.float32, device=self.device)
        if isinstance(self.quantizer, Float8Quantizer):
            start = self.quantizer.scale.detach().to(self.device)
            self.scale = start.view(1).repeat(self.num_tensors)

    def _moved(self, device: torch.device) -> "GroupedTensor":
        moved = copy.copy(self)
        moved.device = device
        for name in (*BUFFERS, "source"):
            if (buffer := getattr(self, name)) is not None:
                setattr(moved, name, buffer.to(device))
        if isinstance(self.layout, Rows):
            moved.layout = self.layout._replace(offsets=self.layout.offsets.to(device))
        if self.columnwise is not None:
            moved.columnwise = self.columnwise._moved(device)
            moved._share_state()
        return moved

    def _check_held(self) -> None:
        if not self.has_data():
            raise ValueError("the group has been cleared; it needs to hold data")

    def _make_views(self) -> list[Any]:
        if self.quantizer is None or self.recipe is None:
            assert self.data is not None
            return split(self.data, self.shape)
        count, amax = self.num_tensors, self.amax
        others = [None] * count if self.columnwise is None else self.columnwise._make_views()
        members: list[tuple[Tensor | None, Tensor | None, Tensor | None]]
        if self.data is None or self.scale_inv is None:
            members = [
                (None, None, None if amax is None else amax[i : i + 1]) for i in range(count)
            ]
        else:
            members = list(self.recipe.members(self.shape, self.data, self.scale_inv, amax))
        return [
            QuantizedTensor(*buffers, self.recipe, self.quantizer.backend, other)
            for buffers, other in zip(members, others, strict=True)
        ]

    def _write(self, tensors: Sequence[Tensor], group_sizes: Tensor | None = None) -> None:
        """Quantize the members, or with `group_sizes` the one tensor whose rows they are."""
        if not tensors:
            return
        if self.quantizer is None or self.recipe is None:
            assert self.data is not None
            # Joined first, because the tensors may be this group's own views.
            values = torch.cat([x.detach().reshape(-1) for x in tensors])
            self.data[: len(values)] = values
            return
        if self.data is not None and self.scale_inv is not None:
            rows: tuple[Any, ...] = ()
            if group_sizes is not None and isinstance(self.layout, Rows):
                rows = group_sizes, self.layout.offsets, self.layout.transposed
            seed = self.quantizer.draw_seed(self.device)
            buffers = self.data, self.scale_inv, self.amax, self.scale, seed
            op.quantize(tensors, self.recipe, self.quantizer.backend, *buffers, *rows)
        if self.columnwise is not None:
            flipped = [x.T for x in tensors] if group_sizes is None else tensors
            self.columnwise._write(flipped, group_sizes)
