"""Which kernel runs a pass of attention, and with which tiles."""

import math
from collections.abc import Container
from typing import Any, Literal, NamedTuple

from mixkern._device.gpu import Gpu, cdiv, chooser, power_of_2
from mixkern.ops.attention.paged.kernels.configs import FEW_ROWS

NARROW = 512  # a window of at most this many keys is mostly edges
# With fewer logits a call is over before the host has built the Hopper kernel's descriptors.
HOPPER_LOGITS = 2**24
HOPPER_ROWS = 64  # with fewer, the Hopper kernel's tiles would be mostly empty
WIDE_QUERIES = 32  # likewise for wide heads, whose tiles hold the tokens of one head
DECODE_ROWS = 128  # a call with more rows per KV head has better kernels than the decode one
DECODE_KEYS = 1024  # and one with fewer keys is over before that kernel's second launch
SHORT_KEYS = 1024  # with so few, a third warpgroup's rows would be mostly masked
IN_STEP = 4096  # with more keys, what a lane's backward pass walks over does not stay in L2
L2_BYTES = 2**25  # how much of Hopper's L2 cache the keys and values in use may fill
# The other fields of each WidePass. Every one of them fills shared memory.
WIDE_PASSES = {
    "out": (64, 2, 5, 6),
    "q": (32, 2, 6, 9),
    "k": (32, 2, 6, 9),
    "v": (64, 2, 5, 6),
}
# cuDNN builds a plan for each new shape, so it gets only lengths that are multiples of this. A rule
# that counted calls instead would change a shape's results midway through a run.
CUDNN_STEP = 256
# On short rows its gain grows with the queries of all heads. With fewer, its host time is more.
CUDNN_QUERIES = 2**18
CUDNN_GROUPED = 192  # below this head size, it loses by writing dk and dv for each query head
# By the head sizes, the lengths at which cuDNN is faster on Hopper: forward and backward.
CUDNN_LENGTHS: dict[tuple[int, int], tuple[Container[int], ...]] = {
    (64, 64): (range(1025), ()),
    (80, 80): (range(513), range(513)),
    (96, 96): (range(513), range(513)),
    (128, 128): (range(513), ()),
    (192, 128): ((), range(8192, 2**31)),
}


class Plain(NamedTuple):
    """Self-attention with no option but `causal`."""

    batch: int
    length: int
    heads: int
    group: int
    dim: int
    v_dim: int
    element_bytes: int
    causal: bool


class Problem(NamedTuple):
    """In a packed row, `rows` and `keys` are those of a typical sequence."""

    lanes: int  # batch rows × KV heads
    length: int  # of a batch row's keys
    rows: int  # of one KV head: queries × group
    group: int
    keys: int  # the most that one query sees
    windowed: bool
    dim: int
    v_dim: int
    element_bytes: int
    biased: bool
    packed: bool
    dropout: bool
    tiled: bool  # whether it has HOPPER_LOGITS, and descriptors can address its tensors

    @property
    def narrow(self) -> bool:
        return self.windowed and self.keys <= NARROW

    @property
    def tail(self) -> int:
        """The columns that follow 128, where that saves padding the heads to 256."""
        return 64 if self.v_dim <= 128 < self.dim <= 192 else 0

    @property
    def wide(self) -> bool:
        """Whether one warpgroup's registers cannot hold a tile of results."""
        return max(self.dim, self.v_dim) > 256


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    split: bool  # whether steps that need no mask get a loop of their own
    dim: int
    v_dim: int


class Pipeline(NamedTuple):
    warpgroups: int
    stages: int
    q_stages: int
    take_turns: bool
    hold_q: bool  # in registers
    lazy: bool  # whether most steps skip rescaling the sums
    math_registers: int  # of a thread that attends,
    load_registers: int  # and of one that loads


class Order(NamedTuple):
    """How a Gluon kernel's programs get their tiles: see `hopper_tickets`."""

    programs: int
    drawn: bool
    section_heads: int  # KV heads that are worked on together, if tiles are not drawn


class HopperTiles(NamedTuple):
    pipeline: Pipeline
    keys: int
    pack: int  # heads in a tile
    dim: int
    tail: int  # more columns of q and k, or 0
    v_dim: int
    registers: int  # of a thread at the launch
    order: Order


class BackwardTiles(NamedTuple):
    """In both kernels a program holds `rows` of one side, and walks over `columns` a step."""

    rows: int
    columns: int
    warps: int
    stages: int
    across_heads: bool  # whether neighbouring programs take the same tokens, not the same head
    dim: int
    v_dim: int


class HopperPass(NamedTuple):
    gives: str  # whose gradients: "q", "k", "v", "kv" or "qkv"
    columns: int
    stages: int
    held_stages: int
    second_stages: int = 0  # if the second walked tensor has a ring of its own
    staged: bool = False  # whether there is room to pass the results through shared memory


class HopperBackwardTiles(NamedTuple):
    passes: tuple[HopperPass, ...]
    dim: int
    tail: int  # more columns of q and k, or 0
    v_dim: int
    order: Order

    @property
    def sums_dq(self) -> bool:
        return self.passes[0].gives == "qkv"


class WidePass(NamedTuple):
    """The last three fields count pieces, of 128 columns."""

    gives: str  # "out", or whose gradient: "q", "k" or "v"
    columns: int
    in_registers: int  # of the held rows
    scored_slots: int
    summed_slots: int


class WideTiles(NamedTuple):
    passes: tuple[WidePass, ...]
    section_heads: int
    programs: int


class Choice(NamedTuple):
    kernel: Literal["triton", "hopper", "wide", "decode"]
    tiles: Any  # that kernel's, for the pass. The decode kernel's are paged attention's to choose
    head_splits: int = 1  # programs that share a group's heads, for the keys' gradients


@chooser
def choose(
    problem: Problem, gpu: Gpu, backward: bool = False, deterministic: bool = False
) -> Choice:
    hopper = problem.tiled and gpu.hopper and _suits_hopper(problem)
    wide = hopper and problem.wide
    if backward:
        splits = head_splits(problem.group, problem.lanes * problem.length, gpu)
        if wide:
            return Choice("wide", wide_tiles(problem, gpu, "q", "k", "v"), splits)
        if hopper and not problem.narrow:  # its tiles are too tall for a narrow window
            return Choice("hopper", hopper_backward_tiles(problem, gpu, deterministic), splits)
        return Choice("triton", backward_tiles(problem, gpu), splits)
    if _suits_decode(problem, gpu):
        return Choice("decode", None)
    if wide:
        return Choice("wide", wide_tiles(problem, gpu, "out"))
    if hopper:
        return Choice("hopper", hopper_tiles(problem, gpu))
    return Choice("triton", tiles(problem, gpu))


@chooser
def prefer_cudnn(problem: Plain, gpu: Gpu, backward: bool) -> bool:
    """Whether cuDNN takes the pass, if PyTorch's switches and the strides allow it."""
    batch, length, heads, group, dim, v_dim, element_bytes, _ = problem
    if not gpu.hopper or element_bytes != 2 or batch * heads * length < CUDNN_QUERIES:
        return False
    if backward and group > 1 and dim < CUDNN_GROUPED:
        return False
    return length in CUDNN_LENGTHS.get((dim, v_dim), ((), ()))[backward]


def _suits_hopper(problem: Problem) -> bool:
    return (
        problem.rows >= HOPPER_ROWS
        and problem.element_bytes == 2
        and not problem.biased
        and problem.v_dim % 8 == 0  # the output's rows
        and (not problem.wide or problem.rows >= WIDE_QUERIES * problem.group)
    )


def _suits_decode(problem: Problem, gpu: Gpu) -> bool:
    """Whether the call is a decode step, or cannot fill the chip."""
    if problem.biased or problem.packed or problem.dropout or problem.keys < DECODE_KEYS:
        return False
    few = problem.lanes * cdiv(problem.rows, 64) <= 2 * gpu.multiprocessors
    return problem.rows <= (DECODE_ROWS if few else FEW_ROWS)


def tiles(problem: Problem, gpu: Gpu) -> Tiles:
    widest = power_of_2(max(problem.dim, problem.v_dim), 16)
    # Unaligned keys and values take turns at one shared address, so they need the same swizzle:
    # see tests/ptxas_fault.py. From 64 columns on, all widths have the same.
    dim, v_dim = (power_of_2(size, min(widest, 64)) for size in (problem.dim, problem.v_dim))
    if problem.element_bytes == 4:
        shape = (64, 32, 4, 2) if widest <= 64 else (4096 // widest, 4096 // widest, 4, 1)
    elif problem.wide:
        if gpu.capability == 90 and problem.rows > 32 and not problem.biased:
            shape = (64, 32, 8, 2)
        else:
            shape = (16 if problem.rows <= 16 else 32, 32 if gpu.roomy else 16, 8, 2)
    elif problem.rows <= 16:
        shape = (16, 64 if widest <= 128 else 32, 4, 3 if gpu.roomy else 2)
    elif widest > 128:
        shape = (64, 32, 4, 2) if gpu.roomy else (32, 32, 4, 2)
    elif problem.narrow or problem.biased:
        shape = (64, 32, 4, 3)
    elif widest <= 64:
        shape = (64, 64, 4, 3)
    else:
        shape = (128, 64, 8, 3 if gpu.roomy else 2)
    split = not (problem.narrow or problem.biased or problem.element_bytes == 4)
    return Tiles(*shape, split, dim, v_dim)


def hopper_tiles(problem: Problem, gpu: Gpu) -> HopperTiles:
    v_dim = power_of_2(problem.v_dim, 64)
    dim = power_of_2(problem.dim, v_dim)  # the queries' tile also stages the output
    if problem.tail:
        dim, shape = 128, (2, 128, 2, 1, True, 1)
    elif dim == 256:
        shape = (2, 64, 2, 1, False, 1)
    elif dim == 128:
        shape = (2, 128, 2, 2, True, 1)
    elif problem.narrow:  # tiles are short, so one program's start hides behind another's work
        shape = (2, 32, 6, 3, False, 2)
    elif problem.keys <= SHORT_KEYS:
        shape = (2, 128, 4, 3, True, 1)
    else:
        shape = (3, 128, 3, 2, True, 1)
    warpgroups, keys, stages, q_stages, take_turns, resident = shape
    # The loader counts as a warpgroup, and hands the others all but 32 or 40 of its registers.
    share = 512 // (resident * (warpgroups + 1)) // 8 * 8
    gift = (share - 32) // warpgroups // 8 * 8
    registers = share + gift, share - gift * warpgroups
    hold_q, lazy = (warpgroups, keys) == (2, 128), dim <= 128
    pipeline = Pipeline(warpgroups, stages, q_stages, take_turns, hold_q, lazy, *registers)
    drawn = warpgroups == 2  # with three, a causal pass is up to a fifth slower so
    order = Order(resident * gpu.multiprocessors, drawn, heads_in_cache(problem))
    return HopperTiles(
        pipeline, keys, math.gcd(problem.group, 8), dim, problem.tail, v_dim, share, order
    )


def backward_tiles(problem: Problem, gpu: Gpu) -> BackwardTiles:
    dim, v_dim = power_of_2(problem.dim, 16), power_of_2(problem.v_dim, 16)
    widest = max(dim, v_dim)
    if problem.element_bytes == 4:
        shape = (32, 32, 4, 1) if widest <= 64 else (16, 16, 4, 1)
    elif problem.wide:
        shape = (32, 16 if problem.biased else 32, 8, 2) if gpu.roomy else (16, 16, 4, 2)
    elif widest > 128:
        shape = (32, 32, 4, 2 if gpu.roomy else 1)
    elif widest > 64 or problem.narrow or problem.biased:
        shape = (64, 32, 4, 2 if widest > 64 else 3)
    else:
        shape = (64, 64, 4, 3)
    return BackwardTiles(*shape, problem.narrow, dim, v_dim)


def hopper_backward_tiles(problem: Problem, gpu: Gpu, deterministic: bool) -> HopperBackwardTiles:
    dim, v_dim, tail = power_of_2(problem.dim, 64), power_of_2(problem.v_dim, 64), problem.tail
    passes: tuple[HopperPass, ...]
    if tail:
        dim = 128
        passes = HopperPass("q", 64, 2, 1, staged=True), HopperPass("kv", 32, 4, 1, staged=True)
    elif max(dim, v_dim) == 256:  # a warpgroup's registers hold only one gradient
        passes = (
            HopperPass("q", 64, 2, 1, 1),
            HopperPass("k", 64, 2, 1, 1),
            HopperPass("v", 64, 2, 1, staged=True),
        )
    elif dim == v_dim and not deterministic:
        passes = (HopperPass("qkv", 8192 // dim, 2, 1, staged=True),)
    elif max(dim, v_dim) == 128:
        passes = HopperPass("q", 128, 2, 1), HopperPass("kv", 64, 4, 1)
    else:
        passes = HopperPass("q", 128, 4, 2), HopperPass("kv", 128, 4, 2)
    in_step = problem.keys > IN_STEP and not problem.packed and not tail
    order = Order(gpu.multiprocessors, not in_step, heads_in_cache(problem))
    return HopperBackwardTiles(passes, dim, tail, v_dim, order)


def wide_tiles(problem: Problem, gpu: Gpu, *results: str) -> WideTiles:
    passes = tuple(WidePass(gives, *WIDE_PASSES[gives]) for gives in results)
    return WideTiles(passes, heads_in_cache(problem), gpu.multiprocessors)


def head_splits(group: int, keys: int, gpu: Gpu) -> int:
    """Into how many parts to cut each group of heads, so that few keys still fill the chip."""
    enough = 3 * 128 * gpu.multiprocessors  # three waves of the tallest tiles
    return next((n for n in range(1, group) if group % n == 0 and keys * n >= enough), group)


def heads_in_cache(problem: Problem) -> int:
    """How many heads' walks over one tile's columns fit L2 together."""
    return max(L2_BYTES // (problem.keys * (problem.dim + problem.v_dim) * 2), 1)
