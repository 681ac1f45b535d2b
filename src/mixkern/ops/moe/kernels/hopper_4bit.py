"""16-bit rows times 4-bit weights on Hopper, in Gluon.

A thread turns a word of eight codes into four registers of the MMA's left operand, in about 17
instructions. That leaves each run of 32 in another order, which the rows are given beforehand.
Several programs share a multiprocessor, so one decodes while the others wait or multiply.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from mixkern._device.arithmetic import relu
from mixkern._device.gpu import cdiv
from mixkern._device.plans import launch
from mixkern._versions.triton import copy_to_shared, reinterpret, sync_partition
from mixkern.ops.moe.kernels.activations import Epilogue, gated, in_halves, marked
from mixkern.ops.moe.kernels.configs import Tiles
from mixkern.ops.moe.kernels.groups import find_tile, group_lanes, most_row_tiles
from mixkern.ops.moe.kernels.hopper_codes import NVFP4_SHIFT, code_pairs, scale_pairs, scaled
from mixkern.ops.moe.kernels.rows import shuffled
from mixkern.ops.quant.kernels.values import as_factors
from mixkern.ops.quant.operands import Operand


def multiply(
    x: Tensor,
    tokens: Tensor | None,
    w: Operand,
    sizes: Tensor,
    epilogue: Epilogue,
    activation: str,
    tiles: Tiles,
) -> None:
    M, (E, N, row_bytes) = len(epilogue.out), w.data.shape
    launch(
        hopper_4bit_kernel,
        (most_row_tiles(M, E, tiles.rows) * cdiv(N, tiles.columns),),
        *(shuffled(x), tokens, w.data, w.scales, w.factors, sizes, epilogue, E, M, N, row_bytes),
        *(
            1 if w.factors is None else w.factors.shape[1],
            *w.format,
            activation,
            tiles,
            group_lanes(E),
        ),
        num_warps=tiles.warps,
        maxnreg=tiles.registers,
    )


@gluon.constexpr_function
def _in_runs(columns: int, run: int, warps: int) -> gl.BlockedLayout:
    """Each thread has `run` neighbours in a row, and the next thread has the next ones."""
    across = min(columns // run, 32)
    return gl.BlockedLayout([1, run], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def _swizzled(row_bytes: int, element_bytes: int) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(16 // element_bytes, 128 // row_bytes, row_bytes // 16, [1, 0])


@gluon.jit
def _columns(
    column_tile: gl.tensor, places: gl.tensor, N: gl.tensor, ACTIVATION: gl.constexpr
) -> gl.tensor:
    """A gate is followed by its up. Past the end the last column repeats."""
    columns = gl.minimum(column_tile * places.shape[0] + places, N - 1)
    return columns // 2 + columns % 2 * (N // 2) if in_halves(ACTIVATION) else columns


@gluon.jit
def _fetch(
    buffers: gl.shared_memory_descriptor,
    rows: gl.tensor,
    live: gl.tensor,
    width: gl.tensor,
    step: gl.tensor,
) -> None:
    """Start copying a step's part of these rows, with zeros past their width."""
    STEP: gl.constexpr = buffers.shape[2]
    columns = step * STEP + gl.arange(0, STEP, gl.SliceLayout(0, rows.type.layout))[None, :]
    slot = buffers.index(step % buffers.shape[0])
    copy_to_shared(slot, rows + columns, live & (columns < width))


@gluon.jit
def _spread(pairs: gl.tuple, LEFT: gl.constexpr) -> gl.tensor:
    """Put each word's four pairs at their places in the left operand, once for each half."""
    COLUMNS: gl.constexpr = pairs[0].shape[0]
    RUNS: gl.constexpr = pairs[0].shape[1] // 4
    x = gl.join(gl.join(pairs[0], pairs[2]), gl.join(pairs[1], pairs[3]))
    x = gl.join(x, x).reshape([COLUMNS, RUNS, 4, 4, 2]).permute((0, 1, 3, 2, 4))
    return gl.convert_layout(x.reshape([COLUMNS, RUNS * 32]), LEFT, assert_trivial=True)


@gluon.jit
def _decode(
    stored: gl.tensor, scales: gl.tensor, LEFT: gl.constexpr, ELEMENT: gl.constexpr
) -> gl.tensor:
    """The values of a step's words and scales, both in shared memory."""
    COLUMNS: gl.constexpr = stored.shape[0]
    WORDS: gl.constexpr = stored.shape[1]
    BLOCKS: gl.constexpr = scales.shape[1]
    # Undoing `_spread` gives the layout in which no word has to leave its thread.
    by_word = gl.zeros([COLUMNS, WORDS * 8], gl.int32, LEFT).reshape([COLUMNS, WORDS // 4, 4, 4, 2])
    by_word = by_word.permute((0, 1, 3, 2, 4)).reshape([COLUMNS, WORDS, 2, 2, 2])
    by_word = by_word.split()[0].split()[0].split()[0]
    words = stored.load(by_word.type.layout)
    by_block = by_word.reshape([COLUMNS, BLOCKS, WORDS // BLOCKS])
    by_block += scales.load(gl.SliceLayout(2, by_block.type.layout))[:, :, None]
    scale = by_block.reshape([COLUMNS, WORDS])
    pairs = (
        code_pairs(words, ELEMENT),
        code_pairs(words, ELEMENT, True),
        code_pairs(words >> 8, ELEMENT),
        code_pairs(words >> 8, ELEMENT, True),
    )
    return scaled(_spread(pairs, LEFT), _spread((scale, scale, scale, scale), LEFT), ELEMENT)


@gluon.jit
def _sum(
    x: gl.tuple,
    w: gl.tuple,
    s: gl.tuple,
    shift: gl.tensor,
    SUM: gl.constexpr,
    SCALING: gl.constexpr,
    ELEMENT: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The tile's product times 2^−shift, and the largest of its MX scales but for NaN."""
    X, live, xs = x
    W, width, ws = w
    Scales, blocks, across, scales = s
    STAGES: gl.constexpr = ws.shape[0]
    COLUMNS: gl.constexpr = ws.shape[1]
    BYTES: gl.constexpr = ws.shape[2]
    ROWS: gl.constexpr = xs.shape[1]
    words = reinterpret(ws, gl.uint32, [STAGES, COLUMNS, BYTES // 4], _swizzled(BYTES, 4))
    for early in gl.static_range(STAGES - 1):
        _fetch(ws, W, True, width, early)
        _fetch(xs, X, live, 2 * width, early)
        async_copy.commit_group()
    codes = gl.load(Scales, blocks < across, 0)
    largest = gl.zeros_like(codes.to(gl.int32))
    acc = gl.zeros([COLUMNS, ROWS], gl.float32, SUM)
    for step in range((width + BYTES - 1) // BYTES):
        scales.store(scale_pairs(codes, shift, SCALING))
        if SCALING == "mx":
            largest = gl.maximum(largest, (codes.to(gl.int32) + 1) & 255)
        ahead = (step + 1) * scales.shape[1]
        codes = gl.load(Scales + ahead, ahead + blocks < across, 0)
        async_copy.wait_group(STAGES - 2)
        sync_partition()  # every warp's copies are in, and its last product is done
        left = _decode(words.index(step % STAGES), scales, gl.DotOperandLayout(0, SUM, 2), ELEMENT)
        sync_partition()  # every warp has read the scales, which the next step overwrites
        _fetch(ws, W, True, width, step + STAGES - 1)
        _fetch(xs, X, live, 2 * width, step + STAGES - 1)
        async_copy.commit_group()
        right = xs.index(step % STAGES).permute((1, 0))
        pending = hopper.warpgroup_mma(left, right, acc, is_async=True)
        acc, left = hopper.warpgroup_mma_wait(0, deps=(pending, left))
    async_copy.wait_group(0)
    sync_partition()  # the buffers are free
    return acc, gl.max(gl.max(largest, 1), 0) - 1


@gluon.jit
def _store(
    Out: gl.tensor,
    stride: gl.tensor,
    at: gl.tuple,
    column: gl.tensor,
    width: gl.tensor,
    x: gl.tensor,
) -> None:
    row, stop = at
    rows = row + gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))[:, None]
    columns = column + gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    pointers = Out + rows.to(gl.int64) * stride + columns
    gl.store(pointers, x.to(Out.dtype.element_ty), (rows < stop) & (columns < width))


@gluon.jit
def _finish(
    x: gl.tensor,
    epilogue: gl.tuple,
    at: gl.tuple,
    column: gl.tensor,
    N: gl.tensor,
    ACTIVATION: gl.constexpr,
) -> None:
    Out, Kept, limit = epilogue.out, epilogue.kept, epilogue.limit
    if in_halves(ACTIVATION) or ACTIVATION == "gpt_oss":
        gate, up = x.reshape([x.shape[0], x.shape[1] // 2, 2]).split()
        if Kept is not None:
            kept_gate, kept_up = marked(gate, -float("inf"), limit), marked(up, -limit, limit)
            if in_halves(ACTIVATION):
                _store(Kept, N, at, column // 2, N // 2, kept_gate)
                _store(Kept + N // 2, N, at, column // 2, N // 2, kept_up)
            else:
                _store(Kept, N, at, column, N, gl.join(kept_gate, kept_up).reshape(x.shape))
        _store(Out, N // 2, at, column // 2, N // 2, gated(gate, up, limit, ACTIVATION))
    else:
        if Kept is not None:
            _store(Kept, N, at, column, N, x)
        _store(Out, N, at, column, N, x if ACTIVATION == "" else relu(x) * relu(x))


@gluon.jit(
    do_not_specialize=["E", "M", "parts"], do_not_specialize_on_alignment=["Scales", "Factors"]
)
def hopper_4bit_kernel(
    X: gl.tensor,
    Tokens: gl.tensor,
    W: gl.tensor,
    Scales: gl.tensor,
    Factors: gl.tensor,
    Sizes: gl.tensor,
    epilogue: gl.tuple,
    E: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    row_bytes: gl.tensor,
    parts: gl.tensor,
    SCALING: gl.constexpr,
    ELEMENT: gl.constexpr,
    FACTOR: gl.constexpr,
    ACTIVATION: gl.constexpr,
    TILES: gl.constexpr,
    LANES: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = TILES.rows
    COLUMNS: gl.constexpr = TILES.columns
    DEPTH: gl.constexpr = TILES.depth
    WARPS: gl.constexpr = TILES.warps
    STAGES: gl.constexpr = TILES.stages
    BYTES: gl.constexpr = DEPTH // 2
    BLOCK: gl.constexpr = 16 if SCALING == "nvfp4" else 32
    BLOCKS: gl.constexpr = DEPTH // BLOCK
    SUM: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, ROWS, 16])
    FOR_X: gl.constexpr = _in_runs(DEPTH, 8, WARPS)
    FOR_W: gl.constexpr = _in_runs(BYTES, 16, WARPS)
    FOR_SCALES: gl.constexpr = _in_runs(BLOCKS, 1, WARPS)

    groups = gl.arange(0, LANES, gl.BlockedLayout([LANES // 32], [32], [WARPS], [0]))
    tile = find_tile(Sizes, E, M, (N + COLUMNS - 1) // COLUMNS, ROWS, groups)
    if tile.row >= tile.stop:
        return
    real, first_row = tile.group < E, tile.group.to(gl.int64) * N
    width = gl.where(real, row_bytes, 0)

    places = gl.arange(0, COLUMNS, gl.SliceLayout(1, FOR_W))
    W += (first_row + _columns(tile.column_tile, places, N, ACTIVATION))[:, None] * row_bytes
    rows = tile.row + gl.arange(0, ROWS, gl.SliceLayout(1, FOR_X))[:, None]
    live = rows < tile.stop
    X += (rows if Tokens is None else gl.load(Tokens + rows, live, 0)).to(gl.int64) * (
        2 * row_bytes
    )
    across = width // (BLOCK // 2)
    blocks = gl.arange(0, BLOCKS, gl.SliceLayout(0, FOR_SCALES))[None, :]
    columns = _columns(
        tile.column_tile, gl.arange(0, COLUMNS, gl.SliceLayout(1, FOR_SCALES)), N, ACTIVATION
    )
    Scales += (first_row + columns)[:, None] * across + blocks

    xs = gl.allocate_shared_memory(
        gl.bfloat16, [STAGES, ROWS, DEPTH], gl.NVMMASharedLayout(128, 16, 2)
    )
    ws = gl.allocate_shared_memory(
        gl.uint8,
        [STAGES, COLUMNS, BYTES],
        _swizzled(BYTES, 1),
    )
    scales = gl.allocate_shared_memory(
        gl.int32, [COLUMNS, BLOCKS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )
    x, w, s = (X, live, xs), (W, width, ws), (Scales, blocks, across, scales)
    acc, largest = _sum(x, w, s, 0, SUM, SCALING, ELEMENT)
    if SCALING == "mx":
        if largest > 128:  # a scale over 2 overflowed, which a trained model's never does
            acc, _largest = _sum(x, w, s, largest - 128, SUM, SCALING, ELEMENT)
            acc *= ((largest - 1) << 23).to(gl.float32, bitcast=True)
    own = _columns(tile.column_tile, gl.arange(0, COLUMNS, gl.SliceLayout(1, SUM)), N, ACTIVATION)
    if SCALING == "nvfp4":
        given = gl.load(Factors + tile.group.to(gl.int64) * parts + own // (N // parts), real, 1)
        acc *= as_factors(given, FACTOR)[:, None] * 2.0**NVFP4_SHIFT
    if epilogue.bias is not None:
        acc += gl.load(epilogue.bias + first_row + own, real, 0).to(gl.float32)[:, None]
    sums = gl.convert_layout(acc.permute((1, 0)), _in_runs(COLUMNS, 8, WARPS))
    _finish(sums, epilogue, (tile.row, tile.stop), tile.column_tile * COLUMNS, N, ACTIVATION)
