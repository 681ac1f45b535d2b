import torch

from mixkern import Float8Cache, GroupedTensor
from mixkern.ops.quant.cache import borrow
from mixkern.ops.quant.recipe import SQUARES
from tests.ops.packed import packed
from tests.ops.quant.cases import MAIN, RECIPES

RHT = {"with_rht": True, "with_post_rht_amax": True, "rowwise": False, "columnwise": True}


def _call(name, dtype=torch.bfloat16, columns=256, back=False, **options):
    def call():
        place = {"device": "cpu"} if name.startswith("delayed") else {}
        quantizer = RECIPES[name](backend="triton", **place, **options)
        quantized = quantizer(torch.empty(16, columns, dtype=dtype))
        if back:
            quantized.dequantize(dtype)

    return f"{name} {dtype} K={columns} {' '.join(options)}", call


def _rows(name, **options):
    def call():
        x, sizes = torch.empty(8, 256, dtype=torch.bfloat16), torch.tensor([3, 4])
        GroupedTensor.from_rows(x, sizes, RECIPES[name](backend="triton", **options))

    return f"{name} from rows {' '.join(options)}", call


def _cached():
    weight = torch.empty(2, 256, 256, dtype=torch.bfloat16)
    borrow(
        Float8Cache(), weight, weight.dtype, SQUARES._replace(power_of_2=True), "quantize", "triton"
    )


def once():
    yield "a cached weight", _cached
    yield _rows("mxfp8")
    yield (
        "a packed weight",
        lambda: packed("int4", 2, 8, 256, device="cpu").dequantize(backend="triton"),
    )
    yield _call("nvfp4", back=True)


def every():
    yield "a cached weight", _cached
    for name in MAIN:
        yield _call(name, back=name in ("block-2d", "mxfp8", "nvfp4"))
    yield _call("delayed-e5m2", torch.float16, back=True)
    yield _call("block-2d-epsilon", torch.float32, 131)
    yield _call("nvfp4-2d", torch.float32, 130, back=True)
    yield _call("nvfp4", stochastic_rounding=True, **RHT)
    yield _call("block-2d", rowwise=False, columnwise=True)
    yield _rows("block-1d", rowwise=False, columnwise=True)
