"""The public functions, and the checks of their arguments."""

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import FLOATS, INDICES, Arguments, check_choice, check_float
from mixkern.ops.moe import dispatch, layer, reference
from mixkern.ops.moe.operand import Activation, Operand
from mixkern.ops.quant import GroupedTensor

ACTIVATIONS = ("swiglu", "gpt_oss", "relu2")
MAX_ROWS = 2**30  # row numbers are int32, with room for a tile's overhang


def grouped_matmul(
    x: Tensor,
    w: Tensor | GroupedTensor,
    group_sizes: Tensor,
    *,
    bias: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Multiply each run of x's rows by its own matrix: group e gets x · w[e]ᵀ + bias[e].

    Gradients reach x, `bias`, and w unless it is quantized.

    Args:
        x: (M, K).
        w: (E, N, K), or a group of E members (N, K) in any format.
        group_sizes: (E,) counts of rows, zeros allowed. Rows past their sum give zeros and
            affect nothing, NaN or not.
        bias: (E, N).
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        (M, N), in x's dtype.
    """
    check_backend(backend)
    args = Arguments()
    source = args.main("x", x, "M K")
    rows = Operand(source)
    weights = _weights(args, "w", w, "E N K")
    args.tensor("group_sizes", group_sizes, "E", INDICES)
    args.small("bias", bias, "E N")
    _check_rows("x", args.sizes["M"])
    _check_sizes(group_sizes, args.sizes["M"])
    if backend == "reference":
        out = reference.grouped_matmul(source, _values(w, weights), group_sizes, bias)
        return out.to(source.dtype)
    return dispatch.grouped_matmul(source, rows, weights, group_sizes, bias, backend)


def moe_experts(
    hidden: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: Tensor | GroupedTensor,
    w_down: Tensor | GroupedTensor,
    *,
    activation: str = "swiglu",
    limit: float | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Each token's weighted sum, over its experts, of down(activation(up(hidden))).

    Args:
        hidden: (T, D).
        expert_ids: (T, k). An id outside 0..E−1 is skipped.
        expert_weights: (T, k).
        w_up: (E, 2I, D), or (E, I, D) for "relu2". It may be a group in any format.
        w_down: (E, D, I). It may be a group in any format.
        activation: "swiglu" is silu(g) · u, with g in the first I rows of `w_up`. "gpt_oss" is
            g · σ(1.702 g) · (u + 1), with g and u in alternate rows. "relu2" is relu(u)².
        limit: first clamps g from above and u on both sides. Not for "relu2".
        b_up, b_down: one entry for each row of their weight.
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        (T, D), in hidden's dtype.
    """
    check_backend(backend)
    check_choice("activation", activation, ACTIVATIONS)
    if limit is not None:
        limit = check_float("limit", limit, least=0, finite=False)
        if activation == "relu2":
            raise ValueError(f"limit is {limit}; it needs to be None with activation='relu2'")
    args = Arguments()
    hidden = args.main("hidden", hidden, "T D")
    args.tensor("expert_ids", expert_ids, "T k", INDICES)
    args.tensor("expert_weights", expert_weights, "T k", FLOATS)
    up, down = _weights(args, "w_up", w_up, "E N D"), _weights(args, "w_down", w_down, "E D I")
    args.small("b_up", b_up, "E N")
    args.small("b_down", b_down, "E D")
    _check_rows("expert_ids", expert_ids.numel())
    width, inner = args.sizes["N"], args.sizes["I"]
    if width != (needed := inner if activation == "relu2" else 2 * inner):
        raise ValueError(
            f"w_up has {width} rows an expert; it needs {needed} for {activation!r}, "
            f"as w_down has I={inner}"
        )
    routing = hidden, expert_ids, expert_weights
    if backend == "reference":
        values = _values(w_up, up), _values(w_down, down)
        out = reference.moe_experts(*routing, *values, b_up, b_down, activation, limit, False)
        return out.to(hidden.dtype)
    return layer.moe_experts(
        *routing, up, down, b_up, b_down, Activation(activation, limit), backend
    )


def _weights(args: Arguments, name: str, w: Tensor | GroupedTensor, axes: str) -> Operand:
    if not isinstance(w, GroupedTensor):
        return Operand(args.main(name, w, axes))
    shapes = w.shape
    if w.data is None or not shapes or shapes != [shapes[0]] * len(shapes):
        raise ValueError(f"{name} has members {shapes}; it needs one or more, all of one shape")
    count, shape = len(shapes), shapes[0]
    if w.quantizer is None:
        return Operand(args.main(name, w.data.view(count, *shape), axes))
    assert w.scale_inv is not None
    # A view with the values' shape, to be checked against the other arguments.
    args.tensor(name, w.data.as_strided((count, *shape), (0, 0, 0)), axes, (torch.uint8,))
    recipe = w.quantizer.recipe
    data = w.data.view(count, *recipe.data_shape(shape))
    scales = w.scale_inv.view(count, *((1, 1) if recipe.per_tensor else recipe.scale_shape(shape)))
    return Operand(data, scales, w.amax if recipe.scaling == "nvfp4" else None, recipe)


def _values(w: Tensor | GroupedTensor, operand: Operand) -> Tensor:
    return operand.data if isinstance(w, Tensor) or not w.quantizer else torch.stack(w.dequantize())


def _check_rows(name: str, count: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(f"{name} makes {count} rows; it needs to make at most {MAX_ROWS}")


def _check_sizes(sizes: Tensor, total: int) -> None:
    """Only in eager mode on the CPU: elsewhere, reading them would stall the device."""
    if sizes.is_cpu and not torch.compiler.is_compiling():
        counts = sizes.tolist()
        if min(counts, default=0) < 0 or sum(counts) > total:
            raise ValueError(
                f"group_sizes is {sizes}; it needs counts of at least 0 that sum to at most {total}"
            )
