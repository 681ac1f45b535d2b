"""Published models on random packed weights, made without ever holding their values."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mixkern.bench import published
from mixkern.bench.case import Setup
from mixkern.bench.packed_weights import random_weight
from mixkern.ops.quant import PackedWeight

_STACKS = "gate_up_proj", "down_proj"


def build(name: str, layers: int, setup: Setup, training: bool = True, *, format: str) -> Any:
    """With "mxfp4" gpt-oss's experts are packed, and otherwise the layers' dense matrices."""
    from mixkern.hf import packed_linear, packed_weights
    from mixkern.hf.adapters.packed_peft import wrap_peft

    model = published.build(name, layers, setup._replace(device=torch.device("meta")), training)
    shapes: dict[Any, dict[str, torch.Size]] = {}
    for path, module in model.model.layers.named_modules():
        if format == "mxfp4" and path.endswith(".experts"):
            shapes[module] = {x: getattr(module, x).mT.shape for x in _STACKS}
        elif format != "mxfp4" and isinstance(module, nn.Linear):
            shapes[module] = {"weight": module.weight.shape}
        for key in shapes.get(module, ()):
            setattr(module, key, nn.Parameter(torch.empty(0)))
    model.to_empty(device=setup.device).init_weights()
    if model.config.model_type == "gpt_oss":
        published.steady(model)
    for module, own in shapes.items():
        packed_weights.hold(module, {x: random_weight(format, own[x], setup.device) for x in own})
        if isinstance(module, nn.Linear):
            packed_linear.convert(module, setup.dtype)
    if training:
        wrap_peft()
    return model


@torch.no_grad()
def pack_experts(model: Any, stock: Any) -> None:
    """Give gpt-oss random experts, held in MXFP4, and give `stock` their values."""
    from mixkern.hf import packed_weights

    for layer, twin in zip(model.model.layers, stock.model.layers, strict=True):
        weights = {}
        for name in _STACKS:
            values = getattr(twin.mlp.experts, name).mT
            weights[name] = random_weight("mxfp4", values.shape, values.device)
            values.copy_(weights[name].dequantize(values.dtype))
        packed_weights.hold(layer.mlp.experts, weights)


def expand_at_each_use(model: Any) -> Any:
    """Make an unpatched packed model a reference, which expands one matrix at a time."""
    from mixkern.hf import packed_weights
    from mixkern.hf.patching.classes import replace_forward

    for module in model.modules():
        if hasattr(module, "parameter_name"):
            replace_forward(module, _adapted)
        elif packed_weights.is_packed(module):
            replace_forward(module, _dense if isinstance(module, nn.Linear) else _experts)
    return model


def _values(module: Any, name: str, dtype: torch.dtype, e: int | None = None) -> Tensor:
    from mixkern.hf import packed_weights

    w = packed_weights.weight(module, name)
    if e is not None:
        w = PackedWeight(*(x[e] if isinstance(x, Tensor) else x for x in w))  # type: ignore[arg-type]
    return w.dequantize(dtype)


def _dense(layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, _values(layer, "weight", x.dtype), layer.bias)


def _adapted(wrapper: Any, *args: Tensor, **adapters: Any) -> Tensor:
    own = wrapper.lora_A.default.weight, wrapper.lora_B.default.weight, wrapper.scaling["default"]
    return wrapper.base_layer(*args, **adapters, **{wrapper.parameter_name: own})


def _experts(layer: Any, hidden: Tensor, ids: Tensor, weights: Tensor, **adapters: Any) -> Tensor:
    """gpt-oss's, with PEFT's adapters added to the weights."""
    from mixkern._versions.transformers import apply_gate

    biases, count = {name: getattr(layer, f"{name}_bias") for name in _STACKS}, layer.num_experts

    def project(name: str, x: Tensor, e: int) -> Tensor:
        weight = _values(layer, name, x.dtype, e)
        if name in adapters:
            a, b, scale = adapters[name]
            weight = weight + scale * b[:, e::count] @ a.view(count, -1, a.shape[1])[e]
        return F.linear(x, weight, biases[name][e])

    def expert(x: Tensor, e: int) -> Tensor:
        return project("down_proj", apply_gate(layer, project("gate_up_proj", x, e)), e)

    # Or the backward pass would keep every expert's values.
    run = functools.partial(checkpoint, expert, use_reentrant=False) if adapters else expert
    out, order = torch.zeros_like(hidden), ids.flatten().argsort()
    for e, slots in enumerate(order.split(ids.flatten().bincount(minlength=count).tolist())):
        if len(slots):
            tokens = slots // ids.shape[1]
            y = run(hidden[tokens], e) * weights.flatten()[slots, None]
            out.index_add_(0, tokens, y.to(out.dtype))
    return out
