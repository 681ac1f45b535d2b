"""The adapter for the experts of a mixture-of-experts layer. Its router stays as it is."""

import functools
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mixkern._core.backends import LIMITS
from mixkern._core.checks import FLOATS
from mixkern._versions.transformers import (
    apply_gate,
    has_default_gate,
    normalize_outputs,
    runs_stock_experts,
)
from mixkern.hf import packed_weights
from mixkern.hf.adapters import routed
from mixkern.hf.adapters.adapter import Adapter, Layer
from mixkern.hf.adapters.fp8 import cache_of
from mixkern.hf.options import Options
from mixkern.ops.moe import moe_experts
from mixkern.ops.quant import Float8Cache
from mixkern.patch_report import Left

_ACTIVATIONS = {
    (True, "SiLU"): "silu",
    (True, "SiLUActivation"): "silu",
    (True, "GELUActivation"): "gelu",
    (True, "GELUTanh"): "gelu_tanh",
    (True, "NewGELUActivation"): "gelu_tanh",
    (False, "ReLUSquaredActivation"): "relu2",
}


def find(model: nn.Module, options: Options) -> Iterator[Layer | Left]:
    for path, module in model.named_modules():
        if not options.experts:
            if packed_weights.is_packed(module) and _is_stacked(module):
                raise ValueError(
                    f"experts is False, but {path} is held quantized, which only mixkern runs; "
                    "mixkern.unpatch(model) expands it"
                )
        elif replaces(module) and _activation(module) is None:
            yield Layer(path, module, STEPWISE)
        elif replaces(module):
            in_fp8 = options.fp8 and not packed_weights.is_packed(module)
            yield Layer(path, module, EXPERTS, Float8Cache() if in_fp8 else None)
        elif reason := obstacle(module):
            yield Left(path, type(module).__name__, reason)


def replaces(module: nn.Module) -> bool:
    return _is_stacked(module) and obstacle(module) is None


def obstacle(module: Any) -> str | None:
    """Why `module` has to stay stock, if it is a layer of experts."""
    if not _is_stacked(module):
        return "its weights have a layout of their own" if _is_named_experts(module) else None
    if any(weight.dtype not in FLOATS for weight in module.parameters()):
        return "transformers holds it quantized; mixkern.from_pretrained loads such checkpoints"
    if not runs_stock_experts(module):
        return "it runs code from outside transformers"
    return None


def projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def run_experts(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor | None = None,
    top_k_weights: Tensor | None = None,
    router_indices: Tensor | None = None,  # gpt-oss's names for the same two
    routing_weights: Tensor | None = None,
    mixkern_updates: dict[str, list[routed.Update]] | None = None,  # LoRA's, by projection
) -> Tensor:
    ids = router_indices if top_k_index is None else top_k_index
    weights = routing_weights if top_k_weights is None else top_k_weights
    activation, (up, down) = _activation(experts), projections(experts)
    assert ids is not None and weights is not None
    if activation is None or mixkern_updates:
        return _run_stepwise(experts, hidden_states, ids, weights, mixkern_updates or {})
    fp8 = trains_in_fp8(experts)
    out = moe_experts(
        hidden_states,
        ids,
        weights,
        _weight(experts, up),
        _weight(experts, down),
        activation=activation[0],
        limit=activation[1],
        b_up=_bias(experts, up),
        b_down=_bias(experts, down),
        fp8=fp8,
        cache=cache_of(experts, up, down) if fp8 else None,
    )
    return out.to(hidden_states.dtype)


def trains_in_fp8(experts: Any) -> bool:
    return experts.training and hasattr(experts, "_mixkern_state")


def _run_stepwise(
    experts: Any, hidden: Tensor, ids: Tensor, weights: Tensor, updates: dict[str, Any]
) -> Tensor:
    """The layer's activation and norm, around two grouped products."""
    up, down = (
        routed.Projection(_weight(experts, name), _bias(experts, name), updates.get(name, ()))
        for name in projections(experts)
    )
    activation = functools.partial(apply_gate, experts) if experts.has_gate else experts.act_fn
    if experts.has_gate and (known := _activation(experts)):
        activation = functools.partial(routed.activate, *known)
    norm = functools.partial(normalize_outputs, experts) if _has_norm(experts) else None
    return routed.run(hidden, ids, weights, up, down, activation, norm).to(hidden.dtype)


def _has_norm(experts: Any) -> bool:
    return getattr(experts, "has_post_expert_norm", False)


def _bias(experts: Any, name: str) -> Tensor | None:
    return getattr(experts, f"{name}_bias") if experts.has_bias else None


def _weight(experts: Any, name: str) -> Any:
    if packed_weights.is_packed(experts):
        return packed_weights.weight(experts, name)
    weight = getattr(experts, name)
    return weight.mT if experts.is_transposed else weight


def _activation(experts: Any) -> tuple[str, float | None] | None:
    """The activation and the limit for `moe_experts`, if it has this layer's."""
    if _has_norm(experts):
        return None
    kind = type(experts)  # PEFT and FSDP put a prefix before its name
    if kind.__name__.endswith("GptOssExperts"):
        return ("gpt_oss", experts.limit) if experts.alpha == routed.GPT_OSS_SLOPE else None
    if kind.__name__.endswith("Glm5NextTextExperts"):
        return "silu", experts.swiglu_limit
    function = getattr(experts, "act_fn", None)
    called = "SiLU" if function is F.silu else type(function).__name__
    name = _ACTIVATIONS.get((experts.has_gate, called))
    if name == "silu" and kind.__name__.endswith("DeepseekV4Experts"):
        return name, experts.limit
    if name and kind.__name__.endswith("BailingHybridExperts"):  # it clamps after the activation
        return (name, None) if experts.limit is None else None
    return (name, None) if name and has_default_gate(experts) else None


def _is_stacked(module: nn.Module) -> bool:
    """Whether it follows transformers' common interface for experts."""
    return "is_transposed" in vars(module)


def _is_named_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def _sizes(experts: Any) -> list[tuple[str, int, int]]:
    return [("number", experts.num_experts, LIMITS["moe_experts"]["E"])]


EXPERTS = Adapter("mixkern.moe_experts", _sizes)
STEPWISE = Adapter("mixkern.grouped_matmul, around its own activation", _sizes)
ADAPTERS = EXPERTS, STEPWISE
