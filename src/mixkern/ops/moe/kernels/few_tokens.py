"""The expert layer on MXFP4 weights for a few tokens, in two launches and with no sorting.

Each slot reads its expert's weights for itself, without the tensor cores. In the down projection
a program has a warp for each of a token's slots, and so also forms their weighted sum.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mixkern._device.arithmetic import narrow
from mixkern._device.codes import decode_e8m0
from mixkern._device.gpu import gpu_of, power_of_2, tma_ready
from mixkern._device.plans import allocate, launch, planned
from mixkern.ops.moe.inputs import Activation, Experts
from mixkern.ops.moe.kernels.activations import gated, in_halves, limit_of
from mixkern.ops.moe.kernels.configs import Problem, Tiles, choose
from mixkern.ops.quant.kernels.words import HALF_SHIFT, add_fp4, dealt
from mixkern.ops.quant.operands import Operand

MOST_SLOTS = 16  # of a token, since each takes a warp


@triton.jit
def _spread(values: tl.tuple, RUN: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """A row with RUN columns for each warp, which hold its slot's value, or −1 if it has none."""
    slots = tl.arange(0, WARPS * RUN)[None, :] // RUN
    row = tl.full(slots.shape, -1, values[0].dtype)
    for slot in tl.static_range(len(values)):
        row = tl.where(slots == slot, values[slot], row)
    return row


@triton.jit(do_not_specialize=["E"], do_not_specialize_on_alignment=["Scales", "Ids", "Shares"])
def few_tokens_kernel(
    X: tl.tensor,
    Ids: tl.tensor,
    Shares: tl.tensor,
    W: tl.tensor,
    Scales: tl.tensor,
    Bias: tl.tensor,
    Out: tl.tensor,
    E: tl.tensor,
    limit: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TOPK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """The up projection of one slot, or with `Shares` the down projections of one token."""
    SLOTS: tl.constexpr = 1 if Shares is None else TOPK
    tile, unit = tl.program_id(0), tl.program_id(1)
    X += (unit // TOPK if Shares is None else unit * TOPK) * K
    Ids += unit * SLOTS
    first, rows = tile * ROWS, tl.arange(0, ROWS).to(tl.int64)  # N is a multiple of 32
    if in_halves(ACTIVATION):  # a gate is followed by its up
        first, rows = first // 2, rows // 2 + rows % 2 * (N // 2)
    ids: tl.tuple = ()
    shares: tl.tuple = ()
    out = tl.zeros([ROWS], tl.float32)
    for slot in tl.static_range(SLOTS):
        expert = tl.load(Ids + slot).to(tl.int64)
        held = (expert >= 0) & (expert < E)
        share = 1.0 if Shares is None else tl.load(Shares + unit * TOPK + slot).to(tl.float32)
        ids += (tl.where(held, expert, -1).to(tl.int32),)
        shares += (tl.where(held, share, 0.0),)
        if Bias is not None:
            bias = tl.load(Bias + expert * N + first + rows, rows < tl.where(held, N, 0), 0.0)
            out += bias.to(tl.float32) * shares[slot]

    # In a step, a thread has one run of 32 codes in each row: a scale, and four words.
    threads = tl.arange(0, WARPS * 32)[None, :]
    words, values = tl.arange(0, WARPS * 128)[None, :], tl.arange(0, WARPS * 256)[None, :]
    experts, word_experts = _spread(ids, 32, WARPS), _spread(ids, 128, WARPS)
    Scales += (experts.to(tl.int64) * N + first) * (K // 32) + threads % 32
    Words = W.to(tl.pointer_type(tl.int32))
    Words += (word_experts.to(tl.int64) * N + first) * (K // 8) + words % 128
    X += values // 256 * K + values // 8 % 32 * 32 + values % 8
    sums = tl.zeros((ROWS, WARPS * 32), tl.float32)
    for step in range((K + 1023) // 1024):
        runs = K // 32 - step * 32
        live = (word_experts >= 0) & (words // 4 % 32 < runs)
        codes = dealt(tl.load(Words + step * 128 + rows[:, None] * (K // 8), live, 0), 4)
        live = (experts >= 0) & (threads % 32 < runs)
        scales = tl.load(Scales + step * 32 + rows[:, None] * (K // 32), live, 0)
        live = (_spread(ids, 256, WARPS) >= 0) & (values // 8 % 32 < runs)
        unscaled = tl.zeros(sums.shape, tl.float32)
        for word in tl.static_range(4):
            x = tl.load(X + step * 1024 + word * 8, live, 0.0)
            unscaled = add_fp4(unscaled, codes[word], x.to(tl.float32))
        sums += unscaled * HALF_SHIFT * decode_e8m0(scales)
    out += tl.sum(sums * _spread(shares, 32, WARPS), 1)
    if Shares is None:
        gate, up = out.reshape(ROWS // 2, 2).split()
        out = gated(gate, up, limit, ACTIVATION)
    WIDTH: tl.constexpr = N // 2 if Shares is None else N
    columns = tile * out.shape[0] + tl.arange(0, out.shape[0])
    tl.store(Out + unit * WIDTH + columns, narrow(out, Out.dtype.element_ty))


def for_few_tokens(call: Experts, expert_ids: Tensor, b_up: Tensor | None) -> Tensor | None:
    """The layer's result, if this kernel suits the call."""
    hidden, expert_weights, up, down, b_down, activation = call[:6]
    if not (_suits(up) and _suits(down) and activation.gated and expert_ids.numel()):
        return None
    size = hidden.element_size()
    problem = Problem(expert_ids.numel(), len(up.data), 2 * down.columns, up.columns, size, size)
    kernel, tiles = choose("mxfp4_layer", problem, gpu_of(hidden))
    if kernel != "few_tokens" or expert_ids.shape[1] > MOST_SLOTS:
        return None
    small = hidden, expert_ids, expert_weights, b_up, b_down
    dense = tuple(None if x is None else x.contiguous() for x in small)
    return _layer(dense, up, down, activation, tiles)


def _suits(w: Operand) -> bool:
    if w.format != ("mx", "e2m1", "") or w.scales is None:
        return False
    dense = w.data.is_contiguous() and w.scales.is_contiguous()
    return dense and tma_ready(w.data) and w.columns % 32 == 0


@planned
def _layer(
    dense: tuple[Any, ...], up: Operand, down: Operand, activation: Activation, tiles: Tiles
) -> Tensor:
    hidden, ids, shares, b_up, b_down = dense
    (T, k), E, D, width = ids.shape, len(up.data), up.columns, down.columns
    inner, out = allocate(hidden, T * k, width), allocate(hidden, T, D)
    launch(
        few_tokens_kernel,
        (2 * width // tiles.columns, T * k),
        *(hidden, ids, None, up.data, up.scales, b_up, inner, E, limit_of(activation)),
        *(2 * width, D, k, activation.name, tiles.columns, 1),
        num_warps=1,
        maxnreg=tiles.registers,
    )
    launch(
        few_tokens_kernel,
        (2 * D // tiles.columns, T),
        *(inner, ids, shares, down.data, down.scales, b_down, out, E, None),
        *(D, width, k, "", tiles.columns // 2, power_of_2(k)),
        num_warps=power_of_2(k),
        maxnreg=tiles.registers,
    )
    return out
