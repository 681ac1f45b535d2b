"""The cross-entropy of a linear head."""

from typing import Literal

from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import (
    FLOATS,
    INDICES,
    MAX_KEYS,
    Arguments,
    check_choice,
    check_float,
    check_int,
    wide,
)
from mixkern.ops.cross_entropy import op, reference
from mixkern.ops.cross_entropy.inputs import Loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    low_rank: tuple[Tensor, Tensor] | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The float32 cross-entropy of scale · (hidden · weightᵀ + bias), a chunk of tokens at a time.

    Args:
        hidden: (..., D).
        weight: (V, D).
        labels: (...), already shifted. One that is neither in 0..V − 1 nor `ignore_index` raises
            on the CPU, and gives NaN on a GPU.
        bias: (V,).
        reduction: "mean" is over the labels that are not ignored, and is 0 if all are.
        softcap: if given, the scaled logits z become softcap · tanh(z / softcap).
        label_smoothing: the share of the target that is spread evenly over the vocabulary.
        low_rank: (..., R) and (V, R), such as LoRA's. Their product is added as the bias is, and
            they are rounded to hidden's dtype.
    """
    check_backend(backend)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    ignore_index, scale = check_int("ignore_index", ignore_index), check_float("scale", scale)
    if softcap is not None and (softcap := check_float("softcap", softcap)) <= 0:
        raise ValueError(f"softcap is {softcap}; it needs to be positive, or None")
    if (smoothing := check_float("label_smoothing", label_smoothing, 0.0)) > 1:
        raise ValueError(f"label_smoothing is {smoothing}; it needs to be at most 1")
    args = Arguments()
    hidden = args.main("hidden", hidden, None)
    if hidden.ndim == 0:
        raise ValueError("hidden has shape (); it needs (..., D)")
    args.sizes["D"] = hidden.shape[-1]
    weight = args.main("weight", weight, "V D")
    if not 0 < weight.shape[0] <= MAX_KEYS:
        raise ValueError(f"weight has {weight.shape[0]} rows; it needs from 1 to {MAX_KEYS}")
    args.small("bias", bias, "V")
    args.tensor("labels", labels, None, INDICES)
    _check_tokens("labels", labels, hidden.shape[:-1])
    tokens, low, up = labels.numel(), None, None
    if low_rank is not None:
        if not isinstance(low_rank, (tuple, list)) or len(low_rank) != 2:
            raise TypeError(f"low_rank is a {type(low_rank).__name__}; it needs to be two tensors")
        low, up = low_rank
        args.tensor("low_rank[1]", up, "V R", FLOATS)
        args.tensor("low_rank[0]", low, None, FLOATS)
        _check_tokens("low_rank[0]", low, (*labels.shape, up.shape[1]))
        low, up = low.reshape(tokens, up.shape[1]).to(hidden.dtype), up.to(hidden.dtype)

    tensors = hidden.reshape(tokens, hidden.shape[-1]), weight, bias, low, up, labels.flatten()
    call = Loss(*tensors, ignore_index, scale, softcap, smoothing)
    if backend == "reference":
        op.check_labels(call)
        loss = reference.linear_cross_entropy(*call, reduction).to(wide(hidden.dtype))
    elif reduction == "none":
        loss = op.each(call.inputs, call, backend)
    else:
        loss = op.reduced(call, backend, reduction == "mean")
    return loss.view(labels.shape) if reduction == "none" else loss


def _check_tokens(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}; it needs {tuple(shape)}, to match hidden's tokens"
        )
