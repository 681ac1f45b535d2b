"""Indexer scores on Hopper, in Gluon.

Two warpgroups, of four tokens each, share the keys that one warp loads. Keys are a product's rows.
Its columns interleave the tokens so that a thread holds all of one token's heads, and the sum over
heads takes no exchange between threads.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from mixkern._device.arithmetic import relu
from mixkern._device.gpu import cdiv
from mixkern._device.hopper import Ring, acquire, describe, fill, make_ring, release
from mixkern._device.plans import launch
from mixkern._device.windows import clip
from mixkern.ops.indexer.kernels.configs import Tiles

KEYS = gl.constexpr(64)
TOKENS = gl.constexpr(4)  # of a warpgroup: one for each of the threads that share a row
SCORES = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[8, 0]],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 4],
    )
)


def scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    scale: float,
    k_scale: Tensor | None,
    out: Tensor,
    fill: bool,
    split: int,
    tiles: Tiles,
) -> None:
    (tokens, heads, dim), (token, head, _), length = q.shape, q.stride(), len(k)
    pairs = (tiles.heads // 2, TOKENS.value, 2, dim), (heads // 2, tokens, 2, dim)
    launch(
        hopper_scores_kernel, (cdiv(tokens, tiles.tokens), cdiv(length, split)),
        describe(q, *pairs, (2 * head, token, head, 1)), describe(k, (tiles.keys, dim)),
        weights, *weights.stride(), start, end, k_scale, out, out.stride(0),
        scale, tokens, length, split, int(fill),
        heads // tiles.heads, tiles.stages, num_warps=4, maxnreg=168,
    )  # fmt: skip


@gluon.jit
def _window(edges: gl.tuple, token: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    start, end, tokens, left, right = edges
    at = gl.minimum(token, tokens - 1)
    hi = gl.where(token < tokens, clip(end, at, left, right, right), left)
    return clip(start, at, left, right, left), hi


@gluon.jit
def _load(
    Q: tma.tensor_descriptor, K: tma.tensor_descriptor, rings: gl.tuple, job: gl.tuple
) -> None:
    q_ring, k_ring = rings
    first_token, first, steps = job
    PARTS: gl.constexpr = q_ring.tiles.shape[0] // 2
    if steps > 0:
        for i in gl.static_range(2 * PARTS):
            fill(
                q_ring,
                i,
                Q,
                [i % PARTS * Q.block_shape[0], first_token + i // PARTS * TOKENS, 0, 0],
            )
    for step in range(steps):
        fill(k_ring, step, K, [first + step * KEYS, 0])


@gluon.jit
def _queries(ring: Ring, index: gl.constexpr) -> gl.shared_memory_descriptor:
    block = ring.tiles.index(index)
    return block.reshape([block.shape[0] * 2 * TOKENS, block.shape[3]]).permute((1, 0))


@gluon.jit
def _weigh(logits: gl.tensor, gains: gl.tensor) -> gl.tensor:
    terms = relu(logits) * gains[None, :]
    sums = gl.sum(gl.sum(terms.reshape([KEYS, logits.shape[1] // 8, TOKENS, 2]), 1), 2)
    return gl.convert_layout(sums, SCORES, assert_trivial=True)


@gluon.jit
def _score(
    ME: gl.constexpr, rings: gl.tuple, job: gl.tuple, edges: gl.tuple, factors: gl.tuple,
    results: gl.tuple,
) -> None:  # fmt: skip
    q_ring, k_ring = rings
    first_token, first, steps = job
    _, _, tokens, left, right = edges
    weights, token_stride, head_stride, scale, k_scale = factors
    out, out_stride, filling = results
    PARTS: gl.constexpr = q_ring.tiles.shape[0] // 2
    HEADS: gl.constexpr = 2 * q_ring.tiles.shape[1]
    BITS: gl.constexpr = k_ring.tiles.dtype.primitive_bitwidth
    LOGITS: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, TOKENS * HEADS, 256 // BITS]
    )
    first_token += ME * TOKENS
    token = first_token + gl.arange(0, TOKENS, gl.SliceLayout(0, SCORES))[None, :]
    lo, hi = _window(edges, token)
    stop = gl.where((token < tokens) & (filling != 0), right, left)
    rows = gl.arange(0, KEYS, gl.SliceLayout(1, SCORES))[:, None]
    out += token.to(gl.int64) * out_stride

    if steps > 0:
        column = gl.arange(0, TOKENS * HEADS, gl.SliceLayout(0, LOGITS))
        own = (
            weights
            + gl.minimum(first_token + column // 2 % TOKENS, tokens - 1).to(gl.int64) * token_stride
        )
        gains: gl.tuple = ()
        for i in gl.static_range(PARTS):
            head = (i * HEADS + column // 8 * 2 + column % 2).to(gl.int64)
            gains += (gl.load(own + head * head_stride).to(gl.float32) * scale,)
        for i in gl.static_range(PARTS):
            acquire(q_ring, ME * PARTS + i)
        unused = gl.zeros([KEYS, TOKENS * HEADS], gl.float32, LOGITS)
        for step in range(steps):
            key = first + step * KEYS + rows
            if k_scale is not None:
                factor = gl.load(k_scale + key, key < right, 0.0)
            keys = acquire(k_ring, step)
            one = hopper.warpgroup_mma(
                keys, _queries(q_ring, ME * PARTS), unused, use_acc=False, is_async=True
            )
            if PARTS == 2:
                two = hopper.warpgroup_mma(
                    keys, _queries(q_ring, ME * PARTS + 1), unused, use_acc=False, is_async=True
                )
                total = _weigh(hopper.warpgroup_mma_wait(1, deps=(one,)), gains[0])
                # It passes at once, but its loop keeps ptxas from awaiting both products first.
                acquire(k_ring, step)
                logits, total = hopper.warpgroup_mma_wait(0, deps=(two, total))
                total += _weigh(logits, gains[1])
            else:
                total = _weigh(hopper.warpgroup_mma_wait(0, deps=(one,)), gains[0])
            release(k_ring, step)
            if k_scale is not None:
                total *= factor.to(gl.float32)
            seen = (key >= lo) & (key < hi)
            gl.store(out + key, gl.where(seen, total, -float("inf")), seen | (key < stop))
    if filling:
        for base in range(left, right - steps * KEYS, KEYS):
            key = gl.where(base < first, base, base + steps * KEYS) + rows
            gl.store(out + key, -float("inf"), key < stop)


@gluon.jit(
    do_not_specialize=["token_stride", "out_stride", "tokens", "length", "split", "filling"],
    do_not_specialize_on_alignment=["weights", "start", "end", "k_scale", "out"],
)
def hopper_scores_kernel(
    Q: tma.tensor_descriptor, K: tma.tensor_descriptor,
    weights: gl.tensor, token_stride: gl.tensor, head_stride: gl.tensor,
    start: gl.tensor, end: gl.tensor, k_scale: gl.tensor, out: gl.tensor, out_stride: gl.tensor,
    scale: gl.tensor, tokens: gl.tensor, length: gl.tensor, split: gl.tensor, filling: gl.tensor,
    PARTS: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    # Late tokens have the longest causal windows, so they go first.
    first_token = (gl.num_programs(0) - 1 - gl.program_id(0)) * (2 * TOKENS)
    left = gl.program_id(1) * split
    right = left + gl.minimum(split, length - left)
    edges = start, end, tokens, left, right
    lo, hi = _window(
        edges, first_token + gl.arange(0, 2 * TOKENS, gl.BlockedLayout([1], [32], [4], [0]))
    )
    last = gl.max(gl.where(lo < hi, hi, left), 0)
    first = gl.min(gl.where(lo < hi, lo // KEYS * KEYS, right), 0)
    job = first_token, first, gl.cdiv(gl.maximum(last - first, 0), KEYS)
    rings = make_ring(Q, 2 * PARTS, 1), make_ring(K, STAGES, 2)
    factors = weights, token_stride, head_stride, scale, k_scale
    results = out, out_stride, filling
    gl.warp_specialize(
        [
            (_score, (0, rings, job, edges, factors, results)),
            (_score, (1, rings, job, edges, factors, results)),
            (_load, (Q, K, rings, job)),
        ],
        [4, 1],
        [240, 24],
    )
