from unittest import mock

import torch

from mixkern import GroupedTensor, grouped_matmul, moe_experts
from tests.ops.moe.cases import FORMATS

E, WIDTH = 4, 1024


def weights(format, dtype):
    if format is None:
        return torch.empty(E, WIDTH, WIDTH, dtype=dtype, requires_grad=True)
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


def once():
    yield "training", training
    yield product(4, "mxfp4", backward=True)
    yield product(4, x_format="block-2d", backward=True)


def every():
    yield from once()
    yield product(100)
    yield product(10, "nvfp4")
    yield product(100, "nvfp4")
    yield product(100, "mxfp8")
    yield product(100, dtype=torch.float32, backward=True)
    for rows in 4, 100, 1024:
        yield product(rows, "block-2d", "block-1d")
