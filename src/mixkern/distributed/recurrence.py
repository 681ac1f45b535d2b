"""Passing a state along the pieces of a row, for the scan, the convolution and the delta rule.

All are linear in their state. So each piece is first summarised, as the state that it leaves if
nothing enters it. From all the summaries, a rank works out what enters its own pieces.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.checks import Arguments, check_flag, check_offsets, wide
from mixkern._core.pools import check_states, from_pool
from mixkern._core.sequences import check_length, check_packing
from mixkern.distributed.exchange import exchange
from mixkern.distributed.ranks import Group, Ranks, common
from mixkern.distributed.sharding import Sharding

Tokens = dict[str, Tensor]  # the arguments that have a token axis, a main input first


class Layer(NamedTuple):
    function: Callable[..., Any]
    shared: Mapping[str, Any]  # its arguments that are alike for every piece
    state_axes: str
    memory: int | None  # a state depends on only so many tokens
    # (b, ...): how a piece's tokens act on a state that passes them. Other rows give zeros.
    effect: Callable[[Tokens, Tensor], Tensor]
    carry: Callable[[Tensor, Tensor, int], Tensor]  # a state, an effect and a piece's length


class Sequences(NamedTuple):
    """The arguments that say where sequences start, and from what."""

    initial_states: Tensor | None
    cu_seqlens: Tensor | None
    state_indices: Tensor | None
    return_final_states: bool

    def to_compare(self) -> dict[str, Any]:
        """What has to be alike on every rank. An expanded pool is refused, so that counts too."""
        pool = None if self.state_indices is None else self.initial_states
        expanded = isinstance(pool, Tensor) and 0 in pool.stride()
        return self._asdict() | {"whether the pool is an expanded view": expanded}


class _Piece(NamedTuple):
    tokens: Tokens
    offsets: list[int] | None  # its sequences; the last goes on into the next piece
    initial: Tensor  # the states that start here, with zeros in the place of one that enters
    enters: Tensor  # (b,): whether the state before the piece feeds its first token
    passes: Tensor  # (b,): whether it also lasts to the end


def agree(operation: str, group: Group, split: dict[str, Any], shared: dict[str, Any]) -> Sharding:
    ranks, main = Ranks.of(group), next(iter(split))
    lengths = common(ranks.agree(operation, 1, split, shared), *split)
    check_length(max(lengths), main)
    return Sharding.of(ranks, main, lengths)


def run(
    layer: Layer, args: Arguments, sharding: Sharding, split: Mapping[str, Any], given: Sequences
) -> Any:
    tokens = {name: x for name, x in split.items() if x is not None}
    main = next(iter(tokens))
    initial, cu_seqlens, indices, keep_final = given
    check_flag("return_final_states", keep_final)
    check_packing(args, cu_seqlens, tokens.get("seq_idx"), main)
    pooled = indices is not None
    check_states(args, "initial_states", initial, layer.state_axes, indices, pooled)
    offsets = None
    if cu_seqlens is not None:
        check_offsets("cu_seqlens", cu_seqlens.cpu(), sharding.total)
        offsets = cu_seqlens.tolist()
    if initial is None:
        x, axes = tokens[main], ["sequences", *layer.state_axes.split()]
        initial = x.new_zeros((), dtype=wide(x.dtype)).expand([args.sizes[axis] for axis in axes])
    if indices is None:
        y, final = _run(layer, sharding, tokens, initial, offsets, keep_final)
    else:
        y, final = _through_pool(layer, sharding, tokens, initial, offsets, indices)
    return (y, final) if keep_final else y


def _run(
    layer: Layer,
    sharding: Sharding,
    tokens: Tokens,
    initial: Tensor,
    offsets: list[int] | None,
    keep_final: bool,
) -> tuple[Tensor, Tensor]:
    ranks, device = sharding.ranks, initial.device
    inputs = [x for x in (*tokens.values(), *layer.shared.values(), initial) if torch.is_tensor(x)]
    if offsets is None:
        pieces = list(_rows(sharding, tokens, initial))
    else:
        # Each piece owns the sequences that end in it.
        ended = Sharding(ranks, [0, *(bisect_right(offsets, cut) - 1 for cut in sharding.cuts[1:])])
        pieces = list(_documents(sharding, tokens, initial, offsets, ended))

    summaries = zip(*(_summary(layer, piece) for piece in pieces), strict=True)
    stacked = [torch.stack(pair) for pair in summaries]
    added, effects, passes = Sharding.even(ranks, 2 * ranks.size).gather(stacked, 0, inputs)
    states = [torch.zeros_like(added[0])]
    for extent, own, effect, alive in zip(sharding.pieces, added, effects, passes, strict=True):
        states.append(own + layer.carry(only(states[-1], alive), effect, len(extent)))

    ys, finals = [], []
    for number, piece in zip(sharding.numbers(ranks.me), pieces, strict=True):
        rows = len(piece.enters)
        first = piece.initial[:rows] + only(states[number], piece.enters)
        y, final = layer.function(
            **piece.tokens,
            **layer.shared,
            initial_states=torch.cat([first, piece.initial[rows:]]),
            cu_seqlens=piece.offsets and torch.tensor(piece.offsets, device=device),
            return_final_states=True,
        )
        ys.append(y)
        finals.append(final[:-1])
    if offsets is not None and keep_final:
        return torch.cat(ys, 1), ended.gather([torch.cat(finals)], 0, inputs)[0]
    return torch.cat(ys, 1), states[-1]


def _rows(sharding: Sharding, tokens: Tokens, initial: Tensor) -> Iterator[_Piece]:
    """The pieces of rows that `seq_idx`, if anything, cuts."""
    parts, always = _split(sharding, tokens), initial.new_ones(len(initial), dtype=torch.bool)
    before = _ids_before(sharding, tokens["seq_idx"]) if "seq_idx" in tokens else None
    for i, (number, part) in enumerate(
        zip(sharding.numbers(sharding.ranks.me), parts, strict=True)
    ):
        enters = passes = always
        if before is not None:
            same = torch.cat([before[i], part["seq_idx"]], 1).diff() == 0
            enters, passes = same[:, :1].all(1), same.all(1)
        # Not fresh zeros: every rank needs a gradient of `initial` to add to the others'.
        yield _Piece(part, None, only(initial, always & (number == 0)), enters, passes)


def _ids_before(sharding: Sharding, seq_idx: Tensor) -> list[Tensor]:
    """For each of this rank's pieces, the id of the token before it, if there is one."""
    wanted = [
        [range(max(piece.start - 1, 0), piece.start) for piece in sharding.held(rank)]
        for rank in range(sharding.ranks.size)
    ]
    (ids,) = exchange(sharding.route(1, wanted), [seq_idx])
    return ids.split([len(run) for run in wanted[sharding.ranks.me]], 1)


def _documents(
    sharding: Sharding, tokens: Tokens, initial: Tensor, offsets: list[int], ended: Sharding
) -> Iterator[_Piece]:
    """The pieces of one packed row. An empty sequence is added, so that one always goes on."""
    count, offsets = len(initial), [*offsets, offsets[-1]]
    numbers, parts = sharding.numbers(sharding.ranks.me), _split(sharding, tokens)
    for number, piece, owned, part in zip(numbers, sharding.mine, ended.mine, parts, strict=True):
        own = [
            min(max(n - piece.start, 0), len(piece)) for n in offsets[owned.start : owned.stop + 2]
        ]
        entering = int(number > 0)
        fresh = initial[owned.start + entering : owned.stop + 1]
        missing = len(own) - 1 - entering - len(fresh)
        states = F.pad(fresh, (0, 0) * (fresh.ndim - 1) + (entering, missing))
        flags = [[True], [not owned and owned.start < count]]
        yield _Piece(part, own, states, *torch.tensor(flags, device=initial.device))


def _split(sharding: Sharding, tokens: Tokens) -> list[Tokens]:
    pieces = zip(*(sharding.split(x, 1) for x in tokens.values()), strict=True)
    return [dict(zip(tokens, piece, strict=True)) for piece in pieces]


def _summary(layer: Layer, piece: _Piece) -> tuple[Tensor, Tensor, Tensor]:
    length = next(iter(piece.tokens.values())).shape[1]
    start, stop = piece.offsets[-2:] if piece.offsets else (0, length)
    if layer.memory is not None:
        start = max(start, stop - layer.memory)
    _, state = layer.function(
        **{name: x[:, start:stop] for name, x in piece.tokens.items()},
        **layer.shared,
        initial_states=piece.initial[-1:] if piece.offsets else piece.initial,
        return_final_states=True,
    )
    return state, layer.effect(piece.tokens, piece.passes), piece.passes


@torch.no_grad()
def _through_pool(
    layer: Layer,
    sharding: Sharding,
    tokens: Tokens,
    pool: Tensor,
    offsets: list[int] | None,
    indices: Tensor,
) -> tuple[Tensor, Tensor]:
    def forward(initial: Tensor) -> tuple[Tensor, Tensor]:
        return _run(layer, sharding, tokens, initial, offsets, True)

    y, final, used = from_pool(forward, pool, indices)
    if offsets is None:
        return only(y, used), final
    positions = torch.cat([torch.arange(p.start, p.stop, device=y.device) for p in sharding.mine])
    ends = torch.tensor(offsets[1:], dtype=torch.int64, device=y.device)
    kept = F.pad(used, (0, 1))[torch.bucketize(positions, ends, right=True)]
    return only(y[0], kept)[None], final


def only(x: Tensor, rows: Tensor) -> Tensor:
    """Zeros in the other rows. A product would let NaN through."""
    return x.where(rows.view(-1, *[1] * (x.ndim - 1)), 0)
