"""The bias's gradient. A program owns a tile of it, and sums over what the bias broadcasts to."""

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import dot
from mixkern._device.gpu import cdiv
from mixkern._device.plans import allocate, launch
from mixkern.ops.attention.inputs import Dropout, Rule
from mixkern.ops.attention.kernels.backward import Saved, reweigh, shared_arguments
from mixkern.ops.attention.kernels.configs import BackwardTiles
from mixkern.ops.attention.kernels.dropout import Dropping, drop, read_seed, word
from mixkern.ops.attention.kernels.forward import load_rows
from mixkern.ops.attention.kernels.logits import Factors
from mixkern.ops.attention.kernels.masks import dense_view, first_key, key_stop
from mixkern.ops.attention.kernels.sequences import reach


@triton.jit(
    do_not_specialize=[
        *("kv_start", "kv_end", "q_offset", "left", "right", "Tq", "Tk", "Hq", "group"),
        *("batches", "heads", "height", "width"),
    ]
)
def bias_gradient_kernel(
    Parts: tl.tensor,
    saved: Saved,
    strides: tl.tuple,
    factors: Factors,
    dropping: Dropping,
    kv_start: tl.tensor,
    kv_end: tl.tensor,
    q_offset: tl.tensor,
    left: tl.int64,
    right: tl.int64,
    Tq: tl.tensor,
    Tk: tl.tensor,
    Hq: tl.tensor,
    group: tl.tensor,
    batches: tl.tensor,
    heads: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    D: tl.constexpr,
    DV: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Sums over `batches` × `heads`, and over a tile's rows or keys where `Parts` has too few."""
    ROWS: tl.constexpr = TILES.rows
    KEYS: tl.constexpr = TILES.columns
    PADDED_D: tl.constexpr = TILES.dim
    PADDED_DV: tl.constexpr = TILES.v_dim
    Q, K, V, _, Bias, DOut, Lse, Delta, Norm = saved
    q_strides, k_strides, v_strides, bias_strides = strides
    tile, across, down = tl.program_id(0), tl.cdiv(Tk, KEYS), tl.cdiv(Tq, ROWS)
    plane, y, x = (tile // across // down).to(tl.int64), tile // across % down, tile % across
    queries, keys = y * ROWS + tl.arange(0, ROWS), x * KEYS + tl.arange(0, KEYS)
    tokens, far = tl.minimum(queries, Tq - 1).to(tl.int64), keys.to(tl.int64)

    total = tl.zeros([ROWS, KEYS], tl.float32)
    for i in range(batches * heads):
        batch, head = plane // (Hq // heads) + i // heads, plane % (Hq // heads) + i % heads
        view = dense_view((kv_start, kv_end, q_offset, left, right), batch, Tq, Tk)
        bottom, span = reach(view, y * ROWS, tl.minimum(y * ROWS + ROWS, Tq))
        if (x * KEYS < bottom + span) & (x * KEYS + KEYS > bottom):
            present, kv_head = (keys >= view.start) & (keys < view.end), head // group
            at = Q + batch * q_strides[0] + tokens * q_strides[1] + head * q_strides[2]
            q = load_rows(at, q_strides[3], None, D, PADDED_D)
            at = K + batch * k_strides[0] + far * k_strides[1] + kv_head * k_strides[2]
            scores = dot(q, load_rows(at, k_strides[3], present, D, PADDED_D).T)
            at = DOut + ((batch * Tq + tokens) * Hq + head) * DV
            dout = load_rows(at, 1, None, DV, PADDED_DV)
            at = V + batch * v_strides[0] + far * v_strides[1] + kv_head * v_strides[2]
            d_weights = dot(dout, load_rows(at, v_strides[3], present, DV, PADDED_DV).T)

            seen = (queries < Tq)[:, None] & (keys[None, :] >= first_key(view, queries)[:, None])
            seen &= keys[None, :] < key_stop(view, queries)[:, None]
            row = Bias + batch * bias_strides[0] + head * bias_strides[1] + tokens * bias_strides[2]
            bias = tl.load(row[:, None] + far[None, :] * bias_strides[3], seen, 0.0)
            by_head = ((batch * Hq + head) * Tq + tokens)[:, None]
            weights = reweigh(scores, bias, tl.load(Lse + by_head), factors, q.dtype == tl.float32)[
                0
            ]
            if dropping is not None:
                row_seed, key_seed = read_seed(dropping)
                row_words = word(row_seed, (batch * Hq + head) * Tq + tokens)
                d_weights = drop(d_weights, row_words, word(key_seed, keys), dropping)
                d_weights *= dropping.gain
            norm = tl.load(Norm + by_head)
            d_logits = weights * norm * (d_weights - tl.load(Delta + by_head))
            total += tl.where(seen & (norm != 0), d_logits, 0.0)

    rows, columns = queries, keys
    if height < Tq:
        total = tl.broadcast_to(tl.sum(total, 0, keep_dims=True), ROWS, KEYS)
        rows = tl.where(queries % ROWS == 0, y, height)
    if width < Tk:
        total = tl.broadcast_to(tl.sum(total, 1, keep_dims=True), ROWS, KEYS)
        columns = tl.where(keys % KEYS == 0, x, width)
    Parts += (plane * height + rows)[:, None] * width + columns[None, :]
    tl.store(Parts, total, (rows < height)[:, None] & (columns < width)[None, :])


def bias_gradient(
    bias: Tensor, saved: Saved, rule: Rule, dropout: Dropout | None, tiles: BackwardTiles
) -> Tensor:
    """Float32 parts, which give the gradient when summed to the bias's shape."""
    (B, Tq, Hq, D), (_, Tk, Hkv, Dv) = saved.q.shape, saved.v.shape
    rows, keys, warps = tiles[:3]
    own_batches, own_heads, own_queries, own_keys = bias.shape
    down, across = cdiv(Tq, rows), cdiv(Tk, keys)
    height, width = down if own_queries == 1 else Tq, across if own_keys == 1 else Tk
    parts = allocate(saved.lse, own_batches, own_heads, height, width)
    launch(
        bias_gradient_kernel,
        (own_batches * own_heads * down * across,),
        parts,
        *shared_arguments(saved, rule, dropout),
        *rule[:5],
        *(Tq, Tk, Hq, Hq // Hkv, B // own_batches, Hq // own_heads, height, width),
        *(D, Dv, tiles),
        num_warps=warps,
        num_stages=1,
    )
    return parts
