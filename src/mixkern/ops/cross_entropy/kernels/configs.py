"""Choosing the loss's chunks and tiles."""

from typing import NamedTuple

from mixkern._device.gpu import Gpu, cdiv, chooser

LOGIT_BYTES = 5 << 28  # 1.25 GiB; the products are fastest on the largest chunks
# Up to so many chunks add to a bfloat16 gradient directly. That has at most 1.6 times the error
# of one rounding, and spares a float32 copy of the weight's size.
NARROW_CHUNKS = 4


class Tiles(NamedTuple):
    chunk: int  # tokens
    pitch: int  # from one token's logits to the next one's
    columns: int
    warps: int
    programs: int


@chooser
def choose(tokens: int, V: int, element_size: int, plain: bool, gpu: Gpu) -> Tiles:
    """`plain` is for no bias, soft cap or smoothing, each of which takes registers."""
    pitch = cdiv(V, 64) * 64
    most = max(LOGIT_BYTES // (pitch * element_size), 1)
    step = 128 if most >= 128 else 1  # whole tiles of the products
    chunks = cdiv(tokens, most // step * step)
    chunk = min(cdiv(tokens, chunks * step) * step, tokens)
    if V * element_size < 1 << 16:
        return Tiles(chunk, pitch, 2048, 4, chunk)
    # Few rows at once, so that most of a row is still in L2 when it is read again.
    if V * element_size < 1 << 17:
        return Tiles(chunk, pitch, 16384 // element_size, 16, 2 * gpu.multiprocessors)
    return Tiles(chunk, pitch, (65536 if plain else 32768) // element_size, 32, gpu.multiprocessors)
