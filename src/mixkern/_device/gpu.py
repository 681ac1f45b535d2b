"""What a launcher needs to know of the GPU to choose its kernel and tiles."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

from torch import Tensor

from mixkern._versions.triton import INTERPRETED, device_facts

Problem = ParamSpec("Problem")
Choice = TypeVar("Choice")

_log = logging.getLogger("mixkern")


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one program may use

    @property
    def hopper(self) -> bool:
        """Whether the Gluon kernels run here. The interpreter has no Gluon."""
        return self.capability == 90 and not INTERPRETED

    @property
    def fp8(self) -> bool:
        return self.capability >= 89

    @property
    def roomy(self) -> bool:
        """Whether it has a data-centre card's shared memory, not a consumer card's."""
        return self.shared_bytes >= 160 * 1024


# Few multiprocessors, so that small inputs reach the same paths as large ones on a real card.
INTERPRETER = Gpu(capability=90, multiprocessors=4, shared_bytes=232448)


def gpu_of(x: Tensor) -> Gpu:
    """The GPU that holds x. Inside a registered op that is the current one."""
    return INTERPRETER if INTERPRETED else _describe(x.get_device())


@functools.cache
def _describe(index: int) -> Gpu:
    return Gpu(*device_facts(index))


def chooser(choose: Callable[Problem, Choice]) -> Callable[Problem, Choice]:
    """Mark an op's `choose`, so that the logger "mixkern" shows its choices at the level DEBUG.

    Describe the problem by sizes, dtypes and flags: printing a tensor would wait for the GPU.
    """
    op = choose.__module__.removeprefix("mixkern.ops.").removesuffix(".kernels.configs")

    @functools.wraps(choose)
    def logged(*args: Problem.args, **kwargs: Problem.kwargs) -> Choice:
        choice = choose(*args, **kwargs)
        if _log.isEnabledFor(logging.DEBUG):
            given = inspect.signature(choose).bind(*args, **kwargs).arguments
            problem = ", ".join(f"{name}={value!r}" for name, value in given.items())
            _log.debug("%s: %s -> %r", op, problem, choice)
        return choice

    return logged


def tma_ready(x: Tensor) -> bool:
    """Whether a tensor descriptor can address x: 16-byte aligned rows, contiguous within."""
    *outer, inner = x.stride()
    step = 16 // x.element_size()
    aligned = x.data_ptr() % 16 == 0 and all(s > 0 and s % step == 0 for s in outer)
    return inner == 1 and aligned and x.numel() > 0


# Triton's own versions of these two are constexpr functions, which cost microseconds a call.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_2(n: int, least: int = 1) -> int:
    """The smallest power of two that is at least n and `least`."""
    return 1 << (max(n, least) - 1).bit_length()
