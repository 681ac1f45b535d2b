"""Projections of a few rows, with the norm before them and the gate or the residual after."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import GATES, Arguments, check_choice, check_float
from mixkern.ops.linear_step import op, reference
from mixkern.ops.linear_step.inputs import Linear
from mixkern.ops.quant import PackedWeight, packed
from mixkern.ops.quant.operands import Operand

MAX_WEIGHTS = 4


def linear_step(
    x: Tensor,
    weights: Tensor | PackedWeight | Sequence[Tensor] | Sequence[PackedWeight],
    biases: Tensor | Sequence[Tensor | None] | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    activation: str | None = None,
    residual: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """x · weightᵀ + bias for each of the weights, side by side. No gradients.

    It takes any number of rows, and is made for the few of a decoding step.

    Args:
        x: (..., K).
        weights: one to four matrices (N, K), which may differ in N. They are read where they lie,
            and may be packed, all in one format.
        biases: for each weight, (N,) or None.
        norm_weight: (K,). With it, x first goes through `rms_norm`.
        eps, offset: those of the norm.
        activation: one of `glu`'s. There are then two weights of one shape, the gate's and the
            up projection's, and the result is activation(gate) · up.
        residual: like the result. It is added last.

    Returns:
        (..., the sum of the weights' N), which `split` takes apart; with `activation`, (..., N).
    """
    check_backend(backend)
    check_choice("activation", activation, (None, *GATES))
    eps, offset = check_float("eps", eps, 0.0), check_float("offset", offset)
    args = Arguments()
    x = args.rows("x", x)
    args.sizes["K"] = x.shape[-1]
    args.small("norm_weight", norm_weight, "K")
    given = list(weights) if type(weights) in (list, tuple) else [weights]
    operands, vectors = _check_weights(args, given, biases)
    matrices = [w.data for w in operands]
    call = Linear(
        x, matrices, vectors, norm_weight, eps, offset, activation, None, *_packing(operands)
    )
    if activation is not None and (len(matrices) != 2 or matrices[0].shape != matrices[1].shape):
        shapes = [(len(w.data), w.columns) for w in operands]
        raise ValueError(
            f"weights have shapes {shapes}; with activation, it needs two of one shape"
        )
    if residual is not None:
        residual = args.main("residual", residual, None)
        if residual.shape != call.shape:
            raise ValueError(f"residual has shape {tuple(residual.shape)}; it needs {call.shape}")
        call = call._replace(residual=residual)
    with torch.no_grad():
        if backend == "reference":
            return reference.linear_step(x, [_exact(w) for w in given], *call[2:8]).to(x.dtype)
        return op.project(call, backend)


def packed_linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None = None, *, backend: Backend = "auto"
) -> Tensor:
    """x · weightᵀ + bias, on a weight that stays packed. Gradients reach x and `bias`.

    x is not quantized, and nothing is kept for the backward pass.

    Args:
        x: (..., K).
        weight: (N, K).
        bias: (N,).

    Returns:
        (..., N), in x's dtype.
    """
    check_backend(backend)
    if not isinstance(weight, PackedWeight):
        raise TypeError(f"weight is of type {type(weight).__name__}; it needs to be a PackedWeight")
    args = Arguments()
    x = args.rows("x", x)
    args.sizes["K"] = x.shape[-1]
    w = packed.operand(args, "weight", weight, "N K")
    args.small("bias", bias, "N")
    if backend == "reference":
        out = reference.linear_step(x, [_exact(weight)], [bias], None, 0.0, 0.0, None, None)
        return out.to(x.dtype)
    return op.project_packed((x, bias), w, backend, x, bias)


def _exact(w: Any) -> Tensor:
    return w.dequantize(torch.float64, backend="reference") if isinstance(w, PackedWeight) else w


def _packing(operands: list[Operand]) -> tuple[Any, ...]:
    if not operands[0].quantized:
        return ()
    return operands[0].format, [w.scales for w in operands], [w.factors for w in operands]


def _check_weights(
    args: Arguments, weights: list[Any], biases: Tensor | Sequence[Tensor | None] | None
) -> tuple[list[Operand], list[Tensor | None]]:
    if not 1 <= len(weights) <= MAX_WEIGHTS:
        raise ValueError(f"weights has {len(weights)} matrices; it needs 1 to {MAX_WEIGHTS}")
    if biases is None:
        biases = [None] * len(weights)
    biases = biases if isinstance(biases, (list, tuple)) else [biases]  # type: ignore[list-item]
    if len(biases) != len(weights):
        raise ValueError(
            f"biases has {len(biases)} entries; it needs {len(weights)}, as weights has"
        )
    operands = [
        packed.operand(args, f"weights[{i}]", w, f"N{i} K")
        if isinstance(w, PackedWeight)
        else Operand(args.main(f"weights[{i}]", w, f"N{i} K"))
        for i, w in enumerate(weights)
    ]
    for i, w in enumerate(operands):
        if w.format != operands[0].format:
            raise ValueError(f"weights[{i}] is in another format than weights[0]; they need one")
    for i, bias in enumerate(biases):
        args.small(f"biases[{i}]", bias, f"N{i}")
    return operands, list(biases)
