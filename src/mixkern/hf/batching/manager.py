"""The engine's manager for a patched model: its attention stays ours, with defaults to suit."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from mixkern._versions.transformers import kept_manager
from mixkern._versions.transformers_batching import TabledManager, table_width
from mixkern.hf.batching.fit import facts_of, fit
from mixkern.hf.patching.models import models_in


@torch.no_grad()
def manager_for(
    model: Any,
    generation_config: GenerationConfig | None = None,
    continuous_batching_config: ContinuousBatchingConfig | None = None,
    workload_hints: Any = None,
) -> "Manager":
    """`init_continuous_batching`."""
    if isinstance(kept := kept_manager(model), Manager) and kept.is_current():
        return kept
    model.destroy_cached_continuous_batching_manager()  # its graphs run other layers
    generation = copy.deepcopy(generation_config or model.generation_config)
    if generation.eos_token_id is None:
        generation.eos_token_id = -1  # the engine's word for none
    config = continuous_batching_config or getattr(generation, "continuous_batching_config", None)
    return Manager(model, generation, config or ContinuousBatchingConfig(), workload_hints)


class Manager(TabledManager):
    def __init__(
        self, model: Any, generation: GenerationConfig, config: ContinuousBatchingConfig, hints: Any
    ) -> None:
        self.decoder = models_in(model)[-1]
        self.patched = self.decoder._mixkern
        self.in_training: list[torch.nn.Module] = []
        with self._evaluating(model):
            paged, self.has_graphs = fit(model)
            self.width = table_width(config, hints) if paged else 0
            super().__init__(model, generation, _with_defaults(config, self.has_graphs), hints)
            self.facts, self.may_have_changed = facts_of(model), False

    def is_current(self) -> bool:
        return vars(self.decoder).get("_mixkern") is self.patched

    def switch_to_cb_friendly_attn(self, *_: Any) -> None:
        """Stock would move the model to FlashAttention, or refuse it."""

    def before_step(self) -> None:
        # Stock attention would get no masks, and a graph might read weights that are gone.
        if not self.is_current():
            raise RuntimeError("the model was patched or unpatched while its manager was in use")
        if self.may_have_changed:
            self._follow_model()

    def add_request(self, *args: Any, **kwargs: Any) -> Any:
        self.may_have_changed = True  # looking at every step would take longer than a replay
        return super().add_request(*args, **kwargs)

    @contextlib.contextmanager
    def pause(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with super().pause(*args, **kwargs) as released:
            self.may_have_changed = True
            yield released

    def warmup(self) -> None:
        with self._evaluating(self.model):
            self._follow_model()
            super().warmup()

    def start(self) -> None:
        self._evaluate(self.model)
        super().start()

    def stop(self, *args: Any, **kwargs: Any) -> None:
        super().stop(*args, **kwargs)
        self._restore_modes()

    def join(self, *args: Any, **kwargs: Any) -> None:
        super().join(*args, **kwargs)
        self._restore_modes()

    def _follow_model(self) -> None:
        self.may_have_changed = False
        # While there is an obstacle, a new processor may have turned the graphs on again.
        if self.has_graphs and ((facts := facts_of(self.model)) is None or facts != self.facts):
            self.facts = facts
            self.renew_graphs(allowed=facts is not None)

    @contextlib.contextmanager
    def _evaluating(self, model: Any) -> Iterator[None]:
        self._evaluate(model)
        try:
            yield
        finally:
            self._restore_modes()

    def _evaluate(self, model: Any) -> None:
        self.in_training += [module for module in model.modules() if module.training]
        model.eval()

    def _restore_modes(self) -> None:
        """Stock leaves a model that was training in evaluation mode."""
        while self.in_training and not (hasattr(self, "model") and self.is_running()):
            self.in_training.pop().training = True


def _with_defaults(config: ContinuousBatchingConfig, graphs: bool) -> ContinuousBatchingConfig:
    """The engine takes any attention but FlashAttention to need masks, and so to shun graphs."""
    config = copy.deepcopy(config)
    config.max_blocks_per_request = 0  # or it would warn that it has no use for them
    compiles = config.varlen_compile_config or config.decode_compile_config
    pads = config.q_padding_interval_size or config.kv_padding_interval_size  # asks for all graphs
    if graphs and config.use_cuda_graph is None and not (compiles or pads):
        # Steps with prompts seldom repeat a shape, so their graphs would pile up unused.
        config.use_cuda_graph = False, True
    if graphs and config.use_async_batching is None:
        config.use_async_batching = bool(pads) or any(config.cuda_graph_booleans)
    return config
