"""The torch backend: a block of queries at a time, against only the keys that it can see."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mixkern._core.checks import wide
from mixkern._core.masks import FAR
from mixkern.ops.attention import portable_fused
from mixkern.ops.attention.inputs import Rule
from mixkern.ops.attention.portable_dropout import Words

# Logits in a block: few enough for a CPU's cache, and enough to hide a GPU's launches.
CPU_LOGITS = 2**21
GPU_LOGITS = 2**26
MIN_ROWS, MAX_ROWS = 16, 256


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    rule: Rule,
    words: Words | None = None,
) -> tuple[Tensor, Tensor]:
    if bias is None and words is None and (fused := portable_fused.forward(q, k, v, sinks, rule)):
        return fused
    B, Tq, Hq, _ = q.shape
    blocks = Blocks(q, k, v, sinks, bias, rule, words)
    out = q.new_zeros(B, Tq, Hq, v.shape[3])
    lse = blocks.sink[..., 0].expand(B, Hq, Tq).clone(memory_format=torch.contiguous_format)
    for rows, keys in blocks:
        scores = blocks.scores(blocks.grouped(q[:, rows]), keys)
        weights, total, lse[:, :, rows], _ = blocks.softmax(scores, rows, keys)
        if (factors := blocks.dropout(rows, keys)) is not None:
            weights *= factors
        mixed = blocks.by_kv_head(weights) @ blocks.values(keys)
        out[:, rows] = blocks.by_head(mixed).div_(total).transpose(1, 2)
    return out, lse


def backward(
    dout: Tensor,
    dlse: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    rule: Rule,
    bias_grad: bool,
    words: Words | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gradients of q, k, v, sinks and bias. The last two are empty unless given and wanted."""
    plain = q.is_cpu and sinks is None and bias is None and words is None and not dlse.any()
    if plain and (fused := portable_fused.backward(dout, out, lse, q, k, v, rule)):
        return fused[0], fused[1], fused[2], q.new_empty(0), q.new_empty(0)
    B, Tq, Hq, _ = q.shape
    blocks = Blocks(q, k, v, sinks, bias, rule, words)
    dtype = wide(q.dtype)
    dq = q.new_zeros(q.shape)
    dk, dv = (x.new_zeros(B, x.shape[2], blocks.Tk, x.shape[3], dtype=dtype) for x in (k, v))
    dbias = q.new_zeros(bias.shape if bias is not None and bias_grad else 0, dtype=dtype)
    # Each row's share of its sink's gradient. A row without keys has the sink for its lse.
    d_sink = dlse.new_zeros(B, Hq, Tq, 1).add_(dlse[..., None])

    for rows, keys in blocks:
        queries, d_mixed = blocks.grouped(q[:, rows]), blocks.grouped(dout[:, rows])
        scores = blocks.scores(queries, keys)
        slope = (scores / rule.softcap).square_().neg_().add_(1) if rule.softcap else None
        weights, total, lse, blind = blocks.softmax(scores, rows, keys)
        weights /= total
        # A row that sees no key may hold NaN, which its weights of 0 would keep.
        queries, d_mixed = (x.masked_fill(blocks.by_kv_head(blind), 0) for x in (queries, d_mixed))
        factors = blocks.dropout(rows, keys)
        kept = weights if factors is None else factors.mul_(weights)
        dv[:, :, keys] += blocks.by_kv_head(kept).mT @ d_mixed

        d_logits = blocks.by_head(d_mixed @ blocks.values(keys).mT).mul_(kept)
        shift = dlse[:, :, rows, None] - d_logits.sum(-1, keepdim=True)
        d_logits.addcmul_(weights, shift.masked_fill(blind, 0))
        d_sink[:, :, rows] = shift * (blocks.sink - lse[..., None]).nan_to_num(0).exp()
        if bias_grad:
            blocks.add_to_bias(dbias, rows, keys, d_logits)
        if slope is not None:
            d_logits *= slope.masked_fill_(blind, 0)

        d_scores = blocks.by_kv_head(d_logits)
        dq[:, rows] = blocks.by_head(d_scores @ blocks.keys(keys)).mul_(rule.scale).transpose(1, 2)
        dk[:, :, keys].add_(d_scores.mT @ queries, alpha=rule.scale)

    dk, dv = blocks.like_input(dk, k), blocks.like_input(dv, v)
    if sinks is None:
        dsinks = q.new_empty(0)
    else:
        dsinks = d_sink.sum((0, 2, 3)).masked_fill(sinks.isneginf(), 0).to(sinks.dtype)
    return dq, dk, dv, dsinks, dbias.to(q.dtype if bias is None else bias.dtype)


class Blocks:
    """One call's blocks, as slices of queries and keys, and the arithmetic of one block."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        bias: Tensor | None,
        rule: Rule,
        words: Words | None,
    ) -> None:
        (self.B, self.Tq, self.Hq, _), (_, Tk, self.Hkv, _) = q.shape, k.shape
        self.bias, self.rule, self.dtype, self.device = bias, rule, wide(q.dtype), q.device
        sinks = q.new_full((self.Hq,), -torch.inf) if sinks is None else sinks
        self.sink = sinks.to(self.dtype)[:, None, None]

        self.start, self.end = _Bound(rule.kv_start, 0, Tk), _Bound(rule.kv_end, 0, Tk)
        if rule.q_offset is None:
            self.offset = _Bound(self.end.value - self.Tq, -self.Tq, Tk - self.Tq)
        else:
            self.offset = _Bound(rule.q_offset, -FAR, FAR)

        # Batch rows at distant positions would each pay for all the keys between their windows.
        self.Tk, self.places = Tk, None
        if rule.left + rule.right < min(self.offset.most - self.offset.least, Tk):
            self.places = self._align_windows()
            batch = self._arange(slice(0, self.B))[:, None]
            k, v = k[batch, self.places], v[batch, self.places]
            if words is not None:
                words = words._replace(keys=words.keys[self.places[:, None, None]])
        self.words = words

        span = self._keys_seen(0, self.Tq)
        self.first_key = span.start
        self.k, self.v = (x[:, span].transpose(1, 2).contiguous().to(self.dtype) for x in (k, v))
        if self.start.most > span.start or self.end.least < span.stop:
            absent = self._absent(self._arange(span)[:, None])  # a weight of 0 would keep a NaN
            self.k, self.v = self.k.masked_fill(absent, 0), self.v.masked_fill(absent, 0)

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        spread = self.offset.most - self.offset.least
        width = min(self.k.shape[2], self.rule.left + self.rule.right + spread + MAX_ROWS)
        row_logits = self.B * self.Hq * width
        if row_logits == 0:
            return
        budget = CPU_LOGITS if self.device.type == "cpu" else GPU_LOGITS
        height = min(max(budget // row_logits, MIN_ROWS), MAX_ROWS)
        for first in range(0, self.Tq, height):
            stop = min(first + height, self.Tq)
            keys = self._keys_seen(first, stop)
            if keys.start < keys.stop:
                yield slice(first, stop), keys

    def keys(self, keys: slice) -> Tensor:
        return self.k[:, :, keys.start - self.first_key : keys.stop - self.first_key]

    def values(self, keys: slice) -> Tensor:
        return self.v[:, :, keys.start - self.first_key : keys.stop - self.first_key]

    def grouped(self, x: Tensor) -> Tensor:
        """(B, rows, Hq, n) as the rows of one matrix per KV head."""
        return self.by_kv_head(x.transpose(1, 2).to(self.dtype))

    def by_kv_head(self, x: Tensor) -> Tensor:
        return x.reshape(self.B, self.Hkv, -1, x.shape[3])

    def by_head(self, x: Tensor) -> Tensor:
        return x.view(self.B, self.Hq, -1, x.shape[3])

    def scores(self, queries: Tensor, keys: slice) -> Tensor:
        """Scaled and capped products, (B, Hq, rows, keys)."""
        scale, softcap = self.rule.scale, self.rule.softcap
        scores = self.by_head((queries * (scale / (softcap or 1))) @ self.keys(keys).mT)
        return scores.tanh_().mul_(softcap) if softcap else scores

    def softmax(self, scores: Tensor, rows: slice, keys: slice) -> tuple[Tensor, ...]:
        """Overwrites `scores` with weights.

        Returns them, what to divide them by, the lse, and which rows see no key.
        """
        if self.bias is not None:
            bias = self._bias(self.bias, rows, keys)
            scores.add_(bias).masked_fill_(bias.isneginf(), -torch.inf)  # the sum would keep a NaN
        self._hide(scores, rows, keys)
        best = scores.amax(-1, keepdim=True)
        peak = torch.maximum(best, self.sink)
        weights = scores.sub_(peak.masked_fill(peak.isneginf(), 0)).exp_()
        # Where the peak is infinite the row is all sink, and its total is 1.
        total = weights.sum(-1, keepdim=True) + (self.sink - peak).nan_to_num(0).exp()
        return weights, total, (peak + total.log())[..., 0], best.isneginf()

    def dropout(self, rows: slice, keys: slice) -> Tensor | None:
        return None if self.words is None else self.words.cut(rows, keys).factors(self.dtype)

    def add_to_bias(self, dbias: Tensor, rows: slice, keys: slice, d_logits: Tensor) -> None:
        if self.places is None or dbias.shape[3] == 1:
            part = _part(dbias, rows, keys)
            part += d_logits.sum_to_size(part.shape)
            return
        part, places = _part(dbias, rows, slice(None)), self.places[:, None, None, keys]
        d_logits = d_logits.sum_to_size(self.B, *part.shape[1:3], places.shape[3])
        if len(part) == 1:  # the batch rows' keys, side by side
            d_logits, places = (x.movedim(0, 2).flatten(2)[None] for x in (d_logits, places))
        part.scatter_add_(3, places.expand_as(d_logits), d_logits)

    def like_input(self, dx: Tensor, x: Tensor) -> Tensor:
        """The gradient of k or v, from its sums at the blocks' keys: (B, Hkv, Tk, n)."""
        dx = dx.transpose(1, 2)
        if self.places is not None:
            dx = dx.new_zeros(x.shape).scatter_add_(
                1, self.places[..., None, None].expand_as(dx), dx
            )
        return x.new_empty(x.shape).copy_(dx)

    def _align_windows(self) -> Tensor:
        """Number each batch row's keys from its first query's window. Returns where they were."""
        left, last = self.rule.left, self.Tk - 1
        first, self.Tk = torch.as_tensor(self.offset.value - left), self.Tq + left + self.rule.right
        self.start, self.end = (_Bound(x.value - first, 0, self.Tk) for x in (self.start, self.end))
        self.offset = _Bound(left, left, left)
        return (first.view(-1, 1) + self._arange(slice(0, self.Tk))).clamp_(0, last)

    def _bias(self, bias: Tensor, rows: slice, keys: slice) -> Tensor:
        if self.places is None or bias.shape[3] == 1:
            return _part(bias, rows, keys)
        part = _part(bias, rows, slice(None)).expand(self.B, -1, -1, -1)
        return part.gather(3, self.places[:, None, None, keys].expand(*part.shape[:3], -1))

    def _keys_seen(self, first: int, stop: int) -> slice:
        """The keys that some query in first..stop may see."""
        low = max(self.start.least, self.offset.least + first - self.rule.left)
        high = min(self.end.most, self.offset.most + stop + self.rule.right)
        return slice(low, high) if low < high else slice(0, 0)

    def _hide(self, scores: Tensor, rows: slice, keys: slice) -> None:
        """Set hidden keys to −inf. Every row sees low..high, so only the edges need a look."""
        left, right = self.rule.left, self.rule.right
        low = max(self.start.most, self.offset.most + rows.stop - 1 - left, keys.start)
        high = min(self.end.least, self.offset.least + rows.start + 1 + right, keys.stop)
        edges = [slice(keys.start, low), slice(high, keys.stop)] if low < high else [keys]
        for edge in edges:
            if edge.start < edge.stop:
                j = self._arange(edge)
                ahead = j - (self._arange(rows)[:, None] + self.offset.value)
                hidden = (ahead < -left) | (ahead > right) | self._absent(j)
                part = scores[..., edge.start - keys.start : edge.stop - keys.start]
                part.masked_fill_(hidden, -torch.inf)

    def _absent(self, j: Tensor) -> Tensor:
        return (j < self.start.value) | (j >= self.end.value)

    def _arange(self, span: slice) -> Tensor:
        return torch.arange(span.start, span.stop, device=self.device)


class _Bound:
    """An int or one per batch row, clipped, with as tight a range as the host knows for free."""

    def __init__(self, value: int | Tensor, least: int, most: int) -> None:
        if isinstance(value, Tensor):
            value = value.long().clamp(least, most).view(-1, 1, 1, 1)
            if value.is_cpu and value.numel():
                least, most = int(value.min()), int(value.max())
        else:
            least = most = value
        self.value, self.least, self.most = value, least, most


def _part(bias: Tensor, rows: slice, keys: slice) -> Tensor:
    """A block of a tensor that may broadcast along queries or keys."""
    whole = slice(None)
    return bias[:, :, rows if bias.shape[2] > 1 else whole, keys if bias.shape[3] > 1 else whole]
