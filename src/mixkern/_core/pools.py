"""States that a call updates in place, in their own rows or in those of a pool."""

from collections.abc import Callable
from typing import Protocol, Self, TypeVar

from torch import Tensor

from mixkern._core.checks import Arguments


class Recurrent(Protocol):
    """The arguments of a call that carries a state from token to token."""

    @property
    def initial(self) -> Tensor | None: ...
    @property
    def cu_seqlens(self) -> Tensor | None: ...
    def _replace(self, *, initial: Tensor | None) -> Self: ...


Call = TypeVar("Call", bound=Recurrent)
Forward = Callable[[Call, bool], tuple[Tensor, Tensor]]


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
