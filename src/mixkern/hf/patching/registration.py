"""Our name in transformers' registries. A model that comes by it in any way is patched whole."""

import functools
from typing import Any

from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.generation.continuous_batching import ContinuousMixin
from transformers.integrations.moe import ExpertsInterface

from mixkern._versions.transformers import attention_of, choose_attention, kept_manager
from mixkern.hf.adapters.adapter import NAME
from mixkern.hf.adapters.attention import attend
from mixkern.hf.adapters.experts import run_experts
from mixkern.hf.architectures import WRAPPERS
from mixkern.hf.batching.fit import check_version
from mixkern.hf.inputs.masks import describe_mask
from mixkern.hf.patching.install import install, options_of, patch
from mixkern.hf.patching.models import models_in
from mixkern.hf.patching.plan import plan


def register() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, describe_mask)
    ExpertsInterface.register(NAME, run_experts)

    # The name alone would move dense attention and leave the mixers, and transformers has no hook
    # for the moment at which a model takes it. Models with any other name pass straight through.
    stock_init, stock_set = PreTrainedModel.post_init, PreTrainedModel.set_attn_implementation
    stock_construct = PreTrainedModel.__init__

    @functools.wraps(stock_construct)
    def construct(model: PreTrainedModel, config: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(config, "model_type", None) in WRAPPERS and attention_of(config) == NAME:
            _spare_towers(config)
        stock_construct(model, config, *args, **kwargs)

    @functools.wraps(stock_init)
    def post_init(model: PreTrainedModel) -> None:
        stock_init(model)
        config = model.config
        # A wrapper's text model may be given the name by itself.
        text = config.get_text_config() if config.model_type in WRAPPERS else config
        if NAME in (attention_of(config), attention_of(text)):
            install(model, plan(model, options_of(model)))

    @functools.wraps(stock_set)
    def set_attention(
        model: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any
    ) -> None:
        if attn_implementation in (NAME, {"": NAME}):
            patch(model, options_of(model))
        else:
            stock_set(model, attn_implementation, *args, **kwargs)

    PreTrainedModel.__init__ = construct
    PreTrainedModel.post_init = post_init
    PreTrainedModel.set_attn_implementation = set_attention
    _register_batching()


def _register_batching() -> None:
    """The engine has no registry either: it takes only the attention that it knows by name."""
    stock_init = ContinuousMixin.init_continuous_batching

    @functools.wraps(stock_init)
    def init(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if any("_mixkern" in vars(decoder) for decoder in models_in(model)[-1:]):
            check_version("continuous batching (generate_batch)")
            from mixkern.hf.batching.manager import manager_for

            return manager_for(model, *args, **kwargs)
        if hasattr(kept_manager(model), "is_current"):  # ours, from before `unpatch`
            model.destroy_cached_continuous_batching_manager()
        return stock_init(model, *args, **kwargs)

    ContinuousMixin.init_continuous_batching = init


def _spare_towers(config: PreTrainedConfig) -> None:
    """transformers gives the name to every part of a wrapper, and only its text model takes it."""
    for name in config.sub_configs:
        if (part := getattr(config, name)) is config.get_text_config():
            choose_attention(part, NAME)
        elif part is not None and attention_of(part) == NAME:
            choose_attention(part, None)
