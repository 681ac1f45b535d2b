"""FP8 and FP4 tensors, alone or in groups, and the quantizers that make them."""

from mixkern.ops.quant.cache import Float8Cache
from mixkern.ops.quant.files import load, save
from mixkern.ops.quant.grouped import GroupedTensor
from mixkern.ops.quant.packed import PackedWeight
from mixkern.ops.quant.quantizers import (
    Float8BlockQuantizer,
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    MXFP4Quantizer,
    MXFP8Quantizer,
    NVFP4Quantizer,
    Quantizer,
)
from mixkern.ops.quant.tensor import QuantizedTensor

__all__ = [
    "Float8BlockQuantizer",
    "Float8Cache",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "GroupedTensor",
    "MXFP4Quantizer",
    "MXFP8Quantizer",
    "NVFP4Quantizer",
    "PackedWeight",
    "QuantizedTensor",
    "Quantizer",
    "load",
    "save",
]
