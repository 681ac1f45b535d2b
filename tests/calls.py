"""One call of every public function, at any length T."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import mixkern
from tests.ops.attention import cases as attention
from tests.ops.attention.paged.cases import paged
from tests.ops.cross_entropy import cases as cross_entropy
from tests.ops.hyper import cases as hyper
from tests.ops.moe import cases as moe
from tests.ops.packed import packed
from tests.ops.recurrent import cases as ssd
from tests.ops.sparse import inputs as sparse
from tests.support import DEVICE, randn

F32 = {"dtype": torch.float32}


class Call(NamedTuple):
    function: Callable
    inputs: Callable  # of T
    differentiable: bool = True
    written: tuple[str, ...] = ()


def _scan(T):
    return ssd.scan_inputs(T=T, extras=ssd.EVERY_OPTION)


def _token(inputs):
    state = inputs.pop("initial_states")
    return inputs | ssd.cut(inputs, 0) | {"state": state}


def _pool(inputs):
    return inputs | {"state_indices": torch.tensor([1, 0], device=DEVICE)}


def _paged(T):
    return paged([4 * T, 20], 2, **F32)


def _appended(T):
    call = {k: x for k, x in _paged(T).items() if k not in ("q", "sinks")}
    caches = {name: call[name].nan_to_num() for name in ("k_cache", "v_cache")}
    return call | caches | {"k": randn(2, 2, 2, 64), "v": randn(2, 2, 2, 64)}


def _half(k, k_cache, page_table, kv_lens, **_):
    """The op that a compiled `append_paged` calls."""
    torch.ops.mixkern.append_paged_half(k, k_cache, page_table, kv_lens, None, None, 1.0, "auto")


def _heads(T):
    angles = {"cos": randn(1, T, 8).cos(), "sin": randn(1, T, 8).sin()}
    return {"q": randn(2, T, 4, 32), "k": randn(2, T, 2, 32)} | angles


def _turned_and_appended(T):
    angles = {"cos": randn(2, 2, 16).cos(), "sin": randn(2, 2, 16).sin()}
    return _appended(T) | angles | {"q": randn(2, 2, 4, 64), "k_weight": randn(64)}


def _gated_step(x, gate, up, bias, **rest):
    return mixkern.linear_step(x, [gate, up], [None, bias], activation="silu", **rest)


def _step(T):
    weights = {"gate": randn(24, 64), "up": randn(24, 64), "bias": randn(24)}
    return {"x": randn(T, 64), "norm_weight": randn(64), "residual": randn(T, 24)} | weights


def _packed(T):
    w = packed("mxfp4", 24, 64)
    return {
        "x": randn(T, 64),
        "bias": randn(24),
        "codes": w.codes,
        "scales": w.scales.view(torch.uint8),
    }


def _on_packed(function):
    def call(x, bias, codes, scales, **options):
        return function(x, mixkern.PackedWeight("mxfp4", codes, scales), bias, **options)

    return call


def _indexer(T):
    return sparse.indexer_inputs(T, 2 * T, 4, 32)


def _quantized(x):
    group = mixkern.GroupedTensor.create_and_quantize([x, 2 * x], mixkern.NVFP4Quantizer())
    return group.data, *group.dequantize()


def _delayed(x, scale, amax):
    quantizer = mixkern.Float8Quantizer(scale, amax)
    values = quantizer(x).dequantize()
    quantizer.update_scale()
    return values


_FINAL = {"return_final_states": True}
_RULE = {"causal": True, "window": 9, "softcap": 5.0, "return_lse": True}
CALLS = {
    "attention": Call(
        partial(mixkern.attention, **_RULE), lambda T: attention.inputs(Tq=T, Tk=T + 3, **F32)
    ),
    "attention_varlen": Call(
        partial(mixkern.attention_varlen, **_RULE),
        lambda T: attention.packed([5, T], [7, T], **F32),
    ),
    "attention_paged": Call(partial(mixkern.attention_paged, **_RULE), _paged, False),
    "append_paged": Call(mixkern.append_paged, _appended, False, ("k_cache", "v_cache")),
    "append_paged-half": Call(_half, _appended, False, ("k_cache",)),
    "ssd": Call(partial(ssd.SCAN.call, **_FINAL), _scan),
    "ssd-pool": Call(ssd.SCAN.call, lambda T: _pool(_scan(T)), False, ("initial_states",)),
    "ssd_step": Call(
        ssd.SCAN.step,
        lambda T: _token(ssd.scan_inputs(b=T, T=1, extras=ssd.EVERY_OPTION)),
        False,
        ("state",),
    ),
    "causal_conv1d": Call(partial(ssd.CONVOLUTION.call, **_FINAL), lambda T: ssd.conv_inputs(T=T)),
    "causal_conv1d-pool": Call(
        ssd.CONVOLUTION.call, lambda T: _pool(ssd.conv_inputs(T=T)), False, ("initial_states",)
    ),
    "causal_conv1d_step": Call(
        ssd.CONVOLUTION.step, lambda T: _token(ssd.conv_inputs(b=T, T=1)), False, ("state",)
    ),
    "delta_rule": Call(partial(ssd.GDN.call, **_FINAL), lambda T: ssd.GDN.inputs(T=T)),
    "delta_rule-channels": Call(ssd.KDA.call, lambda T: ssd.KDA.inputs(T=T)),
    "delta_rule-pool": Call(
        ssd.GDN.call, lambda T: _pool(ssd.GDN.inputs(T=T)), False, ("initial_states",)
    ),
    "delta_rule_step": Call(
        mixkern.delta_rule_step, lambda T: _token(ssd.rule_inputs(b=T, T=1)), False, ("state",)
    ),
    "gated_rms_norm": Call(
        partial(mixkern.gated_rms_norm, group_size=16),
        lambda T: {"x": randn(T, 64), "weight": randn(64), "z": randn(T, 64)},
    ),
    "rms_norm": Call(
        partial(mixkern.rms_norm, offset=1.0),
        lambda T: {"x": randn(2, T, 64), "weight": randn(64), "residual": randn(2, T, 64)},
    ),
    "rms_norm-heads": Call(mixkern.rms_norm, lambda T: {"x": randn(2, T, 3, 16).transpose(1, 2)}),
    "rotary": Call(mixkern.rotary, _heads),
    "rotary-norms": Call(
        mixkern.rotary, lambda T: _heads(T) | {"q_weight": randn(32), "k_weight": randn(32)}
    ),
    "glu": Call(
        mixkern.glu,
        lambda T: {"gate": randn(T, 64), "up": randn(T, 64), "weight": randn(8, 64) / 8},
    ),
    "linear_step": Call(_gated_step, _step, False),
    "linear_step-packed": Call(_on_packed(mixkern.linear_step), _packed, False),
    "packed_linear": Call(_on_packed(mixkern.packed_linear), _packed),
    "rotary_append": Call(
        mixkern.rotary_append, _turned_and_appended, False, ("k_cache", "v_cache")
    ),
    "route": Call(partial(mixkern.route, topk=3), lambda T: {"logits": randn(T, 12)}, False),
    "sample": Call(
        partial(mixkern.sample, top_k=20, top_p=0.9),
        lambda T: {"logits": randn(T, 70), "noise": randn(T, 70).abs()},
        False,
    ),
    "hyper_collapse": Call(
        partial(mixkern.hyper_collapse, iterations=3), lambda T: hyper.connection(T, 4, 32)
    ),
    "hyper_mix": Call(mixkern.hyper_mix, lambda T: hyper.mixture(T, 4, 32)),
    "linear_cross_entropy": Call(
        partial(cross_entropy.loss, softcap=3.0),
        lambda T: cross_entropy.head(T, bias=True, rank=4),
    ),
    "linear_cross_entropy-none": Call(
        partial(mixkern.linear_cross_entropy, reduction="none"), cross_entropy.head
    ),
    "indexer_scores": Call(mixkern.indexer_scores, _indexer),
    "select_topk": Call(
        partial(mixkern.select_topk, topk=5),
        lambda T: {"scores": randn(T, 2 * T)} | sparse.windows(T, 2 * T),
        False,
    ),
    "indexer_topk": Call(partial(mixkern.indexer_topk, topk=5), _indexer, False),
    "indexer_loss": Call(
        lambda target, **rest: mixkern.indexer_loss(**rest, target=target.exp()),
        lambda T: _indexer(T) | {"indices": sparse.integers(-2, T, T, 9), "target": randn(T, 9)},
    ),
    "sparse_attention": Call(
        partial(mixkern.sparse_attention, return_lse=True, return_target=True),
        lambda T: sparse.attention_inputs(T, 2 * T, 4, 32, 10),
    ),
    "softmax_with_sink": Call(
        mixkern.softmax_with_sink, lambda T: {"scores": randn(3, 4, T), "sink": randn(4)}
    ),
    "grouped_output_lora": Call(
        mixkern.grouped_output_lora,
        lambda T: {"o": randn(T, 4, 8), "wo_a": randn(2, 3, 16), "wo_b": randn(7, 6)},
    ),
    "grouped_matmul": Call(
        mixkern.grouped_matmul, lambda T: moe.product([T, 0, 5], spare=0, **F32)
    ),
    "moe_experts": Call(mixkern.moe_experts, lambda T: moe.layer(T, **F32)),
    "fp8_linear": Call(
        mixkern.fp8_linear,
        lambda T: {"x": randn(T, 160), "weight": randn(48, 160), "bias": randn(48)},
    ),
    "quantize-packed": Call(
        _on_packed(lambda x, weight, bias: x @ weight.dequantize().T + bias), _packed, False
    ),
    "quantize": Call(_quantized, lambda T: {"x": randn(T, 64)}, False),
    "quantize-delayed": Call(
        _delayed,
        lambda T: {"x": randn(T, 64), "scale": randn(1).exp(), "amax": randn(1).abs()},
        False,
        ("scale", "amax"),
    ),
}
