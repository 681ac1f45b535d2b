"""Saving a quantized model under its checkpoint's names, with a config that is true of it.

A merged adapter expands layers at any time, so the config is settled only while saving.
A quantizer's hook there is not told the folder, and discards a caller's `state_dict`. So
`save_pretrained` is wrapped. Other models pass through.
"""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from mixkern._versions import transformers as private
from mixkern.hf import packed_weights
from mixkern.hf.adapters import experts
from mixkern.hf.checkpoints.accounting import Account, Entry
from mixkern.hf.checkpoints.source import EXPORT, Source
from mixkern.hf.checkpoints.weights import UNQUANTIZED, Packable

CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale", ".k_bias", ".v_bias")


@dataclass(frozen=True)
class _Origin:
    """The stored tensors that one of the model's was made of."""

    names: tuple[str, ...]
    shape: tuple[int, ...] | None = None  # of each, unless it is the model's tensor as it is
    repeat: int = 1
    extras: dict[str, Tensor] = field(default_factory=dict)

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        if self.shape is None:
            return {self.names[0]: tensor}
        parts = tensor[..., :: self.repeat].contiguous().view(len(self.names), *self.shape)
        extras = {} if tensor.dtype in UNQUANTIZED else self.extras
        return dict(zip(self.names, parts, strict=True)) | extras


@dataclass(frozen=True)
class _Record:
    origins: dict[str, _Origin]  # by the keys of `state_dict`
    quantized: dict[str, list[str]]  # the stored names of each layer that came quantized
    settings: dict[str, Any]
    export: dict[str, Any] | None
    cache_scales: dict[str, Tensor]
    anchor: str | None  # the tensor that those are written with

    def __deepcopy__(self, _: Any) -> "_Record":
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _wrap()


def remember(model: Any, source: Source, names: private.Names, account: Account) -> None:
    """Leave on a model what saving needs to know of its checkpoint."""
    _wrap()
    packed, origins = _packed_layers(model), {}
    quantized: dict[str, list[str]] = {}
    for target, entry in account.entries.items():
        path, _, leaf = target.rpartition(".")
        first, stored = entry.weights[0], tuple(weight.name for weight in entry.weights)
        if entry.to.is_stack and entry.to.converter not in names.added:
            origins[target] = _Origin(stored, first.shape)
        elif entry.to.converter is None:
            origins[target] = _Origin(stored)
        if isinstance(first, Packable):
            layers = [name.rpartition(".")[0] for name in stored]
            layers += [layers[0].rsplit(".", 2)[0]] * entry.to.is_stack
            quantized.setdefault(path, []).extend(layers)
            if path in packed:
                keys = packed_weights.buffer_names(leaf, first.format)
                origins |= {f"{path}.{keys[i]}": x for i, x in _packed_origins(entry).items()}
    scales = {x.name: x.data.read().clone() for x in account.spare if x.name.endswith(CACHE_SCALES)}
    anchor = next((key for key, x in model.named_parameters() if x.ndim == 1), None)
    model._mixkern_stored = _Record(
        origins, quantized, source.settings, source.export, scales, anchor
    )
    _settle_config(model)


def _packed_origins(entry: Entry) -> dict[int, _Origin]:
    weights: list[Any] = entry.weights
    extras = {x.name: x.read().clone() for weight in weights for x in weight.extras}
    return {
        index: _Origin(
            tuple(weight.fields[index].name for weight in weights),
            stored.shape,
            weights[0].repeat if index == 1 else 1,
            extras if index == 0 else {},
        )
        for index, stored in enumerate(weights[0].fields)
        if stored
    }


def _packed_layers(model: nn.Module) -> dict[str, nn.Module]:
    layers = {k: x for k, x in model.named_modules() if packed_weights.is_packed(x)}
    return {path.replace(".base_layer", ""): layer for path, layer in layers.items()}


def _settle_config(model: Any) -> dict[str, Any] | None:
    """Make it say which layers are still quantized, and return ModelOpt's file to go with it."""
    record, packed = model._mixkern_stored, _packed_layers(model)
    if not packed:
        vars(model.config).pop("quantization_config", None)
        return None
    expanded = {path: x for path, x in record.quantized.items() if path not in packed}
    names = [name for path, stored in expanded.items() for name in (path, *stored)]
    settings = record.settings
    if names and settings.get("quant_method") in ("fp8", "mxfp4"):
        # A list replaces transformers' own choice of the layers to leave alone.
        plain = [
            path
            for path, x in model.named_modules()
            if path not in packed
            and (getattr(getattr(x, "weight", None), "ndim", 0) == 2 or experts.replaces(x))
        ]
        settings = {key: x for key, x in settings.items() if key != "modules_to_convert"}
        settings = _exempt(settings, "modules_to_not_convert", plain + names)
    if "quant_algo" in settings or settings["quant_method"] == "compressed-tensors":
        settings = _exempt(settings, "ignore", names)
    model.config.quantization_config = settings
    export = record.export
    return export and export | {
        "quantization": _exempt(export["quantization"], "exclude_modules", names)
    }


def _exempt(settings: dict[str, Any], key: str, names: list[str]) -> dict[str, Any]:
    if not names:
        return dict(settings)
    settings = settings | {key: list(dict.fromkeys([*(settings.get(key) or ()), *names]))}
    if layers := settings.get("quantized_layers"):
        gone = set(names)
        settings["quantized_layers"] = {k: x for k, x in layers.items() if k not in gone}
    return settings


@functools.cache
def _wrap() -> None:
    private.wrap_saving(_save, _rename)


def _save(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if "_mixkern_stored" not in vars(model) or private.saves_only_adapters(model):
        return stock(model, *args, **kwargs)
    given = inspect.signature(stock).bind(model, *args, **kwargs).arguments
    if not given.get("save_original_format", True):
        _check_own_names(model)
    export, folder = _settle_config(model), Path(given["save_directory"])
    before = _entry_points(folder)
    result = stock(model, *args, **kwargs)
    written = dict(_entry_points(folder).items() - before.items())
    if given.get("is_main_process", True) and folder.is_dir():
        # transformers leaves a whole file beside new shards, and loaders would read the old one.
        stale = before.keys() - written if written else ()
        for file in *stale, folder / EXPORT:
            file.unlink(missing_ok=True)
        if export:
            (folder / EXPORT).write_text(json.dumps(export, indent=2))
    return result


def _entry_points(folder: Path) -> dict[Path, int]:
    """The files that a loader starts from, and when they were last changed."""
    files = folder / SAFE_WEIGHTS_NAME, folder / SAFE_WEIGHTS_INDEX_NAME
    return {file: file.stat().st_ctime_ns for file in files if file.is_file()}


def _check_own_names(model: nn.Module) -> None:
    for path, layer in _packed_layers(model).items():
        for name in packed_weights.names(layer):
            format = packed_weights.weight(layer, name).format
            if name == "weight" or not (format == "block_fp8" or layer.is_transposed):
                raise ValueError(
                    f"save_original_format is False, but no loader would read {path} in {format} "
                    "under the model's own names; leave it out, or call mixkern.unpatch(model)"
                )


def _rename(stock: Callable[..., Any], model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    if (record := vars(model).get("_mixkern_stored")) is None:
        return stock(model, state)
    tensors = stock(model, {key: x for key, x in state.items() if key not in record.origins})
    for key, tensor in state.items():
        if key in record.origins:
            tensors |= record.origins[key].split(tensor)
    if record.anchor in state and hasattr(model.config, "quantization_config"):
        tensors |= record.cache_scales
    return tensors
