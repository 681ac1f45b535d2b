"""The public functions, and the checks of their arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixkern._core.autograd import needs_grad
from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import (
    FLOATS,
    GATES,
    INDICES,
    Arguments,
    check_choice,
    check_flag,
    check_float,
    check_rows,
)
from mixkern._core.replay import replayed
from mixkern.ops.moe import op, reference
from mixkern.ops.moe.inputs import Activation, Experts, Product, operand_of
from mixkern.ops.quant import GroupedTensor, PackedWeight, packed
from mixkern.ops.quant.cache import Float8Cache, Loan, borrow, usable
from mixkern.ops.quant.operands import Operand
from mixkern.ops.quant.recipe import SQUARES
from mixkern.ops.quant.rows import Rows

ACTIVATIONS = ("swiglu", *GATES, "gpt_oss", "relu2")
Weights = Tensor | GroupedTensor | PackedWeight


def grouped_matmul(
    x: Tensor | GroupedTensor,
    w: Tensor | GroupedTensor | PackedWeight,
    group_sizes: Tensor,
    *,
    bias: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Multiply each run of x's rows by its own matrix: group e gets x · w[e]ᵀ + bias[e].

    Gradients reach x, `bias`, and w unless it is quantized. They pass straight through `from_rows`.

    Args:
        x: (M, K), or a `GroupedTensor.from_rows` group made with the same sizes.
        w: (E, N, K), plain or packed, or a group of E members (N, K) in any format.
        group_sizes: (E,) counts of rows, zeros allowed. Rows past their sum give zeros and
            affect nothing, NaN or not.
        bias: (E, N).
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        (M, N), in the dtype that x has or had.
    """
    check_backend(backend)
    args = Arguments()
    source, rows = _rows(args, x)
    weights = _weights(args, "w", w, "E N K")
    args.tensor("group_sizes", group_sizes, "E", INDICES)
    args.small("bias", bias, "E N")
    check_rows("x", args.sizes["M"])
    _check_sizes(group_sizes, args.sizes["M"], x)
    if backend == "reference":
        values = _exact_rows(x, source), _exact_weights(w, weights)
        return reference.grouped_matmul(*values, group_sizes, bias).to(source.dtype)
    call = Product(group_sizes, rows, weights)
    # Only the weights' gradient reads the rows.
    saved = (
        call if needs_grad(weights.data) else Product(group_sizes, Operand(group_sizes), weights)
    )
    return op.multiply((source, weights.data, bias), saved, backend, call, bias, source.dtype)


@replayed
def moe_experts(
    hidden: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: Tensor | GroupedTensor | PackedWeight,
    w_down: Tensor | GroupedTensor | PackedWeight,
    *,
    activation: str = "swiglu",
    limit: float | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    fp8: bool = False,
    cache: Float8Cache | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Each token's weighted sum, over its experts, of down(activation(up(hidden))).

    Args:
        hidden: (T, D).
        expert_ids: (T, k). An id outside 0..E−1 is skipped.
        expert_weights: (T, k).
        w_up: (E, 2I, D), or (E, I, D) for "relu2". It may be packed, or a group.
        w_down: (E, D, I). It may be packed, or a group.
        activation: "silu" (or "swiglu"), "gelu" and "gelu_tanh" are `glu(g, u)`, with g in the
            first I rows of `w_up`. "gpt_oss" is g · σ(1.702 g) · (u + 1), with g and u in alternate
            rows. "relu2" is relu(u)².
        limit: first clamps g from above and u on both sides. Not for "relu2".
        b_up, b_down: one entry for each row of their weight.
        fp8: multiply in block-scaled E4M3, forward and for the inputs' gradients. The weights are
            plain tensors; their own gradients are not in FP8.
        cache: with `fp8`, keeps the weights quantized between calls. Without it, each pass
            quantizes them.
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        (T, D), in hidden's dtype.
    """
    check_backend(backend)
    check_flag("fp8", fp8)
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
    check_rows("expert_ids", expert_ids.numel())
    width, inner = args.sizes["N"], args.sizes["I"]
    if width != (needed := inner if activation == "relu2" else 2 * inner):
        raise ValueError(
            f"w_up has {width} rows an expert; it needs {needed} for {activation!r}, "
            f"as w_down has I={inner}"
        )
    if fp8 and (up.quantized or down.quantized):
        raise ValueError(
            "fp8 is True, which trains plain weights; it needs w_up and w_down unquantized"
        )
    if cache is not None:
        cache = usable(cache, hidden)
        if not fp8:
            raise ValueError("cache is given; it needs fp8=True, as nothing else is quantized")
    routing = hidden, expert_ids, expert_weights
    activation = "silu" if activation == "swiglu" else activation
    if backend == "reference":
        values = _exact_weights(w_up, up), _exact_weights(w_down, down)
        out = reference.moe_experts(*routing, *values, b_up, b_down, activation, limit, fp8)
        return out.to(hidden.dtype)
    loans, cached = ((), ()) if cache is None else _borrow(cache, w_up, w_down, hidden, backend)
    options = Activation(activation, limit), fp8, cached
    call = Experts(hidden, expert_weights, up, down, b_down, *options)
    inputs = hidden, expert_weights, up.data, down.data, b_up, b_down
    out = op.run_experts(inputs, call, backend, expert_ids, b_up, needs_grad(*inputs))
    for loan in loans:
        loan.extend_to(out)
    return out


def _borrow(
    cache: Float8Cache, w_up: Any, w_down: Any, hidden: Tensor, backend: str
) -> tuple[Sequence[Loan], Sequence[Tensor]]:
    """Both weights' loans and their tensors, or neither's."""
    options = hidden.dtype, SQUARES._replace(power_of_2=True), "moe_experts", backend
    up, down = borrow(cache, w_up, *options), borrow(cache, w_down, *options)
    if up is None or down is None:
        return (), ()
    return (up, down), [x for copy in (*up.copies, *down.copies) for x in copy]


def _rows(args: Arguments, x: Tensor | GroupedTensor) -> tuple[Tensor, Operand]:
    """A tensor with the result's dtype, which takes x's gradient if it needs one, and x."""
    if not isinstance(x, GroupedTensor):
        x = args.main("x", x, "M K")
        return x, Operand(x)
    data, shape = _data("x", x), x.logical_shape
    if not isinstance(x.layout, Rows) or x.layout.transposed:
        raise ValueError(f"x is {x}; it needs to be a tensor, or a group made by from_rows")
    args.sizes["E"] = x.num_tensors
    source = data.new_empty((), dtype=x.dtype).expand(shape) if x.source is None else x.source
    source = args.main("x", source, "M K")
    if x.recipe is None:
        return source, Operand(data.view(shape).to(source.dtype))
    return source, operand_of(x, shape)


def _weights(args: Arguments, name: str, w: Weights, axes: str) -> Operand:
    if isinstance(w, PackedWeight):
        return packed.operand(args, name, w, axes)
    if not isinstance(w, GroupedTensor):
        return Operand(args.main(name, w, axes))
    if isinstance(w.layout, Rows):
        raise ValueError(f"{name} was made by from_rows; it needs shapes that the host knows")
    data, members = _data(name, w), w.layout
    if not members or members != [members[0]] * len(members):
        raise ValueError(f"{name} has members {members}; it needs one or more, all of one shape")
    shape = len(members), *members[0]
    if w.recipe is None:
        return Operand(args.main(name, data.view(shape), axes))
    args.tensor(name, data, None, (torch.uint8,))
    args.shape(name, shape, axes)
    return operand_of(w, shape)


def _data(name: str, group: GroupedTensor) -> Tensor:
    if group.data is None:
        raise ValueError(
            f"{name} has no data; it needs to be made with rowwise=True, and not cleared"
        )
    return group.data


def _exact_rows(x: Tensor | GroupedTensor, source: Tensor) -> Tensor:
    if isinstance(x, Tensor):
        return source
    values = torch.cat([source.new_empty(0, source.shape[1]), *x.dequantize(torch.float64)])
    values = torch.nn.functional.pad(values, (0, 0, 0, len(source) - len(values)))
    return reference.StraightThrough.apply(source, values)


def _exact_weights(w: Weights, operand: Operand) -> Tensor:
    if isinstance(w, PackedWeight):
        return w.dequantize(torch.float64, backend="reference")
    return operand.data if isinstance(w, Tensor) or not w.recipe else torch.stack(w.dequantize())


def _check_sizes(sizes: Tensor, total: int, x: Tensor | GroupedTensor) -> None:
    """Only in eager mode on the CPU: elsewhere, reading them would stall the device."""
    if not sizes.is_cpu or torch.compiler.is_compiling():
        return
    counts = sizes.tolist()
    if min(counts, default=0) < 0 or sum(counts) > total:
        raise ValueError(
            f"group_sizes is {sizes}; it needs counts of at least 0 that sum to at most {total}"
        )
    if isinstance(x, GroupedTensor) and counts != (own := [rows for rows, _ in x.shape]):
        raise ValueError(f"group_sizes is {sizes}; it needs to be {own}, which x was made with")
