"""The scan in plain PyTorch, a few chunks of tokens at a time.

Axes: b every row's chunks, t and s tokens of a chunk (s the earlier), g groups, k heads of a group,
p and n.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, einsum

from mixkern._core.autograd import Gradients
from mixkern._core.checks import wide
from mixkern._core.portable import silu_slope, widened
from mixkern._core.sequences import Run, runs_of, state_count
from mixkern.ops.ssd.inputs import Scan

CHUNK = 64
# Narrow layers take several chunks at once, up to this many heads' worth, or dispatching would
# cost more than the arithmetic.
HEADS_AT_ONCE = 64


class _Span(NamedTuple):
    """Tokens of some rows, cut into chunks of one length."""

    where: tuple[slice, slice]
    per_row: int

    def read(self, v: Tensor, dtype: torch.dtype) -> Tensor:
        return v[self.where].to(dtype).unflatten(1, (self.per_row, -1)).flatten(0, 1)

    def write(self, v: Tensor, chunks: Tensor) -> None:
        v[self.where] = chunks.reshape(v[self.where].shape)


class _Chunks(NamedTuple):
    span: _Span
    x: Tensor  # b t g k p
    B: Tensor  # b t g n
    C: Tensor
    delta: Tensor  # b t g k
    logs: Tensor  # b t g k: the log of each token's own decay
    from_start: Tensor  # b t g k: the decay of the entering state, up to and including t
    to_end: Tensor  # b t g k: the decay of token t's input by the chunk's end

    def decays(self) -> Tensor:
        """b g k t s: the decay between two tokens, summed afresh for each s so none cancels."""
        logs = self.logs.permute(0, 2, 3, 1)
        between = logs[..., None].expand(*logs.shape, logs.shape[-1]).tril(-1).cumsum(-2).exp_()
        # Subnormal numbers slow a CPU's matrix products many times over.
        return F.threshold(between, torch.finfo(logs.dtype).tiny, 0.0, inplace=True)

    def advance(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The state that enters each chunk, and the one that leaves a row's last."""
        inputs = self.x * (self.delta * self.to_end)[..., None]
        return self.carry(state, einsum("bsgkp,bsgn->bgkpn", inputs, self.B))

    def carry(self, state: Tensor, added: Tensor, reverse: bool = False) -> tuple[Tensor, Tensor]:
        count, decay = self.span.per_row, self.from_start[:, -1, :, :, None, None]
        entering = torch.empty_like(added)
        for i in reversed(range(count)) if reverse else range(count):
            entering[i::count] = state
            state = torch.addcmul(added[i::count], state, decay[i::count])
        return entering, state

    def output(self, state: Tensor, D: Tensor | None) -> Tensor:
        """y before its gate."""
        weights = self.decays().mul_(einsum("btgn,bsgn->bgts", self.C, self.B)[:, :, None])
        weights = weights.mul_(self.delta.permute(0, 2, 3, 1)[..., None, :]).tril_()
        # Through the product, 0 × NaN would reach earlier tokens: give it to the later ones.
        y = einsum("bgkts,bsgkp->btgkp", weights, self.x.nan_to_num(0.0, 0.0, 0.0))
        y = y + (self.x * 0).cumsum(1)
        y.addcmul_(einsum("btgn,bgkpn->btgkp", self.C, state), self.from_start[..., None])
        return y if D is None else y.addcmul_(self.x, D)


def forward(call: Scan, keep_final: bool) -> tuple[Tensor, Tensor]:
    x, delta, D = call.x, _step_sizes(call)[0], _skip(call)
    y = x.new_zeros(x.shape)
    count = state_count(x, call.cu_seqlens) if keep_final else 0
    final = delta.new_empty(count, *x.shape[2:], call.B.shape[3])
    for run in runs_of(x, call.cu_seqlens, call.seq_idx):
        state = _state(call, run, call.initial, run.initial)
        for span in _spans(x, run):
            chunks = _chunks(call, delta, span)
            entering, state = chunks.advance(state)
            out = chunks.output(entering, D).flatten(2, 3)
            if call.z is not None:
                out = out * F.silu(span.read(call.z, out.dtype))
            span.write(y, out)
        if keep_final and run.final is not None:
            final[run.final] = state.flatten(1, 2)
    return y, final


def step(call: Scan, _: bool) -> tuple[Tensor, Tensor]:
    """y and the new states, for a call with no T axis. It may overwrite the initial states."""
    assert call.initial is not None
    (b, H, P, N), G, dtype = call.initial.shape, call.B.shape[1], wide(call.x.dtype)
    state, x, B, C, A = widened(dtype, call.initial, call.x, call.B, call.C, call.A)
    state, delta = state.contiguous(), _step_sizes(call)[0]
    rows = state.mul_((delta * A).exp_().view(b, H, 1, 1)).view(b * G, H // G * P, N)
    rows.addcmul_((x * delta.unsqueeze(2)).reshape(*rows.shape[:2], 1), B.reshape(b * G, 1, N))
    y = torch.bmm(C.reshape(b * G, 1, N), rows.mT).view(b, H, P)
    if (D := call.D) is not None:
        y.addcmul_(x, D if D.ndim == 2 else D.unsqueeze(1))
    if call.z is not None:
        y.mul_(F.silu(call.z.to(dtype)))
    return y.to(call.x.dtype, copy=True), state  # the caller could not edit a view


def backward(call: Scan, dy: Tensor, dfinal: Tensor | None) -> Gradients:
    x, B, z, (delta, soft, raw), D = call.x, call.B, call.z, _step_sizes(call), _skip(call)
    slope = (delta == soft) * (raw.sigmoid() if call.softplus else 1)
    del soft, raw
    dx, dB, dC, dz, dinitial = (
        None if v is None else v.new_zeros(v.shape) for v in (x, B, call.C, z, call.initial)
    )
    assert dx is not None and dB is not None and dC is not None
    heads = (B.shape[2], x.shape[2] // B.shape[2])
    A = call.A.to(delta.dtype).view(heads)
    ddt, dA, dD = delta.new_zeros(delta.shape), torch.zeros_like(A), delta.new_zeros(x.shape[2:])
    for run in runs_of(x, call.cu_seqlens, call.seq_idx):
        spans, state, states = _spans(x, run), _state(call, run, call.initial, run.initial), []
        for span in spans:
            entering, state = _chunks(call, delta, span).advance(state)
            states.append(entering)
        dstate = _state(call, run, dfinal, run.final)
        for span in reversed(spans):
            chunks, state = _chunks(call, delta, span), states.pop()
            grad = span.read(dy, delta.dtype)
            if z is not None and dz is not None:
                gate = span.read(z, delta.dtype)
                span.write(dz, silu_slope(gate) * grad * chunks.output(state, D).flatten(2, 3))
                grad = grad * F.silu(gate)
            grad = grad.unflatten(2, heads)
            du, dlogs, dB_here, dC_here, dstate = _chunks_backward(chunks, grad, state, dstate)
            dinputs = du * chunks.delta[..., None]
            span.write(dx, dinputs if D is None else dinputs + D * grad)
            span.write(dB, dB_here)
            span.write(dC, dC_here)
            ddelta = ((du * chunks.x).sum(-1) + dlogs * A).flatten(2)
            span.write(ddt, ddelta * span.read(slope, slope.dtype))
            dA += (dlogs * chunks.delta).sum((0, 1))
            dD += (grad * chunks.x).sum((0, 1)).flatten(0, 1)
        if dinitial is not None and run.initial is not None:
            dinitial[run.initial] = dstate.flatten(1, 2)
    dD = dD if call.D is not None and call.D.ndim == 2 else dD.sum(1)
    return dx, ddt, dA.flatten(), dB, dC, dD, dz, ddt.sum((0, 1)), dinitial


def _chunks_backward(
    chunks: _Chunks, dy: Tensor, state: Tensor, dlast: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of δ·x, the log decays, B, C and the state before a row's first chunk."""
    inputs, B, C, decays = chunks.x * chunks.delta[..., None], chunks.B, chunks.C, chunks.decays()
    scores = einsum("btgn,bsgn->bgts", C, B)[:, :, None]
    dscores = (einsum("btgkp,bsgkp->bgkts", dy, inputs) * decays).tril_()
    early, to_end = dy * chunks.from_start[..., None], chunks.to_end[..., None]
    dstate, dfirst = chunks.carry(dlast, einsum("btgkp,btgn->bgkpn", early, C), reverse=True)
    du_state = einsum("bsgn,bgkpn->bsgkp", B, dstate) * to_end
    du = du_state + einsum("bgkts,btgkp->bsgkp", (scores * decays).tril_(), dy)
    shared = dscores.sum(2)
    dB = einsum("bgts,btgn->bsgn", shared, C) + einsum("bsgkp,bgkpn->bsgn", inputs * to_end, dstate)
    dC = einsum("bgts,bsgn->btgn", shared, B) + einsum("btgkp,bgkpn->btgn", early, state)

    # Token r's decay scales every path from an input before r to an output at or after it.
    entering = (einsum("btgn,bgkpn->btgkp", C, state) * early).sum(-1)
    entering[:, -1] += (dstate * state).sum((-2, -1)) * chunks.from_start[:, -1]
    dlogs = entering.flip(1).cumsum(1).flip(1)
    dlogs[:, 1:] += (du_state * inputs).sum(-1)[:, :-1].cumsum(1)
    dlogs[:, 1:] += (dscores * scores).cumsum(-1).tril_(-1).sum(-2).permute(0, 3, 1, 2)[:, :-1]
    return du, dlogs, dB, dC, dfirst


def _spans(x: Tensor, run: Run) -> list[_Span]:
    step = CHUNK * max(1, HEADS_AT_ONCE // max(1, len(x[run.rows]) * x.shape[2]))
    whole = run.stop - (run.stop - run.start) % CHUNK
    cuts = sorted({*range(run.start, whole, step), whole, run.stop})
    return [_Span((run.rows, slice(a, b)), max(1, (b - a) // CHUNK)) for a, b in pairwise(cuts)]


def _chunks(call: Scan, delta: Tensor, span: _Span) -> _Chunks:
    heads = (call.B.shape[2], call.x.shape[2] // call.B.shape[2])
    x, B, C = (span.read(v, delta.dtype) for v in (call.x, call.B, call.C))
    delta = span.read(delta, delta.dtype).unflatten(2, heads)
    logs = delta * call.A.to(delta.dtype).view(heads)
    later = F.pad(logs[:, 1:], (0, 0, 0, 0, 0, 1)).flip(1).cumsum(1).flip(1)
    return _Chunks(
        span, x.unflatten(2, heads), B, C, delta, logs, logs.cumsum(1).exp(), later.exp()
    )


def _state(call: Scan, run: Run, states: Tensor | None, rows: slice | None) -> Tensor:
    """b g k p n: these rows of `states`, or zeros."""
    (b, _, H, P), (G, N), dtype = call.x[run.rows].shape, call.B.shape[2:], wide(call.x.dtype)
    if states is None or rows is None:
        return call.x.new_zeros(b, G, H // G, P, N, dtype=dtype)
    return states[rows].to(dtype).unflatten(1, (G, H // G))


def _step_sizes(call: Scan) -> tuple[Tensor, Tensor, Tensor]:
    """δ, δ before its clamp, and that before its softplus."""
    dt, bias = widened(wide(call.x.dtype), call.dt, call.dt_bias)
    raw = dt if bias is None else dt + bias
    soft = F.softplus(raw, threshold=50) if call.softplus else raw
    return soft.clamp(call.low, call.high), soft, raw


def _skip(call: Scan) -> Tensor | None:
    """g k p"""
    if call.D is None:
        return None
    D, G = call.D.to(wide(call.x.dtype)), call.B.shape[2]
    return (D if D.ndim == 2 else D[:, None]).unflatten(0, (G, len(D) // G))
