"""What the Gluon products share for turning 4-bit codes into bfloat16, two in a register."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

NVFP4_SHIFT = gl.constexpr(8)  # its largest scale is under 2^9
_TIMES = gl.constexpr("mul.rn.bf16x2 $0, $1, $3;")
_TWO_STEPS = """{
    .reg .b32 code;
    mov.b32 code, %s;
    %s.rn.bf16x2 code, $1, code;
    mul.rn.bf16x2 $0, code, $3;
}"""
_LESS_136_TIMES = gl.constexpr(_TWO_STEPS % ("0x43084308", "sub"))
_BY_2_TO_126_TIMES = gl.constexpr(_TWO_STEPS % ("0x7E807E80", "mul"))


@gluon.jit
def scale_pairs(given: gl.tensor, shift: gl.tensor, SCALING: gl.constexpr) -> gl.tensor:
    """Each stored scale as bfloat16, twice in a register.

    FP4's are times 2^(126 − shift), since a code's bits read as its value times 2^-126.
    With a shift of 126, `scaled` has to undo that.
    """
    if SCALING == "mx":
        field = given.to(gl.int32) + 126 - shift
        bits = gl.where(given == 255, 0x7FFF, gl.where(field == 0, 0x40, gl.maximum(field, 0) << 7))
    elif SCALING == "nvfp4":
        value = given.to(gl.float8e4nv, bitcast=True).to(gl.float32) * 2.0 ** (126 - NVFP4_SHIFT)
        bits = value.to(gl.int32, bitcast=True) >> 16 & 0xFFFF
    else:
        bits = given.to(gl.float32).to(gl.bfloat16).to(gl.uint16, bitcast=True).to(gl.int32)
    return bits * 0x10001


@gluon.jit
def code_pairs(nibbles: gl.tensor, ELEMENT: gl.constexpr, HIGH: gl.constexpr = False) -> gl.tensor:
    """What `scaled` takes, of the low or the high nibble of each half's low byte."""
    if ELEMENT == "int4":  # 128 + the stored code
        return (nibbles >> (4 if HIGH else 0)) & 0x000F000F | 0x43004300
    else:
        # A product makes two shifted copies of each nibble: the magnitude is kept from one, and the
        # sign from the other.
        kept = nibbles & (0x00F000F0 if HIGH else 0x000F000F)
        return kept * (0x0104 if HIGH else 0x1040) & 0x81C081C0


@gluon.jit
def scaled(
    codes: gl.tensor, scales: gl.tensor, ELEMENT: gl.constexpr, UNDO: gl.constexpr = False
) -> gl.tensor:
    """An MMA's left operand, from tensors in its layout that hold each pair twice."""
    PTX: gl.constexpr = (
        _LESS_136_TIMES if ELEMENT == "int4" else _BY_2_TO_126_TIMES if UNDO else _TIMES
    )
    return gl.inline_asm_elementwise(PTX, "=r,r,r,r,r", [codes, scales], gl.bfloat16, True, 2)


@gluon.jit
def _twice(pairs: gl.tensor, LEFT: gl.constexpr) -> gl.tensor:
    x = gl.join(pairs, pairs).reshape([pairs.shape[0], 2 * pairs.shape[1]])
    return gl.convert_layout(x, LEFT, assert_trivial=True)


@gluon.jit
def decode_bytes(
    codes: gl.tensor,
    scales: gl.tensor,
    LEFT: gl.constexpr,
    ELEMENT: gl.constexpr,
    UNDO: gl.constexpr,
) -> gl.tensor:
    """The left operand, of codes and `scale_pairs` in shared memory. A byte is one of its pairs."""
    COLUMNS: gl.constexpr = codes.shape[0]
    BYTES: gl.constexpr = codes.shape[1]
    BLOCKS: gl.constexpr = scales.shape[1]
    by_byte = (
        gl.zeros([COLUMNS, 2 * BYTES], gl.uint32, LEFT).reshape([COLUMNS, BYTES, 2]).split()[0]
    )
    pairs = code_pairs(codes.load(by_byte.type.layout).to(gl.uint32) * 0x1001, ELEMENT)
    by_block = by_byte.reshape([COLUMNS, BLOCKS, BYTES // BLOCKS])
    by_block += scales.load(gl.SliceLayout(2, by_block.type.layout))[:, :, None]
    return scaled(_twice(pairs, LEFT), _twice(by_block.reshape(pairs.shape), LEFT), ELEMENT, UNDO)
