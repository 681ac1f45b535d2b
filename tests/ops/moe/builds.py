from unittest import mock

import torch

from mixkern import GroupedTensor, PackedWeight, grouped_matmul, moe_experts
from mixkern._core.checks import Arguments
from mixkern.ops.moe import kernels
from mixkern.ops.moe.inputs import Activation, operand_of
from mixkern.ops.quant.operands import Operand
from mixkern.ops.quant.packed import operand
from tests.ops.moe.cases import FORMATS
from tests.ops.packed import KINDS, packed

E, WIDTH = 4, 1024


def weights(format, dtype):
    if format is None:
        return torch.empty(E, WIDTH, WIDTH, dtype=dtype, requires_grad=True)
    if format in KINDS and format not in FORMATS:
        return packed(format, E, WIDTH, WIDTH, device="cpu")
    shapes = [(WIDTH, WIDTH)] * E
    return GroupedTensor.make_grouped_tensor_with_shapes(E, shapes, FORMATS[format]())


def product(rows, w_format=None, x_format=None, dtype=torch.bfloat16, backward=False):
    def call():
        x = torch.empty(E * rows, WIDTH, dtype=dtype, requires_grad=True)
        sizes = torch.full((E,), rows)
        if x_format:
            x = GroupedTensor.from_rows(x, sizes, FORMATS[x_format]())
        out = grouped_matmul(x, weights(w_format, dtype), sizes, backend="triton")
        if backward:
            out.backward(out)

    return f"{rows} rows of {x_format or dtype} times {w_format or dtype}", call


def training():
    hidden = torch.empty(2048, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    routing = torch.zeros(2048, 2, dtype=torch.int64), torch.empty(2048, 2)
    w_up = weights(None, torch.bfloat16)
    b_down = torch.empty(E, WIDTH, requires_grad=True)
    w_down = w_up.new_empty(E, WIDTH, WIDTH // 2)
    # With no kernel run the routes are unwritten, and PyTorch's own gathers would check them.
    with mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros):
        out = moe_experts(hidden, *routing, w_up, w_down, b_down=b_down, backend="triton")
    out.backward(out)


def sorting():
    kernels.route(torch.zeros(8192, 2, dtype=torch.int64), 128)


def activated(rows, activation, w_format=None):
    """The first product of a layer, with its gather, bias and kept values."""

    def call():
        w = weights(w_format, torch.bfloat16)
        if isinstance(w, PackedWeight):
            w = operand(Arguments(), "w", w, "E N K")
        else:
            w = operand_of(w, (E, WIDTH, WIDTH)) if w_format else Operand(w)
        x = Operand(torch.empty(rows, WIDTH, dtype=torch.bfloat16))
        tokens, sizes = torch.zeros(E * rows, dtype=torch.int32), torch.full((E,), rows)
        rest = torch.empty(E, WIDTH), torch.bfloat16, Activation(activation, 7.0), True
        kernels.activated_matmul(x, tokens, w, sizes, *rest)

    return f"{activation} of {rows} rows times {w_format or torch.bfloat16}", call


def one_token():
    w_up, w_down = (
        GroupedTensor.make_grouped_tensor_with_shapes(6, [(N, WIDTH)] * 6, FORMATS["mxfp4"]())
        for N in (2 * WIDTH, WIDTH)
    )
    hidden, b_down = torch.empty(1, WIDTH, dtype=torch.bfloat16), torch.empty(6, WIDTH)
    routing = torch.zeros(1, 3, dtype=torch.int64), torch.empty(1, 3)
    moe_experts(hidden, *routing, w_up, w_down, b_down=b_down, backend="triton")


def once():
    yield "one token", one_token
    yield "training", training
    yield "sorting", sorting
    yield product(4, "mxfp4", backward=True)
    yield product(4, x_format="block-2d", backward=True)
    yield product(1024, "int4")


def every():
    yield from once()
    yield product(100)
    yield product(10, "nvfp4")
    yield product(100, "nvfp4")
    yield product(100, "mxfp8")
    yield product(100, dtype=torch.float32, backward=True)
    yield activated(100, "silu")
    yield activated(100, "gelu")
    yield activated(1024, "gelu")
    yield activated(4, "gelu_tanh", "mxfp4")
    yield activated(1024, "gpt_oss")
    yield activated(4, "gpt_oss", "mxfp4")
    yield activated(100, "silu", "nvfp4")
    yield product(4, "int4", backward=True)
    yield product(20, "nvfp4-halves")
    yield product(20, "fp8-rows", backward=True)
    yield product(20, "current-e5m2")
    yield product(1024, "fp8-rows")
    yield activated(1024, "silu", "block_fp8")
    yield activated(1024, "relu2", "nvfp4-divided")
    yield activated(1024, "gpt_oss", "mxfp4")
    yield product(1024, "block_fp8-e8m0", "block-1d")
    for rows in 4, 100, 1024:
        yield product(rows, "block-2d", "block-1d")
