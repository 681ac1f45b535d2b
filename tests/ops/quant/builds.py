import functools

import torch

from tests.ops.quant.cases import MAIN, RECIPES


def _call(name, dtype=torch.bfloat16, columns=256, back=False):
    def call():
        make = RECIPES[name]
        if name.startswith("delayed"):
            make = functools.partial(make, device="cpu")
        quantized = make(backend="triton")(torch.empty(3, columns, dtype=dtype))
        if back:
            quantized.dequantize(dtype)

    return f"{name} {dtype} K={columns}", call


def once():
    yield _call("mxfp8")
    yield _call("nvfp4", back=True)


def every():
    for name in MAIN:
        yield _call(name, back=name in ("block-2d", "mxfp8", "nvfp4"))
    yield _call("delayed-e5m2", torch.float16, back=True)
    yield _call("block-2d-epsilon", torch.float32, 131)
    yield _call("nvfp4-2d", torch.float32, 130, back=True)
