"""The checks of what a group is made from."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixkern._core.checks import FLOATS, INDICES, Arguments, check_int
from mixkern.ops.quant.quantizers import Quantizer
from mixkern.ops.quant.recipe import Shape

_PAYLOAD_DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m1": torch.float4_e2m1fn_x2,
}
_SCALE_DTYPES = {
    "mx": (torch.uint8, torch.float8_e8m0fnu),
    "nvfp4": (torch.uint8, torch.float8_e4m3fn),
}


def check_quantizer(quantizer: Quantizer) -> None:
    if not isinstance(quantizer, Quantizer):
        raise TypeError(f"quantizer is {quantizer!r}; it needs to be a Quantizer")


def check_shapes(count: int, shapes: Sequence[Sequence[int]]) -> list[Shape]:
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


def check_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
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


def check_members(
    tensors: Sequence[Tensor], shapes: list[Shape], device: torch.device
) -> Sequence[Tensor]:
    """New values for members of these shapes."""
    # A quick yes first: the checks that explain a refusal take longer than the kernels do.
    if isinstance(tensors, (list, tuple)) and len(tensors) == len(shapes):
        found = [(x.shape, x.dtype, x.device) for x in tensors if isinstance(x, Tensor)]
        dtype = found[0][1] if found else None
        if dtype in FLOATS and found == [(shape, dtype, device) for shape in shapes]:
            return tensors
    tensors = check_tensors(tensors)
    if len(tensors) != len(shapes):
        raise ValueError(f"tensors has {len(tensors)} members; it needs {len(shapes)}")
    for i, (x, shape) in enumerate(zip(tensors, shapes, strict=True)):
        if x.shape != shape:
            raise ValueError(f"tensors[{i}] has shape {tuple(x.shape)}; it needs {shape}")
        if x.device != device:
            raise ValueError(
                f"tensors[{i}] is on {x.device}; it needs to be on {device}, as the group is"
            )
    return tensors


def check_rows(x: Tensor, group_sizes: Tensor, quantizer: Quantizer | None) -> None:
    args = Arguments()
    args.tensor("x", x, "M K", FLOATS)
    args.tensor("group_sizes", group_sizes, "E", INDICES)
    if quantizer is not None:
        check_quantizer(quantizer)
        if x.shape[1] % 2 and quantizer.rowwise and quantizer.recipe.element == "e2m1":
            raise ValueError(f"x has shape {tuple(x.shape)}; FP4 needs an even number of columns")
    if not group_sizes.is_cpu or torch.compiler.is_compiling():
        return
    sizes = group_sizes.tolist()
    if min(sizes, default=0) < 0 or sum(sizes) > len(x):
        raise ValueError(
            f"group_sizes is {group_sizes}; it needs counts that add up to at most {len(x)}"
        )
    if quantizer is not None:
        for i, rows in enumerate(sizes):
            quantizer.check_shape(f"member {i} of group_sizes", (rows, x.shape[1]))


def check_quantized(
    data: Tensor, scale_inv: Tensor, quantizer: Quantizer, amax: Tensor | None
) -> Shape:
    """Stacked payloads and scales. Returns the shape of a member."""
    check_quantizer(quantizer)
    if quantizer.columnwise:
        raise ValueError("quantizer has columnwise=True; it needs False, as data is one copy")
    recipe, args = quantizer.recipe, Arguments()
    args.tensor("data", data, "E N K", (torch.uint8, _PAYLOAD_DTYPES[recipe.element]))
    args.tensor("scale_inv", scale_inv, None, _SCALE_DTYPES.get(recipe.scaling, (torch.float32,)))
    count, rows, width = data.shape
    shape = rows, 2 * width if recipe.element == "e2m1" else width
    if recipe.per_tensor:
        _check_one_each("scale_inv", scale_inv, count)
    elif scale_inv.shape != (needs := (count, *recipe.scale_shape(shape))):
        raise ValueError(f"scale_inv has shape {tuple(scale_inv.shape)}; it needs {needs}")
    check_contiguous(data=data, scale_inv=scale_inv)
    if amax is not None:
        if not recipe.has_amax:
            raise ValueError(f"amax is given; {type(quantizer).__name__} needs None")
        args.tensor("amax", amax, None, (torch.float32,))
        _check_one_each("amax", amax, count)
        check_contiguous(amax=amax)
    elif recipe.scaling == "nvfp4":
        raise ValueError(f"amax is None; NVFP4 needs a float32 tensor of shape ({count},)")
    return shape


def check_contiguous(**tensors: Tensor) -> None:
    for name, x in tensors.items():
        if not x.is_contiguous():
            raise ValueError(
                f"{name} has strides {x.stride()}; it needs to be contiguous, as no copy is made"
            )


def _check_one_each(name: str, x: Tensor, count: int) -> None:
    if x.shape not in [(count,), (count, 1), (count, 1, 1)]:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it needs ({count},)")
