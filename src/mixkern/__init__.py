"""Kernels for the sequence mixers and number formats of today's language models."""

from mixkern import distributed
from mixkern.models import from_pretrained, patch, unpatch
from mixkern.ops.attention import append_paged, attention, attention_paged, attention_varlen
from mixkern.ops.conv import causal_conv1d, causal_conv1d_step
from mixkern.ops.cross_entropy import linear_cross_entropy
from mixkern.ops.delta_rule import delta_rule, delta_rule_step
from mixkern.ops.fp8_linear import fp8_linear
from mixkern.ops.glu import glu
from mixkern.ops.hyper import hyper_collapse, hyper_mix
from mixkern.ops.indexer import indexer_loss, indexer_scores, indexer_topk
from mixkern.ops.linear_step import linear_step, packed_linear
from mixkern.ops.moe import grouped_matmul, moe_experts
from mixkern.ops.norm import gated_rms_norm, rms_norm
from mixkern.ops.quant import (
    Float8BlockQuantizer,
    Float8Cache,
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    GroupedTensor,
    MXFP4Quantizer,
    MXFP8Quantizer,
    NVFP4Quantizer,
    PackedWeight,
    QuantizedTensor,
    Quantizer,
    load,
    save,
)
from mixkern.ops.rotary import rotary
from mixkern.ops.rotary_append import rotary_append
from mixkern.ops.route import route
from mixkern.ops.sample import sample
from mixkern.ops.sparse_attention import grouped_output_lora, softmax_with_sink, sparse_attention
from mixkern.ops.ssd import ssd, ssd_step
from mixkern.ops.topk import select_topk
from mixkern.patch_report import PatchReport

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
    "PatchReport",
    "QuantizedTensor",
    "Quantizer",
    "append_paged",
    "attention",
    "attention_paged",
    "attention_varlen",
    "causal_conv1d",
    "causal_conv1d_step",
    "delta_rule",
    "delta_rule_step",
    "distributed",
    "fp8_linear",
    "from_pretrained",
    "gated_rms_norm",
    "glu",
    "grouped_matmul",
    "grouped_output_lora",
    "hyper_collapse",
    "hyper_mix",
    "indexer_loss",
    "indexer_scores",
    "indexer_topk",
    "linear_cross_entropy",
    "linear_step",
    "load",
    "moe_experts",
    "packed_linear",
    "patch",
    "rms_norm",
    "rotary",
    "rotary_append",
    "route",
    "sample",
    "save",
    "select_topk",
    "softmax_with_sink",
    "sparse_attention",
    "ssd",
    "ssd_step",
    "unpatch",
]
