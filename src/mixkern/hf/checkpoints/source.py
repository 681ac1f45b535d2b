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
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import is_peft_available

from mixkern._versions import transformers as private
from mixkern.hf.architectures import config_refusal
from mixkern.hf.checkpoints import files


@dataclass(frozen=True)
class Source:
    name: str  # of the model itself, even if an adapter was asked for
    adapter: str | None
    config: PreTrainedConfig
    settings: dict[str, Any]  # how its weights are quantized
    hub: dict[str, Any]
    options: dict[str, Any]  # the keywords that are neither the hub's nor the config's

    @property
    def adapter_hub(self) -> dict[str, Any]:
        return _adapter_hub(self.hub, self.options)

    def skeleton(self) -> PreTrainedModel:
        """The stock model, with shapes and no values."""
        config = copy.deepcopy(self.config)
        private.choose_implementations(config, "eager", "eager")
        with torch.device("meta"):
            return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)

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
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        config, options = _read_config(os.fspath(config), hub, options)
    if reason := config_refusal(config):
        raise ValueError(f"{config.model_type} {reason}")
    if options["trust_remote_code"] and "AutoModelForCausalLM" in getattr(config, "auto_map", ()):
        raise ValueError(
            "trust_remote_code=True would run the repository's own model code, which mixkern "
            f"cannot patch; leave it out to use transformers' {config.model_type}"
        )
    return Source(name, adapter, config, _settings(name, config, hub), hub, options)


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
    if "auto_map" in about and about.get("model_type") not in CONFIG_MAPPING:
        raise ValueError(f"{about.get('model_type')} needs code from outside transformers")
    try:
        config, rest = AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, trust_remote_code=False, **hub, **settings
        )
    except StrictDataclassError as error:
        raise ValueError(f"its config is not valid: {error}") from error
    # A config.json may name hub kernels as well.
    chosen = options.get("attn_implementation"), options.get("experts_implementation")
    private.choose_implementations(config, *chosen)
    return config, {key: x for key, x in rest.items() if key in settings} | kept


def _settings(name: str, config: PreTrainedConfig, hub: dict[str, Any]) -> dict[str, Any]:
    # Older ModelOpt exports say how they are quantized only in a file of their own.
    export = (_json(name, "hf_quant_config.json", hub) or {}).get("quantization", {})
    if export.get("quant_algo"):
        return export
    settings = getattr(config, "quantization_config", None) or {}
    return copy.deepcopy(settings if isinstance(settings, dict) else settings.to_dict())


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
