"""Rows that are cut into sequences, by offsets or by ids."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from mixkern._core.checks import Arguments, check_offsets

MAX_LENGTH = 1 << 29  # kernels count a row's tokens in 32 bits, with room to spare


def check_length(T: int, name: str = "x") -> None:
    if T > MAX_LENGTH:
        raise ValueError(f"{name} has rows of {T} tokens; it needs at most {MAX_LENGTH}")


def check_packing(
    args: Arguments, cu_seqlens: Tensor | None, seq_idx: Tensor | None, name: str = "x"
) -> None:
    """Check how the rows of `name` are cut, and bind "sequences" to the number of states."""
    if cu_seqlens is not None and seq_idx is not None:
        raise ValueError("cu_seqlens and seq_idx are both given; it needs at most one of them")
    args.index("seq_idx", seq_idx, "b T")
    args.index("cu_seqlens", cu_seqlens, "offsets")
    b, T = args.sizes["b"], args.sizes["T"]
    check_length(T, name)
    args.sizes["sequences"] = b
    if cu_seqlens is not None:
        if b != 1:
            raise ValueError(f"{name} has {b} rows; with cu_seqlens it needs 1")
        if args.sizes["offsets"] == 0:
            raise ValueError("cu_seqlens is empty; it needs at least its first offset, 0")
        args.sizes["sequences"] = args.sizes["offsets"] - 1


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
