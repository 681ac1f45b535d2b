import pytest
import torch

import mixkern
from tests.ops.moe.cases import group, layer, product
from tests.support import DTYPES, check_against_reference

BACKENDS = ["torch"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("activation", "limit"), [("swiglu", None), ("gpt_oss", 1.1), ("relu2", None)]
)
def test_layer(backend, dtype, activation, limit):
    tensors = layer(activation=activation, dtype=dtype)
    check_against_reference(
        mixkern.moe_experts, tensors, backend, activation=activation, limit=limit
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format", ["delayed", "block-2d", "mxfp4", "nvfp4"])
def test_quantized_experts(backend, format):
    tensors = layer()
    experts = {name: group(tensors.pop(name), format) for name in ("w_up", "w_down")}
    check_against_reference(mixkern.moe_experts, tensors, backend, **experts)


@pytest.mark.parametrize("backend", BACKENDS)
def test_product(backend):
    check_against_reference(mixkern.grouped_matmul, product((5, 0, 130, 0)), backend)


@pytest.mark.compiles
@pytest.mark.parametrize("quantized", [False, True])
def test_compiles_whole(quantized):
    tensors = layer()
    experts = {"w_up": group(tensors.pop("w_up"), "mxfp4")} if quantized else {}
    compiled = torch.compile(mixkern.moe_experts, fullgraph=True, backend="aot_eager")

    def call(*, backend, **arguments):
        return (mixkern.moe_experts if backend == "reference" else compiled)(
            **arguments, backend=backend
        )

    check_against_reference(call, tensors, "auto", **experts)
