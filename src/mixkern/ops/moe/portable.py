"""The torch backend: each step a group at a time. It reads the sizes on the host.

Quantized weights are decoded one expert at a time, and only for experts that have rows.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from mixkern._core.checks import wide
from mixkern._core.portable import activated, through_activation
from mixkern.ops.moe.inputs import GPT_OSS_SLOPE, Activation, Gather, Routes, gathered
from mixkern.ops.quant.operands import Operand, member
from mixkern.ops.quant.portable_operands import expand


def matmul(
    x: Operand, w: Operand, sizes: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Each group's x · wᵀ + bias, and zeros past the last group."""
    out = x.data.new_zeros(len(x.data), w.data.shape[1], dtype=dtype)
    for rows, product in _products(x, None, w, sizes, bias, dtype):
        out[rows] = product
    return out


def activated_matmul(
    x: Operand,
    tokens: Tensor | None,
    w: Operand,
    sizes: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    activation: Activation,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    """The activation of `matmul` on x[tokens], and with `keep` that activation's input.

    There an infinity stands for a clamped value: once rounded, one near the limit would not tell.
    """
    M, N = len(x.data if tokens is None else tokens), w.data.shape[1]
    out = x.data.new_zeros(M, N // 2 if activation.gated else N, dtype=dtype)
    kept = out.new_zeros(M, N) if keep else None
    for rows, product in _products(x, tokens, w, sizes, bias, dtype):
        if activation.limit is not None:
            product.masked_fill_(product > activation.limit, torch.inf)
            up = _gate_and_up(product, activation)[1]
            up.masked_fill_(up < -activation.limit, -torch.inf)
        out[rows] = activate(product, activation)
        if kept is not None:
            kept[rows] = product
    return out, kept


def input_gradient(dout: Tensor, w: Operand, sizes: Tensor, tokens: Tensor | None = None) -> Tensor:
    """Each group's dout[tokens] · w."""
    dout = gathered(dout, tokens)
    out = dout.new_zeros(len(dout), w.columns)
    for e, rows in _groups(sizes, len(dout)):
        weight = _member(w, e, dout.dtype)
        out[rows] = dout[rows].to(weight.dtype) @ weight
    return out


def weight_gradient(
    dout: Tensor, x: Tensor, sizes: Tensor, tokens: Gather = (None, None)
) -> Tensor:
    """Each group's doutᵀ · x. One of the two may have tokens that pick its rows."""
    dout, x = map(gathered, (dout, x), tokens)
    out = x.new_zeros(len(sizes), dout.shape[1], x.shape[1])
    for e, rows in _groups(sizes, len(x)):
        torch.mm(dout[rows].T, x[rows], out=out[e])
    return out


def bias_gradient(dout: Tensor, sizes: Tensor, weights: Tensor | None = None) -> Tensor:
    """The sum of each group's rows, each times its weight."""
    out = dout.new_zeros(len(sizes), dout.shape[1], dtype=wide(dout.dtype))
    for e, rows in _groups(sizes, len(dout)):
        part = dout[rows].to(out.dtype)
        out[e] = (part if weights is None else part * weights[rows, None]).sum(0)
    return out


def activation_gradient(
    dinner: Tensor,
    kept: Tensor,
    weights: Tensor,
    dout: Tensor,
    bias: Tensor | None,
    sizes: Tensor,
    activation: Activation,
) -> tuple[Tensor, Tensor]:
    """The gradients of `kept` and of the rows' weights, from unweighted dinner and dout.

    Overwrites dinner with the weighted activation. `bias` is that of the down projection.
    """
    dkept, dweights = torch.zeros_like(kept), torch.zeros_like(weights)
    for e, rows in _groups(sizes, len(kept)):
        x, weight = kept[rows].to(weights.dtype), weights[rows, None]
        inner = activate(x, activation)
        dweights[rows] = (inner * dinner[rows]).sum(1)
        if bias is not None:
            dweights[rows] += dout[rows].to(x.dtype) @ bias[e].to(x.dtype)
        dkept[rows] = _activation_gradient(x, weight * dinner[rows], activation)
        dinner[rows] = weight * inner
    return dkept, dweights


def route(expert_ids: Tensor, experts: int) -> Routes:
    ids = expert_ids.flatten().long()
    skipped = (ids < 0) | (ids >= experts)
    ids = ids.masked_fill(skipped, experts)
    slots = ids.argsort(stable=True)
    rows = slots.argsort().masked_fill_(skipped, -1).view(expert_ids.shape)
    sizes = ids.bincount(minlength=experts + 1)[:experts]
    return Routes(sizes.int(), (slots // max(rows.shape[1], 1)).int(), slots.int(), rows.int())


def combine(y: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    """Each token's weighted sum of its rows of y."""
    out = y.new_zeros(len(rows), y.shape[1], dtype=wide(y.dtype))
    for choice, row in enumerate(rows.T):
        part = y[row.clamp(min=0)].to(out.dtype)
        if weights is not None:
            part *= weights[:, choice, None]
        out += part.masked_fill_(row[:, None] < 0, 0)
    return out.to(y.dtype)


def decode_rows(x: Operand, sizes: Tensor, dtype: torch.dtype) -> Tensor:
    """Quantized rows' values. Those past the last group are left unwritten."""
    out, top = x.data.new_empty(len(x.data), x.columns, dtype=dtype), 0
    for e, rows in _groups(sizes, len(out)):
        down = rows.stop - rows.start
        down = (down + 127) // 128 if x.format.scaling == "square" else down
        scales = None if x.scales is None else x.scales[top : top + down]
        factors = None if x.factors is None else x.factors[e]
        out[rows] = expand(Operand(x.data[rows], scales, factors, x.format), dtype)
        top += down
    return out


def _groups(sizes: Tensor, total: int) -> Iterator[tuple[int, slice]]:
    """The groups that have rows. As in the kernels, sizes are cut down to what fits."""
    start = 0
    for e, size in enumerate(sizes.tolist()):
        stop = min(start + max(size, 0), total)
        if stop > start:
            yield e, slice(start, stop)
        start = stop


def _products(
    x: Operand,
    tokens: Tensor | None,
    w: Operand,
    sizes: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Iterator[tuple[slice, Tensor]]:
    """Unrounded, so that a bias or an activation sees what the kernels' do."""
    exact = wide(dtype)
    values = decode_rows(x, sizes, exact) if x.quantized else x.data
    for e, rows in _groups(sizes, len(values if tokens is None else tokens)):
        part = values[rows if tokens is None else tokens[rows]]
        product = part.to(exact) @ _member(w, e, dtype).to(exact).T
        yield rows, product if bias is None else product.add_(bias[e])


def _member(w: Operand, e: int, dtype: torch.dtype) -> Tensor:
    return expand(member(w, e), wide(dtype)) if w.quantized else w.data[e]


def _gate_and_up(x: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    if activation.name == "gpt_oss":
        return x[:, ::2], x[:, 1::2]
    return x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]


def _factors(x: Tensor, activation: Activation) -> tuple[Tensor, Tensor, str]:
    """gate, up and a name, such that the activation is `activated(gate, name)` · up."""
    gate, up = _gate_and_up(x, activation)
    if (limit := activation.limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation.name == "gpt_oss":
        return gate * GPT_OSS_SLOPE, (up + 1) / GPT_OSS_SLOPE, "silu"
    return gate, up, activation.name


def activate(x: Tensor, activation: Activation) -> Tensor:
    if not activation.gated:
        return x.relu().square()
    gate, up, name = _factors(x, activation)
    return activated(gate, name) * up


def _activation_gradient(x: Tensor, dout: Tensor, activation: Activation) -> Tensor:
    if not activation.gated:
        return 2 * x.relu() * dout
    gate, up, name = _factors(x, activation)
    slope, dx = GPT_OSS_SLOPE if activation.name == "gpt_oss" else 1.0, torch.empty_like(x)
    dgate, dup = _gate_and_up(dx, activation)
    dgate.copy_(through_activation(dout * up, gate, name) * slope)
    dup.copy_(dout * activated(gate, name) / slope)
    return dx if activation.limit is None else dx.masked_fill_(x.isinf(), 0)
