"""The delta rule in plain PyTorch, a few chunks of tokens at a time.

In a chunk that the state S enters, with e the decay of S up to each token, f that of each token to
the chunk's end, and QK and KK the decayed products of two tokens:

    U = (I + beta·KK below its diagonal)⁻¹ beta·(V − eK S)        what each token writes
    O = eQ S + QK U        S ← e[-1]·S + fKᵀ U

Tensors are (chunks, rows × heads, tokens, channels).
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.autograd import Gradients
from mixkern._core.checks import wide
from mixkern._core.portable import widened
from mixkern._core.sequences import Run, runs_of, state_count
from mixkern.ops.delta_rule.decays import ByChannel, ByHead, after, before, decay, onward, up_to
from mixkern.ops.delta_rule.inputs import NORM_EPS, Rule

CHUNK = 32
# Narrow layers take several chunks at once, up to this many heads' worth, or dispatching would
# cost more than the arithmetic.
HEADS_AT_ONCE = 64


class _Span(NamedTuple):
    """Tokens of some rows, cut into chunks of one length. Zeros fill the last: they do nothing."""

    rows: slice
    start: int
    stop: int
    chunk: int

    def take(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """(rows, tokens, heads, channels)"""
        x = x[self.rows, self.start : self.stop].to(dtype)
        return x if x.ndim == 4 else x[..., None]

    def cut(self, x: Tensor) -> Tensor:
        """What `take` gives, as a view (chunks, rows, heads, tokens, channels)."""
        if missing := -x.shape[1] % self.chunk:
            x = F.pad(x, (0, 0, 0, 0, 0, missing))
        return x.unflatten(1, (-1, self.chunk)).permute(1, 0, 3, 2, 4)

    def read(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.cut(self.take(x, dtype)).contiguous().flatten(1, 2)

    def join(self, chunks: Tensor, heads: int) -> Tensor:
        """The inverse of `read`, in the shape that `take` gives."""
        x = chunks.unflatten(1, (-1, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)
        return x[:, : self.stop - self.start]

    def write(self, x: Tensor, values: Tensor) -> None:
        x[self.rows, self.start : self.stop] = values if x.ndim == 4 else values[..., 0]


class _Chunks:
    """All that a span's tokens give without the state."""

    def __init__(self, call: Rule, span: _Span) -> None:
        dtype, heads = wide(call.v.dtype), call.v.shape[2]
        self.v, g, self.beta = (span.read(x, dtype) for x in (call.v, call.g, call.beta))
        q, k = _queries_and_keys(call, span.take(call.q, dtype), span.take(call.k, dtype))
        qk = _for_value_heads(torch.stack([span.cut(q), span.cut(k)], 3), heads, 2).flatten(1, 2)
        self.pairs = ByHead(qk, g) if g.shape[-1] == 1 else ByChannel(qk, g)
        self.QK, self.KK = self.pairs.products[:, :, 0], self.pairs.products[:, :, 1]
        self.e, self.f = decay(up_to(g)), decay(after(g))
        self.whole = self.e[:, :, -1, :, None]
        self.eQK, self.fK = qk * self.e[:, :, None], qk[:, :, 1] * self.f
        self.system = (self.KK * self.beta).nan_to_num_(0.0, 0.0, 0.0)

    def advance(self, state: Tensor, entering: Tensor | None = None) -> Tensor:
        """Take `state` through the chunks in place. Returns o, and fills `entering` if given."""
        o = torch.empty_like(self.v)
        for i, (v, eQK) in enumerate(zip(self.v, self.eQK.flatten(2, 3), strict=True)):
            if entering is not None:
                entering[i] = state
            read, known = (eQK @ state).chunk(2, 1)
            wanted = (v - known).mul_(self.beta[i])
            # Through the products, 0 × NaN would reach earlier tokens: give it to the later ones.
            spoilt = up_to(wanted * 0)
            U = _solve(self.system[i], wanted.nan_to_num_(0.0, 0.0, 0.0))
            torch.add(read, spoilt, out=o[i]).baddbmm_(self.QK[i], U)
            state.mul_(self.whole[i]).baddbmm_(self.fK[i].mT, U.add_(spoilt))
        return o

    def backward(self, do: Tensor, entering: Tensor, dstate: Tensor) -> tuple[Tensor, ...]:
        """The gradients of q and k as a pair, v, g and beta. Takes `dstate` back in place."""
        eQK, leaving, Z = self.eQK, torch.empty_like(entering), self.QK.mT @ do
        dread = torch.stack([do, do], 2)  # of eQ S and eK S
        for i in reversed(range(len(do))):
            leaving[i] = dstate
            _solve(self.system[i].mT, Z[i].baddbmm_(self.fK[i], dstate), upper=True)
            torch.mul(Z[i], -self.beta[i], out=dread[i, :, 1])
            dstate.mul_(self.whole[i]).baddbmm_(eQK[i].flatten(1, 2).mT, dread[i].flatten(1, 2))
        error = self.v - eQK[:, :, 1] @ entering
        U = _solve(self.system, error * self.beta)
        dbelow = (Z @ U.mT).neg_().tril_(-1)
        dbeta = (Z * error).sum(-1, keepdim=True) + (dbelow * self.KK).sum(-1, keepdim=True)
        dqk, dg = self.pairs.backward(torch.stack([(do @ U.mT).tril_(), dbelow * self.beta], 2))
        deQK, dfK = (dread.flatten(2, 3) @ entering.mT).view(eQK.shape), U @ leaving.mT
        dqk.addcmul_(deQK, self.e[:, :, None])[:, :, 1].addcmul_(dfK, self.f)

        # A token's gate scales every path from before it to an output at or after it.
        from_start = deQK.mul_(eQK).sum(2)
        from_start[:, :, -1] += (leaving.mul_(entering).sum(-1, keepdim=True) * self.whole)[..., 0]
        dg += onward(from_start.sum_to_size(dg.shape))
        dg += before(dfK.mul_(self.fK).sum_to_size(dg.shape))
        return dqk, -dread[:, :, 1], dg, dbeta


def forward(call: Rule, keep_final: bool) -> tuple[Tensor, Tensor]:
    v, (H, V), K = call.v, call.v.shape[2:], call.k.shape[3]
    o = v.new_zeros(v.shape)
    count = state_count(v, call.cu_seqlens) if keep_final else 0
    final = v.new_empty(count, H, K, V, dtype=wide(v.dtype))
    for run in runs_of(v, call.cu_seqlens, call.seq_idx):
        kept = final[run.final] if keep_final and run.final is not None else None
        state = _state(call, run, call.initial, run.initial, kept)
        if run.stop - run.start == 1:
            token = run.rows, run.start
            o[token] = _one_token(call, state, *(x[token] for x in call[:5]))
            continue
        for span in _spans(call, run):
            span.write(o, span.join(_Chunks(call, span).advance(state.flatten(0, 1)), H))
    return o, final


def backward(call: Rule, do: Tensor, dfinal: Tensor | None) -> Gradients:
    dq, dk, *others = (x.new_zeros(x.shape) for x in call[:5])
    dinitial = None if call.initial is None else call.initial.new_zeros(call.initial.shape)
    H, dtype = call.v.shape[2], wide(call.v.dtype)
    for run in runs_of(call.v, call.cu_seqlens, call.seq_idx):
        spans, states = _spans(call, run), []
        state = _state(call, run, call.initial, run.initial).flatten(0, 1)
        for span in spans:
            chunks = _Chunks(call, span)
            states.append(state.new_empty(len(chunks.v), *state.shape))
            chunks.advance(state, states[-1])
        dstate = _state(call, run, dfinal, run.final)
        for span in reversed(spans):
            given = span.read(do, dtype), states.pop(), dstate.flatten(0, 1)
            dqk, *found = _Chunks(call, span).backward(*given)
            for gradient, values in zip(others, found, strict=True):
                span.write(gradient, span.join(values, H))
            for i, (x, dx, scale) in enumerate([(call.q, dq, call.scale), (call.k, dk, 1.0)]):
                summed = span.join(dqk[:, :, i], H).unflatten(2, (x.shape[2], -1)).sum(3) * scale
                span.write(
                    dx, _unit_back(span.take(x, dtype), summed) if call.normalize else summed
                )
        if dinitial is not None and run.initial is not None:
            dinitial[run.initial] = dstate
    return dq, dk, *others, dinitial


def step(call: Rule, _: bool) -> tuple[Tensor, Tensor]:
    """o and the new states, for a call with no T axis. It may overwrite the initial states."""
    state = widened(wide(call.v.dtype), call.initial)[0].contiguous()
    o = _one_token(call, state, *call[:5])
    return o.to(call.v.dtype, copy=True), state  # the caller could not edit a view


def _one_token(call: Rule, state: Tensor, *token: Tensor) -> Tensor:
    """Update `state` in place and return o, from a q, k, v, g and beta without a T axis."""
    (q, k, v, g, beta), (b, H, K, V) = widened(state.dtype, *token), state.shape
    qk = torch.stack([q, k], 2)
    qk = qk.mul_(_inverse_norm(qk)) if call.normalize else qk
    q, k = _for_value_heads(qk, H, 1).reshape(b * H, 2, K).chunk(2, 1)
    state = state.view(b * H, K, V).mul_(decay(g).reshape(b * H, K if g.ndim == 3 else 1, 1))
    error = v.reshape(b * H, 1, V) - torch.bmm(k, state)
    state.addcmul_(k.mT, error.mul_(beta.reshape(b * H, 1, 1)))
    return torch.bmm(q * call.scale, state).view(b, H, V)


def _solve(system: Tensor, x: Tensor, upper: bool = False) -> Tensor:
    """In place. On nearly parallel keys, a product with the inverse loses digits."""
    return torch.linalg.solve_triangular(system, x, upper=upper, unitriangular=True, out=x)


def _queries_and_keys(call: Rule, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    if call.normalize:
        return q * _inverse_norm(q).mul_(call.scale), k * _inverse_norm(k)
    return q * call.scale, k


def _inverse_norm(x: Tensor) -> Tensor:
    return (x * x).sum(-1, keepdim=True).add_(NORM_EPS).rsqrt_()


def _unit_back(x: Tensor, dunit: Tensor) -> Tensor:
    """The gradient of x, from that of x over its norm."""
    factor = _inverse_norm(x)
    unit = x * factor
    return (dunit - unit * (dunit * unit).sum(-1, keepdim=True)) * factor


def _for_value_heads(x: Tensor, heads: int, axis: int) -> Tensor:
    return x if x.shape[axis] == heads else x.repeat_interleave(heads // x.shape[axis], axis)


def _spans(call: Rule, run: Run) -> list[_Span]:
    v = call.v[run.rows]
    if v.numel() == 0 or call.k.numel() == 0:
        return []
    length = CHUNK * max(1, HEADS_AT_ONCE // (len(v) * v.shape[2]))
    return [
        _Span(run.rows, start, stop, min(CHUNK, 1 << (stop - start - 1).bit_length()))
        for start, stop in pairwise([*range(run.start, run.stop, length), run.stop])
    ]


def _state(
    call: Rule, run: Run, states: Tensor | None, rows: slice | None, out: Tensor | None = None
) -> Tensor:
    """A copy of these rows of `states`, or zeros."""
    if out is None:
        (b, _, H, V), K = call.v[run.rows].shape, call.k.shape[3]
        out = call.v.new_empty(b, H, K, V, dtype=wide(call.v.dtype))
    return out.zero_() if states is None or rows is None else out.copy_(states[rows])
