"""The private API of transformers: its configs' switches, and what loading leans on."""

import contextlib
import copy
import functools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.integrations.moe import _default_apply_gate
from transformers.quantizers import HfQuantizer
from transformers.utils import cached_file

Device = torch.device | str | int
CACHE_FIELD = "cache" if "cache" in GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"
HUB_DEFAULTS = {
    "cache_dir": None,
    "force_download": False,
    "local_files_only": False,
    "proxies": None,
    "revision": "main",
    "subfolder": "",
    "token": None,
}


def attention_of(config: PreTrainedConfig) -> str:
    return config._attn_implementation


def choose_attention(config: PreTrainedConfig, name: str | None) -> None:
    config._attn_implementation = name


def choose_own_attention(config: PreTrainedConfig, name: str) -> None:
    """For this config alone, not those within it."""
    config._attn_implementation_internal = name


def choose_experts(config: PreTrainedConfig, name: str) -> None:
    """For this config alone, not those within it."""
    config._experts_implementation_internal = name


def kept_manager(model: Any) -> Any:
    """What `generate_batch(persistent_manager=True)` left on the model, or None."""
    return getattr(model, "_cached_continuous_batching_manager", None)


def replace_decoding_loop(replacement: Callable[..., Any]) -> None:
    """It receives the stock loop first. `generate` looks that up on the class, not the model."""
    stock = GenerationMixin._sample

    @functools.wraps(stock)
    def loop(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    GenerationMixin._sample = loop


def prefill(model: Any, input_ids: Tensor, config: Any, kwargs: dict[str, Any]) -> Any:
    return model._prefill(input_ids, config, kwargs)


def after_tokens(model: Any, outputs: Any, kwargs: dict[str, Any], count: int) -> dict[str, Any]:
    """The decoding loop's keywords, once the mask and the positions cover `count` more tokens."""
    if not count:
        return kwargs
    # transformers would repeat the last `count` types, and not the last one.
    types = kwargs.pop("token_type_ids") if kwargs.get("token_type_ids") is not None else None
    kwargs = model._update_model_kwargs_for_generation(outputs, kwargs, num_new_tokens=count)
    if types is not None:
        kwargs["token_type_ids"] = torch.cat([types, types[:, -1:].expand(-1, count)], -1)
    return kwargs


def tuned_for_decoding(model: Any) -> Any:
    """The context in which transformers 5.17 decodes, where its own experts are quicker."""
    return getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)()


def pad_token(config: Any) -> Any:
    return config._pad_token_tensor


def is_callers(cache: Any) -> bool:
    """Whether it was passed to `generate`."""
    return getattr(cache, "_is_user_defined", False)


def runs_hub_kernel(module: nn.Module) -> bool:
    """Whether its `forward` is one that `use_kernels` has bound to it, which keeps no state."""
    own = vars(module).get("forward")
    return "_kernel_repo" in vars(module) and getattr(own, "__self__", None) is module


def is_idle_hook(hook: Any) -> bool:
    """Whether transformers has left it on a module, to do nothing in a step of decoding."""
    name = getattr(hook, "__name__", "")
    is_theirs = (getattr(hook, "__module__", None) or "").startswith("transformers.")
    return is_theirs and name in ("output_capturing_hook", "make_inputs_require_grads")


def is_checkpointed_reentrantly(layer: Any) -> bool:
    if not getattr(layer, "gradient_checkpointing", False):
        return False
    keywords = getattr(layer._gradient_checkpointing_func, "keywords", None)
    return keywords is not None and keywords.get("use_reentrant") is not False  # PyTorch's default


def runs_stock_experts(experts: Any) -> bool:
    """Whether its `forward` goes through the experts' registry, and its gate is transformers'."""
    is_registered = "experts_interface" in type(experts).forward.__code__.co_freevars
    return is_registered and type(experts)._apply_gate.__module__.startswith("transformers.")


def has_default_gate(experts: Any) -> bool:
    return type(experts)._apply_gate is _default_apply_gate


def apply_gate(experts: Any, gate_and_up: Any) -> Any:
    return experts._apply_gate(gate_and_up)


def normalize_outputs(experts: Any, outputs: Any, expert_ids: Any) -> Any:
    return experts._apply_post_expert_norm(outputs, expert_ids)


def find_file(name: str, file: str, hub: dict[str, Any]) -> str | None:
    if os.path.isfile(name):  # `config=` may name the file itself
        return None
    return cached_file(
        name,
        file,
        **hub,
        _raise_exceptions_for_gated_repo=False,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def fetch_files(
    name: str, config: PreTrainedConfig, hub: dict[str, Any], options: dict[str, Any]
) -> list[str] | None:
    """The files of weights that transformers would read, or None if it has a reader of its own."""
    find_shards = getattr(modeling_utils, "get_distributed_checkpoint_dir", None)  # not in 5.17
    if options.get("gguf_file") or (
        find_shards and find_shards(name, hub["subfolder"], None, None)
    ):
        return None
    files, _ = modeling_utils._get_resolved_checkpoint_files(
        name,
        variant=options.get("variant"),
        gguf_file=None,
        use_safetensors=options.get("use_safetensors"),
        user_agent=None,
        is_remote_code=False,
        transformers_explicit_filename=getattr(config, "transformers_weights", None),
        download_kwargs=hub,
        tqdm_class=options.get("tqdm_class"),
    )
    return [str(file) for file in files]


def map_file(file: str, weights_only: bool) -> dict[str, Any]:
    return modeling_utils.load_state_dict(file, weights_only=weights_only)


def choose_implementations(config: PreTrainedConfig, attention: Any, experts: Any) -> None:
    config._attn_implementation, config._experts_implementation = attention, experts


def read_generation_config(
    model: PreTrainedModel, name: str, hub: dict[str, Any], options: dict[str, Any]
) -> None:
    given, trust = options.get("generation_config"), options["trust_remote_code"]
    model.adjust_generation_fn(given, True, None, name, **hub, trust_remote_code=trust)


def split_experts(model: PreTrainedModel, method: str) -> None:
    """Give each expert its own linear layers where this method's quantizer will, as in Llama 4."""
    quantizer: Any = SimpleNamespace(quantization_config=SimpleNamespace(quant_method=method))
    HfQuantizer._convert_model_for_quantization(quantizer, model)


def skip_initialization(layer: Any) -> None:
    layer._is_hf_initialized = True


def forget_renamings(model: Any, key_mapping: dict[str, str]) -> None:
    """Make `save_pretrained` write the model's own names in place of these."""
    rules = model._weight_conversions
    model._weight_conversions = [
        rule for rule in rules if rule._original_source_patterns[0] not in key_mapping
    ]


def wrap_saving(save: Callable[..., Any], rename: Callable[..., Any]) -> None:
    """Wrap `save_pretrained`, and its step from a `state_dict` to a checkpoint's tensors.

    Each receives the stock function first.
    """
    stock = PreTrainedModel.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(*args: Any, **kwargs: Any) -> Any:
        return save(stock, *args, **kwargs)

    PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign]
    modeling_utils.revert_weight_conversion = functools.partial(rename, revert_weight_conversion)


def saves_only_adapters(model: Any) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def unfilled(model: PreTrainedModel, filled: set[str]) -> list[str]:
    """The model's tensors that neither a file, nor a tie, nor the model itself gives values."""
    ties = model.all_tied_weights_keys
    roots = {ties.get(name, name) for name in filled}
    optional = model._keys_to_ignore_on_load_missing or ()
    return [
        name
        for name in model.state_dict()
        if ties.get(name, name) not in roots and not any(re.search(x, name) for x in optional)
    ]


@dataclass(frozen=True)
class Destination:
    """Where a stored tensor goes, and which of a converter's inputs it is, if it passes one."""

    target: str
    converter: WeightConverter | None = None
    pattern: str | None = None

    @property
    def is_stack(self) -> bool:
        """Whether the tensor is one expert's matrix, which is stacked with the others'."""
        return self.converter is not None and type(self.converter.operations[0]) is MergeModulelist

    @property
    def patterns(self) -> list[str]:
        """The converter's inputs, such as the gate and up matrices, in the order of their rows."""
        return self.converter.source_patterns if self.converter else []


class Names:
    """How transformers maps a checkpoint's names to a model's, and back."""

    def __init__(self, model: PreTrainedModel, key_mapping: dict[str, str] | None) -> None:
        self.model, self.tensors = model, model.state_dict()
        self.rules = get_model_conversion_mapping(model, key_mapping)
        self.added: list[WeightConverter] = []

    def take_single_experts(self) -> None:
        """Quantizers store experts one by one, even if transformers knows them only in stacks."""
        if any(Destination("", x).is_stack for x in self.rules if isinstance(x, WeightConverter)):
            return
        gate, up, down = (f"experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
        self.added = [
            WeightConverter(
                [gate, up], "experts.gate_up_proj", [MergeModulelist(), Concatenate(1)]
            ),
            WeightConverter(down, "experts.down_proj", [MergeModulelist()]),
        ]

    def destinations(self, names: Iterable[str]) -> dict[str, Destination]:
        """Those of the names that the model has a place for."""
        renamings = [rule for rule in self.rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in self.rules if isinstance(rule, WeightConverter)] + self.added
        owners = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        scope = self.model.base_model_prefix, self.tensors
        found = {}
        for name in sorted(names, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, *scope)
            if target not in self.tensors and name in self.tensors:
                target, pattern = name, None
            if target in self.tensors:
                found[name] = Destination(target, owners.get(pattern), pattern)
        return found

    def converted_shapes(
        self, *inputs: tuple[Destination, tuple[int, ...]]
    ) -> dict[str, torch.Size]:
        """The model's tensors that a converter's inputs become. RuntimeError if they cannot."""
        to, shape = inputs[0]
        if to.converter is None:
            return {to.target: torch.Size(shape)}
        converter = copy.deepcopy(to.converter)
        for one, shape in inputs:
            converter.add_tensor(
                to.target, to.target, one.pattern, torch.zeros(shape, device="meta")
            )
        parts = converter.convert(to.target, model=self.model, config=self.model.config)
        return {name: tensor.shape for name, tensor in parts.items()}

    def stored_name(self, target: str) -> str:
        """What this checkpoint would call a tensor of the model, or its first part."""
        self.model._weight_conversions = [rule for rule in self.rules if rule.was_used()]
        return next(iter(revert_weight_conversion(self.model, {target: self.tensors[target]})))

    def teach_saving(self, model: Any) -> None:
        """Make `save_pretrained` undo the rules that this checkpoint needed."""
        model._weight_conversions = [rule for rule in self.rules if rule.was_used()]


@dataclass(frozen=True)
class Lazy:
    """Stands in a `state_dict` as a file's tensor does, and is read when its turn comes.

    transformers takes `tensor[...].to(device=, dtype=)`, or a slice in place of the dots.
    """

    shape: tuple[int, ...]
    read: Callable[[Device, torch.dtype], Tensor]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> "Lazy | Tensor":
        return self if index is ... else self.read("cpu", torch.float32)[index].clone()

    def to(self, device: Device, dtype: torch.dtype) -> Tensor:
        return self.read(device, dtype)
