"""Choosing the convolution's tiles."""

from typing import Literal, NamedTuple

from mixkern._device.gpu import Gpu, cdiv, chooser, power_of_2


class Tiles(NamedTuple):
    channels: int
    span: int  # the tokens that a program walks
    unroll: int  # the tokens in flight
    warps: int


@chooser
def choose(
    pass_: Literal["forward", "backward", "step"], tokens: int, channels: int, gpu: Gpu
) -> Tiles:
    if pass_ == "step":
        return Tiles(256, 1, 1, 4)
    if pass_ == "backward":
        return Tiles(256, _span(tokens * cdiv(channels, 256), 128, gpu), 4, 2)
    return Tiles(128, _span(tokens * cdiv(channels, 128), 64, gpu), 8, 1)


def _span(steps: int, longest: int, gpu: Gpu) -> int:
    """Share the steps out so that each multiprocessor gets about 32 programs."""
    return min(power_of_2(steps // (32 * gpu.multiprocessors), 16), longest)
