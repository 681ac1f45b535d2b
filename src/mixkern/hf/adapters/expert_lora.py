"""The adapter for PEFT's LoRA on experts' stacked weights, its `target_parameters`.

PEFT adds every expert's whole update to its weight, at each pass. Here each of its wrappers hands
its factors down instead, and the experts apply them to the routed tokens.
"""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from mixkern.hf import packed_weights
from mixkern.hf.adapters import experts
from mixkern.hf.adapters.adapter import Adapter, Layer
from mixkern.hf.adapters.plain import is_plain
from mixkern.hf.adapters.routed import Update
from mixkern.hf.options import Options
from mixkern.hf.patching.classes import is_replaced, is_wrapped, stock_forward


def find(model: nn.Module, options: Options) -> Iterator[Layer]:
    for path, module in model.named_modules():
        if is_wrapper(module):
            wanted = options.lora and options.experts and not options.fp8
            if wanted or packed_weights.is_packed(module.get_base_layer()):
                yield Layer(path, module, EXPERT_LORA)


def peft_class() -> Any:
    """PEFT's layer, without importing PEFT."""
    return getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", None)


def is_wrapper(module: Any) -> Any:
    """Whether it is PEFT's layer for a projection of experts that we can run."""
    if (cls := peft_class()) is None or stock_forward(module) is not cls.forward:
        return False
    base = module.get_base_layer()
    if not experts.replaces(base) or module.parameter_name not in experts.projections(base):
        return False
    return is_replaced(module) or not is_wrapped(module)


def run_wrapper(wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
    is_idle = wrapper.disable_adapters or wrapper.merged
    if is_idle or kwargs.get("adapter_names") is not None or not _takes_factors(wrapper):
        return stock_forward(wrapper)(wrapper, *args, **kwargs)
    kwargs.pop("adapter_names", None)
    if names := [name for name in wrapper.active_adapters if name in wrapper.lora_A]:
        own = {wrapper.parameter_name: [_update(wrapper, name) for name in names]}
        kwargs["mixkern_updates"] = kwargs.get("mixkern_updates", {}) | own
    return wrapper.base_layer(*args, **kwargs)


def _takes_factors(wrapper: Any) -> bool:
    base = wrapper.get_base_layer()
    if packed_weights.is_packed(base):
        return True
    if "_mixkern_config" not in vars(base) or experts.trains_in_fp8(base):
        return False
    return all(map(is_plain, wrapper.parameters()))  # so none is split over devices


def _update(wrapper: Any, name: str) -> Update:
    """PEFT's layout is the same whether or not the stack is transposed."""
    a, b, count = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.num_experts
    a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
    return Update(a, b, wrapper.scaling[name])


EXPERT_LORA = Adapter("LoRA on the routed tokens", forward=run_wrapper)
