"""Weights in the formats that checkpoints are published in."""

from typing import NamedTuple

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import FP8, Arguments, check_choice, check_flag
from mixkern.ops.quant import op, reference
from mixkern.ops.quant.checks import check_contiguous
from mixkern.ops.quant.operands import BLOCK_COLUMNS, Format, Operand, as_bytes
from mixkern.ops.quant.tensor import check_dtype

_NUMBERS = torch.float32, torch.bfloat16, torch.float16
_E8M0 = torch.uint8, torch.float8_e8m0fnu
_FP4 = torch.uint8, torch.int8, torch.float4_e2m1fn_x2


class _Layout(NamedTuple):
    format: Format
    codes: tuple[torch.dtype, ...]
    scales: tuple[torch.dtype, ...]


_LAYOUTS = {
    "fp8": _Layout(Format("rows", "e4m3", "scale"), (FP8, torch.uint8), ()),
    "block_fp8": _Layout(Format("square", "e4m3"), (FP8, torch.uint8), _NUMBERS + _E8M0),
    "mxfp4": _Layout(Format("mx", "e2m1"), _FP4, _E8M0),
    "nvfp4": _Layout(Format("nvfp4", "e2m1", "scale"), _FP4, (FP8, torch.uint8)),
    "int4": _Layout(Format("group", "int4"), (torch.int32, torch.uint8), _NUMBERS),
}


class PackedWeight(NamedTuple):
    """A frozen matrix (N, K), or E of them, on a checkpoint's own contiguous tensors.

    A value is its code, times its block's scale, times its row's factor. The tensors are checked
    where they are used. For E matrices, each has a first axis of E.

    Attributes:
        format: "fp8" (E4M3, with factors), "block_fp8" (E4M3, with a scale for each 128 × 128),
            "mxfp4" (E2M1, with an E8M0 scale for each 32 of a row), "nvfp4" (E2M1, with an E4M3
            scale for each 16, and factors) or "int4" (stored plus 8, with a scale for each 32).
        codes: (N, K) bytes. With 4 bits they are (N, K/2), with the even column in the low nibble;
            INT4 may also be int32 (N, K/8).
        scales: (⌈N/128⌉, ⌈K/128⌉) in float32, 16 bits or E8M0; (N, ⌈K/32⌉); or (N, ⌈K/16⌉).
        factors: (P,) in float32 or 16 bits, one for each of P equal runs of rows. P is 1 for the
            whole matrix, 2 for a gate above its up projection, or N for each row.
        divide: whether the factors divide instead.
    """

    format: str
    codes: Tensor
    scales: Tensor | None = None
    factors: Tensor | None = None
    divide: bool = False

    @property
    def shape(self) -> torch.Size:
        """(N, K) or (E, N, K), counted in values."""
        check_choice("format", self.format, tuple(_LAYOUTS))
        per_element = self.codes.element_size() * _LAYOUTS[self.format].format.per_byte
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * per_element))

    def dequantize(
        self, dtype: torch.dtype = torch.float32, *, backend: Backend = "auto"
    ) -> Tensor:
        """The values, computed in float32, in new memory."""
        check_dtype(dtype)
        check_backend(backend)
        stacked = getattr(self.codes, "ndim", 0) == 3
        w = operand(Arguments(), "weight", self, "E N K" if stacked else "N K")
        if backend == "reference":
            return reference.expand(*w[:3], *w.format).to(dtype)
        return op.expand(w, dtype, backend)


def operand(args: Arguments, name: str, w: PackedWeight, axes: str) -> Operand:
    """Check a call's packed weight, whose values have these axes."""
    kind, codes, scales, factors, divide = w
    check_choice(f"{name}.format", kind, tuple(_LAYOUTS))
    check_flag(f"{name}.divide", divide)
    format, code_dtypes, scale_dtypes = _LAYOUTS[kind]
    args.tensor(f"{name}.codes", codes, None, code_dtypes)
    if codes.ndim == 0:
        raise ValueError(f"{name}.codes has shape (); it needs ({', '.join(axes.split())})")
    shape = w.shape
    args.shape(name, shape, axes)
    *members, N, K = shape
    check_contiguous(**{f"{name}.codes": codes})
    for field, wanted in ("scales", scale_dtypes), ("factors", format.factor):
        if (getattr(w, field) is None) == bool(wanted):
            given, needs = ("None", "a tensor") if wanted else ("given", "None")
            raise ValueError(f"{name}.{field} is {given}; for {kind!r} it needs to be {needs}")
    if scales is not None:
        args.tensor(f"{name}.scales", scales, None, scale_dtypes)
        down = (N + 127) // 128 if format.scaling == "square" else N
        block = BLOCK_COLUMNS[format.scaling]
        if scales.shape != (needed := (*members, down, (K + block - 1) // block)):
            raise ValueError(f"{name}.scales has shape {tuple(scales.shape)}; it needs {needed}")
        check_contiguous(**{f"{name}.scales": scales})
        scales = (as_bytes(scales) if scales.element_size() == 1 else scales).detach()
    if factors is not None:
        args.tensor(f"{name}.factors", factors, None, _NUMBERS)
        parts = factors.shape[-1] if factors.ndim == len(shape) - 1 else 0
        if not parts or N % parts or factors.shape != (*members, parts):
            raise ValueError(
                f"{name}.factors has shape {tuple(factors.shape)}; it needs "
                f"({''.join(f'{x}, ' for x in members)}P), where P divides {N}"
            )
        check_contiguous(**{f"{name}.factors": factors})
        factors, format = factors.detach(), Format(*format[:2], "divisor" if divide else "scale")
    elif divide:
        raise ValueError(f"{name}.divide is True; {kind!r} has no factors, so it needs to be False")
    if 1 in codes.shape:  # such an axis may have any stride, and the kernels read a row's off it
        codes = codes.flatten().view(codes.shape)
    return Operand(as_bytes(codes), scales, factors, format)
