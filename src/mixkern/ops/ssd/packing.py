"""Packed sequences and state pools, which the scan and the convolution share."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple, TypeVar

from torch import Tensor

from mixkern._core.checks import Arguments, check_offsets
from mixkern.ops.ssd.inputs import Convolution, Scan

Call = TypeVar("Call", Scan, Convolution)
Forward = Callable[[Call, bool], tuple[Tensor, Tensor]]

MAX_LENGTH = 1 << 29  # kernels count a row's tokens in 32 bits, with room to spare


def check_length(T: int) -> None:
    if T > MAX_LENGTH:
        raise ValueError(f"x has rows of {T} tokens; it needs at most {MAX_LENGTH}")


def check_packing(args: Arguments, cu_seqlens: Tensor | None, seq_idx: Tensor | None) -> None:
    """Check how the rows are cut, and bind the size "sequences" to the number of states."""
    if cu_seqlens is not None and seq_idx is not None:
        raise ValueError("cu_seqlens and seq_idx are both given; it needs at most one of them")
    args.index("seq_idx", seq_idx, "b T")
    args.index("cu_seqlens", cu_seqlens, "offsets")
    b, T = args.sizes["b"], args.sizes["T"]
    check_length(T)
    args.sizes["sequences"] = b
    if cu_seqlens is not None:
        if b != 1:
            raise ValueError(f"x has {b} rows; with cu_seqlens it needs 1")
        if args.sizes["offsets"] == 0:
            raise ValueError("cu_seqlens is empty; it needs at least its first offset, 0")
        args.sizes["sequences"] = args.sizes["offsets"] - 1


def check_states(
    args: Arguments,
    name: str,
    states: Tensor | None,
    axes: str,
    indices: Tensor | None,
    in_place: bool,
) -> None:
    """Check one state a sequence, or a pool of states and each sequence's index in it."""
    args.index("state_indices", indices, "sequences")
    if states is None:
        if in_place:
            error = TypeError if indices is None else ValueError
            raise error(f"{name} is None; it needs to be the tensor of states to update")
        return
    args.small(name, states, f"{'sequences' if indices is None else 'pool'} {axes}")
    if in_place and any(
        s == 0 and n > 1 for s, n in zip(states.stride(), states.shape, strict=True)
    ):
        raise ValueError(f"{name} is an expanded view; it needs memory of its own to be updated")


def any_tokens(x: Tensor, cu_seqlens: Tensor | None) -> bool:
    """Whether a call has anything for the kernels to work on. Checks offsets on the CPU."""
    if cu_seqlens is not None:
        check_offsets("cu_seqlens", cu_seqlens, x.shape[1])
    return x.numel() > 0 and (cu_seqlens is None or len(cu_seqlens) > 1)


def state_count(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


class Run(NamedTuple):
    """Tokens of some rows that one state passes through."""

    rows: slice
    start: int
    stop: int
    initial: slice | None  # its rows of the initial states; None starts from zero
    final: slice | None  # its rows of the final states; None drops its last state


def runs_of(x: Tensor, cu_seqlens: Tensor | None, seq_idx: Tensor | None) -> Iterator[Run]:
    """The runs of a batch, read on the host."""
    T, everything = x.shape[1], slice(None)
    if T == 0 or (cu_seqlens is None and seq_idx is None):
        yield Run(everything, 0, T, everything, everything)
    elif cu_seqlens is not None:
        for i, (start, stop) in enumerate(pairwise(cu_seqlens.clamp(0, T).tolist())):
            yield Run(everything, start, max(start, stop), slice(i, i + 1), slice(i, i + 1))
    elif seq_idx is not None:
        for i, ids in enumerate(seq_idx.cpu()):
            row, changes = slice(i, i + 1), (ids.diff().nonzero()[:, 0] + 1).tolist()
            for start, stop in pairwise([0, *changes, T]):
                yield Run(row, start, stop, row if start == 0 else None, row if stop == T else None)


def through_pool(
    forward: Forward[Call], call: Call, indices: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run `forward` from the states in `call`'s pool and put the final ones back."""
    pool = call.initial
    assert pool is not None
    if indices is None:
        y, final = forward(call, True)
        pool.copy_(final)
        return y, final
    y, final, used = from_pool(
        lambda rows: forward(call._replace(initial=rows), True), pool, indices
    )
    if call.cu_seqlens is None:
        y[~used] = 0
    else:
        for start, stop in call.cu_seqlens.unfold(0, 2, 1)[~used].tolist() if len(used) else ():
            y[:, start:stop] = 0
    return y, final


def from_pool(
    forward: Callable[[Tensor], tuple[Tensor, Tensor]], pool: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Update these rows of `pool`. Returns y, the final states, and which rows exist."""
    used = (indices >= 0) & (indices < len(pool))
    initial = pool.new_zeros(len(indices), *pool.shape[1:])
    initial[used] = pool[indices[used]]
    y, final = forward(initial)
    pool[indices[used]] = final[used].to(pool.dtype)
    final[~used] = 0
    return y, final, used
