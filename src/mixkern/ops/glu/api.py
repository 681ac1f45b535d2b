"""The gated linear unit."""

from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import GATES, Arguments, check_choice
from mixkern._core.replay import replayed
from mixkern.ops.glu import op, reference
from mixkern.ops.glu.inputs import Glu


@replayed
def glu(
    gate: Tensor,
    up: Tensor,
    *,
    activation: str = "silu",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """activation(gate) · up, or with `weight` the linear projection of that.

    Args:
        gate, up: (..., width).
        activation: "silu", "gelu", or "gelu_tanh" for GELU's approximation by tanh.
        weight: (N, width), which makes the result (..., N). It is a main input, so autocast casts
            it. The projection's input is then not kept for the backward pass.
        bias: (N,), only with `weight`.
    """
    check_backend(backend)
    check_choice("activation", activation, GATES)
    args = Arguments()
    gate = args.rows("gate", gate)
    up = args.like("up", up, gate)
    if weight is not None:
        weight = args.main("weight", weight, "N width")
        args.small("bias", bias, "N")
    elif bias is not None:
        raise ValueError("bias is given without weight; it needs the projection's weight too")
    if backend == "reference":
        return reference.glu(gate, up, activation, weight, bias).to(gate.dtype)
    call = Glu(gate, up, weight, bias, activation)
    return op.gated(call.inputs, call, backend)
