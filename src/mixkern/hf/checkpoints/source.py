"""What a name and the keywords of `from_pretrained` point to, before any weights are fetched."""

import copy
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import is_peft_available

from mixkern._versions import transformers as private
from mixkern.hf.architectures import WRAPPERS, config_refusal, originals
from mixkern.hf.checkpoints import files
from mixkern.hf.patching.causes import cause

EXPORT = "hf_quant_config.json"
_AUTO_CLASSES: dict[Any, Any] = {
    AutoModelForCausalLM: MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForMultimodalLM: MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForSeq2SeqLM: MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,  # some that take sound
}


@dataclass(frozen=True)
class Source:
    name: str  # of the model itself, even if an adapter was asked for
    adapter: str | None
    config: PreTrainedConfig
    settings: dict[str, Any]  # how its weights are quantized
    hub: dict[str, Any]
    options: dict[str, Any]  # the keywords that are neither the hub's nor the config's
    export: dict[str, Any] | None  # ModelOpt's file of settings
    renamed: dict[str, str]  # the `key_mapping` that its own format needs

    @property
    def adapter_hub(self) -> dict[str, Any]:
        return _adapter_hub(self.hub, self.options)

    def skeleton(self) -> PreTrainedModel:
        return _skeleton(self.config)

    def fetch(self) -> dict[str, files.Stored] | None:
        """Its tensors, or None if they are in files that only transformers reads."""
        try:
            paths = private.fetch_files(self.name, self.config, self.hub, self.options)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"the index of its shards (*.index.json) is damaged: {error}"
            ) from None
        weights_only = self.options.get("weights_only", True)
        return None if paths is None else files.list_tensors(paths, weights_only)


def resolve(name: str, options: dict[str, Any]) -> Source:
    options = dict(options)
    hub = {key: options.pop(key, None) or value for key, value in private.HUB_DEFAULTS.items()}
    # Left to itself transformers asks whether to run a repository's code, and fetches hub kernels.
    options["trust_remote_code"] = bool(options.get("trust_remote_code"))
    if options.get("use_kernels") is None:
        options["use_kernels"] = options.get("kernel_config") is not None

    adapter, pinned = None, _pin(name, hub)
    if (about := _json(name, "adapter_config.json", _adapter_hub(pinned, options))) is None:
        hub = pinned
    else:
        if not is_peft_available():
            raise ValueError("it holds an adapter, and peft is not installed")
        adapter = name
        if not os.path.exists(os.path.join(name, "config.json")):
            name = about.get("base_model_name_or_path")
            if not name:
                raise ValueError("its adapter_config.json has no base_model_name_or_path")

    config = options.pop("config", None) or name
    if renamed := originals.key_mapping(_json(name, "config.json", hub) or {}):
        options["key_mapping"] = renamed | (options.get("key_mapping") or {})
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        config, options = _read_config(os.fspath(config), hub, options)
    if reason := config_refusal(config):
        raise ValueError(f"{config.model_type} {reason}{_cause(config)}")
    loader = auto_class(config).__name__
    if options["trust_remote_code"] and loader in getattr(config, "auto_map", ()):
        raise ValueError(
            "trust_remote_code=True would run the repository's own model code, which mixkern "
            f"cannot patch; leave it out to use transformers' {config.model_type}"
        )
    export = _json(name, EXPORT, hub)
    export = export if (export or {}).get("quantization", {}).get("quant_algo") else None
    settings = _settings(config, export)
    if adapter and _is_for_text_alone(config, adapter, _adapter_hub(pinned, options)):
        config = config.get_text_config()
        if settings:
            config.quantization_config = copy.deepcopy(settings)
    return Source(name, adapter, config, settings, hub, options, export, renamed)


def _is_for_text_alone(config: PreTrainedConfig, adapter: str, hub: dict[str, Any]) -> bool:
    """Whether it was trained on a wrapper's text model, whose layers have other names there."""
    if config.model_type not in WRAPPERS:
        return False
    if type(config.get_text_config()) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    from peft import load_peft_weights

    keys = load_peft_weights(adapter, "cpu", **hub)
    return any(key.startswith("base_model.model.model.layers.") for key in keys)


def auto_class(config: PreTrainedConfig) -> Any:
    """For a wrapper, AutoModelForCausalLM comes last: it would leave some without their towers."""
    order = list(_AUTO_CLASSES)
    if "text_config" in config.sub_configs:
        order = order[1:] + order[:1]
    for loader in order:
        if type(config) in _AUTO_CLASSES[loader]:
            return loader
    raise ValueError(f"transformers has no {config.model_type} model with a language-model head")


def _skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The stock model, with shapes and no values."""
    config = copy.deepcopy(config)
    private.choose_implementations(config, "eager", "eager")
    with torch.device("meta"):
        return _AUTO_CLASSES[auto_class(config)][type(config)](config)


def _cause(config: PreTrainedConfig) -> str:
    try:
        return cause(_skeleton(config))
    except Exception:  # the refusal stands, whatever keeps transformers from building the model
        return ""


def _pin(name: str, hub: dict[str, Any]) -> dict[str, Any]:
    """Name the commit, so that the files checked are those loaded, and the cache answers alone."""
    if os.path.isdir(name):
        return hub
    if os.path.isabs(name) or name.startswith("."):
        raise FileNotFoundError(f"there is no folder {name}")
    path = Path(private.find_file(name, "config.json", hub) or "").as_posix()
    commit = re.search("/snapshots/([0-9a-f]{40})/", path)
    return hub | {"revision": commit[1]} if commit else hub


def _read_config(
    name: str, hub: dict[str, Any], options: dict[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The config with the caller's settings in it, and the other keywords."""
    apart = ("adapter_kwargs", "code_revision", "dtype", "quantization_config", "torch_dtype")
    kept = {key: x for key, x in options.items() if key in (*apart, "trust_remote_code")}
    settings = {key: x for key, x in options.items() if key not in kept}
    about = _json(name, "config.json", hub) or {}
    translated = originals.translate(about)
    if not translated and "auto_map" in about and about.get("model_type") not in CONFIG_MAPPING:
        raise ValueError(f"{about.get('model_type')} needs code from outside transformers")
    try:
        if translated:
            config, rest = CONFIG_MAPPING[translated["model_type"]].from_dict(
                translated, return_unused_kwargs=True, **settings
            )
        else:
            config, rest = AutoConfig.from_pretrained(
                name, return_unused_kwargs=True, trust_remote_code=False, **hub, **settings
            )
    except StrictDataclassError as error:
        raise ValueError(f"its config is not valid: {error}") from error
    # A config.json may name hub kernels as well.
    chosen = options.get("attn_implementation"), options.get("experts_implementation")
    private.choose_implementations(config, *chosen)
    return config, {key: x for key, x in rest.items() if key in settings} | kept


def _settings(config: PreTrainedConfig, export: dict[str, Any] | None) -> dict[str, Any]:
    found = (getattr(x, "quantization_config", None) for x in (config, config.get_text_config()))
    settings: Any = next(filter(None, found), {})
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    # Older ModelOpt exports say how they are quantized only in their own file.
    if export and "quant_algo" not in settings:
        own = {
            "ignore" if k == "exclude_modules" else k: x for k, x in export["quantization"].items()
        }
        settings = {"quant_method": "modelopt"} | settings | own
    return copy.deepcopy(settings)


def _adapter_hub(hub: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    return hub | (options.get("adapter_kwargs") or {})


def _json(name: str, file: str, hub: dict[str, Any]) -> Any:
    """A small file of the checkpoint, or None if it is absent or out of reach."""
    if (path := private.find_file(name, file, hub)) is None:
        return None
    files.refuse_pointer(Path(path))
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
