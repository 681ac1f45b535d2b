"""What the delta rule's Gluon kernels share: tiles, vectors with a number a token, and products."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from mixkern._device.addressing import read
from mixkern._device.hopper import describe, mma_layout, stacked
from mixkern._versions.triton import reinterpret, sync_partition, tma_store
from mixkern.ops.delta_rule.kernels.chunks import FROM_START
from mixkern.ops.delta_rule.kernels.decays import logs_of
from mixkern.ops.delta_rule.kernels.hopper_ragged import SIDE, describe_ragged
from mixkern.ops.delta_rule.kernels.scaling import split_norms
from mixkern.ops.delta_rule.kernels.trails import Trail

SQUARE = gl.constexpr(mma_layout(64))
DOWN = gl.constexpr(gl.SliceLayout(1, SQUARE.value))
ACROSS = gl.constexpr(gl.SliceLayout(0, SQUARE.value))
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))

# A chunk's vectors are the first five planes of `Chunks.gates`, and then these.
LOGS, BETA, READ, VECTORS = (gl.constexpr(i) for i in range(5, 9))  # READ is m


def describe_trail(trail: Trail, K: int, V: int, keys: int, values: int) -> tuple[Any, Any]:
    """Descriptors of its tokens and of its states."""
    states = trail.saved.states.pointer
    return (
        describe_ragged(trail.tokens.pointer, values, V),
        describe(states, (1, 1, values, keys), (*states.shape[:3], K)),
    )


@gluon.jit
def state_at(slot: gl.tensor, head: gl.tensor, channel: gl.tensor) -> gl.tuple:
    """Slot −1 lies past the end, where a load gives 0 and a store does nothing."""
    return gl.where(slot < 0, 1 << 30, slot), head, channel, 0


@gluon.constexpr_function
def tall(columns: int, warps: int) -> gl.NVMMADistributedLayout:
    """The layout of a product in which each warpgroup has SIDE rows of its own."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.jit
def make_tiles(source: tma.tensor_descriptor, SLOTS: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = stacked(SLOTS, source.block_shape)
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def make_squares(SLOTS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float16, [SLOTS, SIDE, SIDE], SWIZZLED)


@gluon.jit
def make_vectors(COUNT: gl.constexpr, LENGTH: gl.constexpr = SIDE) -> gl.shared_memory_descriptor:
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.float32, [COUNT, LENGTH], PLAIN)


@gluon.constexpr_function
def _last_two(shape: list[int]) -> list[int]:
    return list(shape)[-2:]


@gluon.jit
def tile_of(tiles: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.shared_memory_descriptor:
    return tiles.index(slot).reshape(_last_two(tiles.shape))


@gluon.jit
def scaled_of(tiles: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.shared_memory_descriptor:
    """A tile of queries or keys after `scale_tile`."""
    return reinterpret(tiles.index(slot), gl.float16, _last_two(tiles.shape), SWIZZLED)


@gluon.jit
def block_of(tile: gl.shared_memory_descriptor, target: tma.tensor_descriptor) -> Any:
    """A tile as a copy to `target` takes it."""
    return reinterpret(tile, target.dtype, target.block_shape, target.layout)


@gluon.jit
def halves(x: gl.tensor) -> gl.tensor:
    """x in float16. After a select or before a sum, Triton's own cast converts one at a time."""
    return gl.inline_asm_elementwise(
        "cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [x], gl.float16, is_pure=True, pack=2
    )


@gluon.jit
def widen(x: gl.tensor) -> gl.tensor:
    """x in float32, with two instructions to a pair of bfloat16s where Triton takes three."""
    if x.dtype == gl.bfloat16:
        PTX: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        bits = gl.inline_asm_elementwise(PTX, "=&r,=r,r", [x], gl.int32, is_pure=True, pack=2)
        return bits.to(gl.float32, bitcast=True)
    else:
        return x.to(gl.float32)


@gluon.jit
def opaque(x: gl.tensor) -> gl.tensor:
    """x, here and no earlier. The compiler would move more out of loops than registers can keep."""
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [x], gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def scale_tile(
    tiles: gl.shared_memory_descriptor, slot: gl.tensor, NORMALIZE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Scale queries or keys to float16 in place, and return their `split_norms`."""
    tile = tile_of(tiles, slot)
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0])
    x = widen(tile.load(mma_layout(tile.shape[1]) if gl.num_warps() == 4 else ROWS))
    power, factor = split_norms(x, NORMALIZE)
    scaled_of(tiles, slot).store(halves(x * power[:, None]))  # each warp its own rows
    if gl.num_warps() == 4:
        power, factor = gl.convert_layout(power, DOWN), gl.convert_layout(factor, DOWN)
    return power, factor


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def gates_of(
    g: gl.tuple, beta: gl.tuple, piece: gl.tuple, start: gl.tensor, head: gl.tensor
) -> gl.tuple:
    """A chunk's vectors from FROM_START to BETA. Each warp works out all of them."""
    tokens = start + gl.arange(0, SIDE, gl.BlockedLayout([2], [32], [gl.num_warps()], [0]))
    where, live = (piece.row, tokens, head), tokens < piece.stop
    rates = read(beta, where, live)
    # At worst these sums round by as much as a float16 operand does, so they are not split.
    logs = gl.associative_scan(logs_of(read(g, where, live & (tokens > piece.first))), 0, _add)
    whole = gl.sum(gl.where(tokens == start + SIDE - 1, logs, 0.0), 0)
    return gl.exp2(logs), gl.exp2(whole - logs), logs, rates


@gluon.jit
def put_vectors(vectors: gl.shared_memory_descriptor, first: gl.tensor, values: gl.tuple) -> None:
    for i in gl.static_range(len(values)):
        vectors.index(first + i).store(values[i])


@gluon.jit
def down(vectors: gl.shared_memory_descriptor, index: gl.tensor) -> gl.tensor:
    return vectors.index(index).load(DOWN)


@gluon.jit
def along(vectors: gl.shared_memory_descriptor, index: gl.tensor) -> gl.tensor:
    COLUMNS: gl.constexpr = gl.SliceLayout(0, tall(vectors.shape[1], gl.num_warps()))
    return vectors.index(index).load(COLUMNS)[None, :]


@gluon.jit
def whole_decay(vectors: gl.shared_memory_descriptor, first: gl.tensor) -> gl.tensor:
    """Tokens past the end of a sequence have no gate, so the last entry serves every chunk."""
    ROWS: gl.constexpr = gl.SliceLayout(1, tall(SIDE, gl.num_warps()))
    return vectors.index(first + FROM_START).slice(SIDE - 1, 1).load(ROWS)


@gluon.jit
def places() -> tuple[gl.tensor, gl.tensor]:
    """A pair's later token and its earlier one."""
    return gl.arange(0, SIDE, DOWN)[:, None], gl.arange(0, SIDE, ACROSS)[None, :]


@gluon.jit
def sides(step: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Two sides that compare as t and s do: one register of the thread's, and constants."""
    t, s = places()
    return (t & ~8) - (s & 6) + (opaque(step) >> 31), (s & ~6) - (t & 8)


@gluon.jit
def decays_of(vectors: gl.shared_memory_descriptor, first: gl.tensor) -> gl.tensor:
    """D, which is 0 above the diagonal."""
    t, s = sides(first)
    logs = down(vectors, first + LOGS)[:, None] - along(vectors, first + LOGS)
    return gl.where(t >= s, gl.exp2(logs), 0.0)


@gluon.jit
def times_rows(x: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return x * gl.convert_layout(factors, gl.SliceLayout(1, x.type.layout))[:, None]


@gluon.jit
def operand(x: gl.tensor, COLUMNS: gl.constexpr = SIDE) -> gl.tensor:
    """x as the left factor of a product with so many columns."""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, tall(COLUMNS, gl.num_warps()), 2)
    return gl.convert_layout(x if x.dtype == gl.float16 else halves(x), LEFT)


@gluon.jit
def begin(left: gl.base_value, right: gl.shared_memory_descriptor, acc: gl.tensor = None) -> Any:
    """Start acc + left @ right. Name a `left` in registers in the wait, to keep them reserved."""
    if acc is None:
        COLUMNS: gl.constexpr = right.shape[1]
        ROWS: gl.constexpr = left.shape[0]
        unused = gl.zeros((ROWS, COLUMNS), gl.float32, tall(COLUMNS, gl.num_warps()))
        return hopper.warpgroup_mma(left, right, unused, use_acc=False, is_async=True)
    else:
        return hopper.warpgroup_mma(left, right, acc, is_async=True)


@gluon.jit
def product(
    left: gl.base_value, right: gl.shared_memory_descriptor, acc: gl.tensor = None
) -> gl.tensor:
    return hopper.warpgroup_mma_wait(0, deps=(begin(left, right, acc), left))[0]


@gluon.jit
def publish() -> None:
    """Let this partition's products and copies see what all its warps wrote to shared memory."""
    hopper.fence_async_shared()
    sync_partition()


@gluon.jit
def await_slot(barriers: gl.shared_memory_descriptor, step: gl.tensor, FREE: gl.constexpr) -> Any:
    """Wait until the step's slot is filled or, if FREE, until its last user is done. Returns it."""
    count = gl.to_tensor(step).to(gl.uint32)
    slot = opaque((count % barriers.shape[0]).to(gl.int32))
    mbarrier.wait(barriers.index(slot), ((count // barriers.shape[0] + FREE) & 1).to(gl.int32))
    return slot


@gluon.jit
def send(
    target: tma.tensor_descriptor,
    place: gl.tuple,
    staging: gl.shared_memory_descriptor,
    x: gl.tensor,
    TRANSPOSE: gl.constexpr,
    OTHERS: gl.constexpr,
) -> None:
    """Store x through `staging`. OTHERS stores have been started since its last one."""
    tile, x = reinterpret(staging, target.dtype, staging.shape, SWIZZLED), x.to(target.dtype)
    if TRANSPOSE:
        tile = tile.permute((1, 0))
    tma.store_wait(OTHERS)
    sync_partition()
    tile.store(x)
    publish()
    tma_store(target, place, block_of(staging, target))
