"""A chunk's P and A, by one warpgroup of a Gluon kernel. See `prepare._write_inverse`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper

from mixkern._versions.triton import sync_partition
from mixkern.ops.delta_rule.kernels.decays import across
from mixkern.ops.delta_rule.kernels.hopper_ragged import SIDE
from mixkern.ops.delta_rule.kernels.hopper_tiles import (
    SQUARE,
    begin,
    decays_of,
    halves,
    operand,
    places,
    product,
    publish,
    sides,
)

BLOCKS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))  # one a warp


@gluon.jit
def _invert_blocks(N: gl.tensor) -> gl.tensor:
    """−N⁻¹ in the four blocks on the diagonal. Each warp does its own, in registers."""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, BLOCKS, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, BLOCKS, 2)
    t, s = places()
    own = gl.where(t >> 4 == s >> 4, 1.0, 0.0)
    N = gl.sum((N * own).reshape([SIDE, 4, 16]), 1).reshape([4, 16, 16])
    N = gl.convert_layout(N, BLOCKS)
    i = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, BLOCKS)))[None, :][:, :, None]
    j = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(1, BLOCKS)))[None, :][:, None, :]
    inverse = gl.where(i == j, 1.0, gl.where(across(i, j, 0), N, 0.0))
    right = gl.convert_layout(halves(N), RIGHT)
    for level in gl.static_range(1, 4):
        blocks = halves(inverse)
        links = ampere.mma_v2(gl.convert_layout(blocks, LEFT), right, gl.zeros_like(N))
        links = gl.convert_layout(halves(gl.where(across(i, j, level), links, 0.0)), LEFT)
        inverse = ampere.mma_v2(links, gl.convert_layout(blocks, RIGHT), inverse)
    rows = halves(inverse).reshape([SIDE, 16])
    rows = gl.join(gl.join(rows, rows), gl.join(rows, rows)).permute((0, 2, 3, 1))
    rows = gl.convert_layout(rows.reshape([SIDE, SIDE]), SQUARE)
    return rows * halves(own)


@gluon.jit
def invert(
    N: gl.tensor,
    inverse: gl.shared_memory_descriptor,
    rounded: gl.shared_memory_descriptor,
    rest: gl.shared_memory_descriptor,
    step: gl.tensor,
) -> gl.tensor:
    """Put A in `inverse` and return its remainder, for N = −L. The other tiles are scratch."""
    t, s = sides(step)
    N = gl.where(t == s, -1.0, N)
    t, s = places()
    high = halves(N)
    rounded.store(high)
    rest.store(halves(N - high.to(gl.float32)))
    A = _invert_blocks(N)
    publish()
    for level in gl.static_range(2):
        left = operand(A)
        links = begin(left, rounded)
        inverse.store(A)
        publish()
        links, left = hopper.warpgroup_mma_wait(0, deps=(links, left))
        A += halves(
            product(operand(links * gl.where(across(t >> 4, s >> 4, level), 1.0, 0.0)), inverse)
        )
        sync_partition()
    left = operand(A)
    lack = begin(left, rest, begin(left, rounded))
    inverse.store(A)
    hopper.fence_async_shared()
    lack, left = hopper.warpgroup_mma_wait(0, deps=(lack, left))
    sync_partition()
    t, s = sides(step)
    return product(operand(gl.where(t == s, 0.0, lack)), inverse)


@gluon.jit
def pairs_by_head(
    Q: gl.shared_memory_descriptor,
    K: gl.shared_memory_descriptor,
    vectors: gl.shared_memory_descriptor,
    first: gl.tensor,
    rate: gl.tensor,
) -> tuple[gl.tensor, gl.tensor]:
    """P, and N for `invert`, under one gate a head."""
    QK = begin(Q, K.permute((1, 0)))
    D = decays_of(vectors, first)
    P = halves(hopper.warpgroup_mma_wait(0, deps=(QK,)) * D)
    KK = begin(K, K.permute((1, 0)))
    D *= -rate[:, None]
    return P, hopper.warpgroup_mma_wait(0, deps=(KK,)) * D
