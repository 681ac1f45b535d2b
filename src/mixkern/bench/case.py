"""What a benchmark case is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from mixkern._core.backends import Backend, missing_kernels

Call = Callable[[], Any]


class Error(NamedTuple):
    """How far one result, or one gradient, is from the reference."""

    name: str
    value: float
    bound: float


Check = Callable[[Call], list[Error]]


class Setup(NamedTuple):
    """Where and how the cases run."""

    device: torch.device
    dtype: torch.dtype
    backend: Backend
    reduced: str | None = None  # why the shapes are small, if they are

    @staticmethod
    def here() -> "Setup":
        """The kernels at full size if this machine can run them, else small shapes on the CPU."""
        gpu = torch.device("cuda")
        reason = missing_kernels(gpu) if torch.cuda.is_available() else "there is no CUDA GPU"
        if reason is None:
            return Setup(gpu, torch.bfloat16, "triton")
        return Setup(torch.device("cpu"), torch.float32, "torch", reason)

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)


class Peer(NamedTuple):
    """Another way to do a case's work, on the same tensors.

    It imports its package inside `call`, and is skipped if that is not installed.
    """

    name: str
    call: Call
    less: str | None = None  # what it leaves out; such a peer is timed but not checked


def plain_pytorch(setup: Setup, function: Callable[..., Any], *args: Any) -> Peer:
    """A function as a peer: compiled on a GPU, and eager on the CPU, to need no C++ compiler."""
    if setup.gpu:
        return Peer("torch.compile", partial(compiled(function), *args))
    return Peer("eager", partial(function, *args))


def plain_copy(setup: Setup, moved: int) -> Peer:
    """A copy that reads and writes `moved` bytes in all."""
    source, target = torch.randn(2, moved // 32 * 4, device=setup.device)
    return Peer("copy", lambda: target.copy_(source))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled code is cached by function, so rows with the same shapes share it."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def _unchanged(call: Call) -> Call:
    return call


@dataclass(frozen=True)
class Work:
    """A case with its inputs made."""

    call: Call
    check: Check  # takes `call`, or a peer's
    flops: int | None = None
    bytes: int | None = None  # the least that has to be read and written
    tokens: int | None = None
    peers: Sequence[Peer] = ()
    baseline: Peer | None = None  # other work, such as a copy, to show for scale; timed as it is
    timed: Callable[[Call], Call] = _unchanged  # adds the backward pass to a call
    calls: int = 1  # that one timed call makes
    own_clock: bool = False  # whether a timed call returns its own milliseconds
    uncounted: int = 0  # bytes of its peak memory that are not reported


def with_backward(
    inputs: dict[str, Tensor], like: Tensor, backward: bool, calls: int = 1
) -> Callable[[Call], Call]:
    """If `backward`, make `inputs` need gradients, and add that pass to the timed calls.

    Several short calls share one backward pass, as a model's layers do, and so its host time.
    They have to look their tensors up in `inputs` each time.
    """
    if not backward:
        return _unchanged
    seeds = [torch.randn_like(like)] * calls
    # Each call has leaves of its own, or autograd would spend time adding up their gradients.
    copies = [{name: x.detach() for name, x in inputs.items()} for _ in seeds[1:]]
    copies.append(inputs.copy())
    leaves = [x.requires_grad_() for own in copies for x in own.values()]

    def both_passes(call: Call) -> tuple[Tensor, ...]:
        results = []
        for own in copies:
            inputs.update(own)
            results.append(call())
        # A peer may leave the sinks unused.
        return torch.autograd.grad(results, leaves, seeds, allow_unused=True)

    return lambda call: partial(both_passes, call)


def traffic(inputs: Mapping[str, Tensor], out: Tensor, backward: bool) -> int:
    """Bytes moved if each tensor is touched once a pass. Backward reads the inputs again."""
    read = sum(x.nbytes for x in inputs.values())
    return 3 * read + 2 * out.nbytes if backward else read + out.nbytes


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[..., Work]  # takes a Setup, and the sizes by name
    sizes: Mapping[str, int]
    about: str
    small: Mapping[str, int] = field(default_factory=dict)  # the sizes that shrink without a GPU
    best_of: int = 0  # for long calls: the wall time of the fastest of this many
    wall: bool = False  # time the host too, not only the GPU
    graph: bool = False  # time calls that follow each other in a CUDA graph
    brief: bool = False  # time it for a fifth as long

    def and_backward(self, **options: Any) -> tuple[Self, Self]:
        """This case, and the same with its backward pass."""
        build = partial(self.build, backward=True, **options)
        return self, replace(self, name=f"{self.name}+bwd", build=build)

    def sizes_for(self, setup: Setup) -> dict[str, int]:
        return {**self.sizes, **(self.small if setup.reduced else {})}

    def prepare(self, setup: Setup) -> Work:
        torch.manual_seed(0)
        return self.build(setup, **self.sizes_for(setup))
