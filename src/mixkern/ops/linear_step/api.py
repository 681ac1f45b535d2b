"""Projections of a few rows, with the norm before them and the gate or the residual after."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import GATES, Arguments, check_choice, check_float
from mixkern.ops.linear_step import op, reference
from mixkern.ops.linear_step.inputs import Linear

MAX_WEIGHTS = 4


def linear_step(
    x: Tensor,
    weights: Tensor | Sequence[Tensor],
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
        weights: one to four matrices (N, K), which may differ in N. They are read where they lie.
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
    matrices, vectors = _check_weights(args, weights, biases)
    call = Linear(x, matrices, vectors, norm_weight, eps, offset, activation, None)
    if activation is not None and (len(matrices) != 2 or matrices[0].shape != matrices[1].shape):
        shapes = [tuple(w.shape) for w in matrices]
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
            return reference.linear_step(*call).to(x.dtype)
        return op.project(call, backend)


def _check_weights(
    args: Arguments,
    weights: Tensor | Sequence[Tensor],
    biases: Tensor | Sequence[Tensor | None] | None,
) -> tuple[list[Tensor], list[Tensor | None]]:
    weights = weights if isinstance(weights, (list, tuple)) else [weights]  # type: ignore[list-item]
    if not 1 <= len(weights) <= MAX_WEIGHTS:
        raise ValueError(f"weights has {len(weights)} matrices; it needs 1 to {MAX_WEIGHTS}")
    if biases is None:
        biases = [None] * len(weights)
    biases = biases if isinstance(biases, (list, tuple)) else [biases]  # type: ignore[list-item]
    if len(biases) != len(weights):
        raise ValueError(
            f"biases has {len(biases)} entries; it needs {len(weights)}, as weights has"
        )
    matrices = [args.main(f"weights[{i}]", w, f"N{i} K") for i, w in enumerate(weights)]
    for i, bias in enumerate(biases):
        args.small(f"biases[{i}]", bias, f"N{i}")
    return matrices, list(biases)
