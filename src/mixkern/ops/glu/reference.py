"""The gate's definition, in float64."""

import math

from torch import Tensor


def glu(
    gate: Tensor, up: Tensor, activation: str, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    x = gate.double()
    if activation == "silu":
        share = x.sigmoid()
    elif activation == "gelu":
        share = (1 + (x / math.sqrt(2)).erf()) / 2
    else:
        share = (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2
    out = x * share * up.double()
    if weight is not None:
        out = out @ weight.double().T
    return out if bias is None else out + bias.double()
