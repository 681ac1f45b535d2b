"""Dense and packed attention with ALiBi, which the operations see as a bias of linear size."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixkern.compat.flash_attn.options import Options, Results, as_results
from mixkern.ops.attention import attention, attention_varlen

FLOAT32_QUERIES = 512  # with more, a bias that they share would cost float32 results their digits


def dense(
    options: Options, q: Tensor, k: Tensor, v: Tensor, kv_end: Tensor | None = None, **more: Any
) -> Results:
    Tq, Tk, slopes = q.shape[1], k.shape[1], options.slopes
    more["kv_end"] = kv_end
    if slopes is None or Tq == 0 or Tk == 0:
        return as_results(attention(q, k, v, **options.keywords, **more))

    # How far each key is ahead of the last query. For the query n before that, it is n further.
    last = Tk - 1 if kv_end is None else kv_end[:, None, None] - 1
    ahead = torch.arange(Tq + Tk - 1, device=q.device) - last
    bias = -slopes * ahead.abs()
    if Tq == 1 or (options.right == 0 and (options.half or Tq <= FLOAT32_QUERIES)):
        # The last query's bias is every query's, less a constant.
        out, *lse = as_results(
            attention(q, k, v, bias=bias[:, :, None, :Tk], **options.keywords, **more)
        )
        return out, *(x + slopes * torch.arange(Tq - 1, -1, -1, device=q.device) for x in lse)

    # A stride cannot be negative, so the bias is a view only if the queries run backwards.
    if options.left >= 0:
        bias = bias.masked_fill(ahead < -options.left, -torch.inf)
    if options.right >= 0:
        bias = bias.masked_fill(ahead > options.right, -torch.inf)
    more |= options._replace(left=-1, right=-1).keywords
    out, *lse = as_results(attention(q.flip(1), k, v, bias=bias.unfold(2, Tk, 1), **more))
    return out.flip(1), *(x.flip(2) for x in lse)


class Sequences(NamedTuple):
    offsets: Tensor
    longest: int

    def locate(self, count: int) -> tuple[Tensor, Tensor]:
        """The sequence and position of each of `count` tokens. Padding is one more sequence."""
        tokens = torch.arange(count, device=self.offsets.device)
        sequence = torch.searchsorted(self.offsets[1:].long().contiguous(), tokens, right=True)
        return sequence, tokens - self.offsets[sequence]

    def slots(self, count: int, right_aligned: bool) -> Tensor:
        """Each token's place in a flat (B, longest) batch. Padding gets the place after that."""
        sequence, position = self.locate(count)
        B = self.offsets.shape[0] - 1
        if right_aligned and B:
            position = position + self.longest - self.offsets.diff()[sequence.clamp(max=B - 1)]
        end = B * self.longest
        return (sequence * self.longest + position).clamp(0, end).masked_fill(sequence == B, end)

    def pad(self, x: Tensor, slots: Tensor) -> Tensor:
        B = self.offsets.shape[0] - 1
        batch = x.new_zeros(B * self.longest + 1, *x.shape[1:]).index_copy_(0, slots, x)
        return batch[:-1].view(B, self.longest, *x.shape[1:])


def packed(
    options: Options, rows: Sequences, keys: Sequences, q: Tensor, k: Tensor, v: Tensor, **more: Any
) -> Results:
    if options.slopes is None:
        more |= options.keywords | {"max_seqlen_k": keys.longest}
        return as_results(attention_varlen(q, k, v, rows.offsets, keys.offsets, **more))

    # Only a dense call takes a bias.
    q_slots, k_slots = rows.slots(q.shape[0], True), keys.slots(k.shape[0], True)
    batch = rows.pad(q, q_slots), keys.pad(k, k_slots), keys.pad(v, k_slots)
    out, *lse = dense(options, *batch, kv_start=keys.longest - keys.offsets.diff(), **more)
    lse = [_unpad(x.mT, q_slots, -torch.inf).T.contiguous() for x in lse]
    return _unpad(out, q_slots, 0.0), *lse


def _unpad(batch: Tensor, slots: Tensor, padding: float) -> Tensor:
    spare = batch.new_full((1, *batch.shape[2:]), padding)
    return torch.cat([batch.flatten(0, 1), spare]).index_select(0, slots)
