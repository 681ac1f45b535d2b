"""Choosing the convolution's tiles."""

from typing import NamedTuple

from mixkern._device.gpu import Gpu, cdiv, power_of_2


class Walk(NamedTuple):
    """A convolution program's channels, tokens, and tokens in flight."""

    channels: int
    span: int
    unroll: int
    warps: int


def conv(length: int, channels: int, gpu: Gpu) -> Walk:
    return Walk(128, _conv_span(length, cdiv(channels, 128), 64, gpu), 8, 1)


def conv_backward(length: int, channels: int, gpu: Gpu) -> Walk:
    return Walk(256, _conv_span(length, cdiv(channels, 256), 128, gpu), 4, 2)


def _conv_span(length: int, programs: int, longest: int, gpu: Gpu) -> int:
    return min(power_of_2(length * programs // (32 * gpu.multiprocessors), 16), longest)
