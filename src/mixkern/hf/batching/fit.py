"""Whether the engine can hold a model, and which of its fast paths the model can take."""

from typing import Any, NamedTuple, NoReturn

import torch
import transformers
from packaging.version import Version

from mixkern._core.backends import LIMITS, missing_kernels
from mixkern.hf.architectures import ARCHITECTURES
from mixkern.hf.batching.probe import Probe
from mixkern.hf.decoding.code import check_model
from mixkern.hf.decoding.fingerprint import fingerprint
from mixkern.hf.decoding.obstacles import watched
from mixkern.hf.decoding.trainers import autocast_of
from mixkern.hf.patching.models import models_in
from mixkern.hf.refusals import Obstacle

OLDEST = "5.27"  # of transformers, whose engine changes with every release


class Fit(NamedTuple):
    paged: bool  # whether attention can read the cache in place
    graphs: bool


def check_version(what: str) -> None:
    if Version(version := transformers.__version__).release < Version(OLDEST).release:
        raise ValueError(
            f"a model patched by mixkern cannot use {what} in transformers {version}; "
            f"install 'transformers>={OLDEST}'"
        )


def fit(model: Any) -> Fit:
    """Raises ValueError if the engine would fail on this model, or give other tokens."""
    decoder = models_in(model)[-1]
    row = ARCHITECTURES[decoder.config.model_type]
    if row.indexed:
        _refuse(model, "has sparse attention, whose indexer needs a cache of its own")
    if row.chunked:
        _refuse(model, "attends in chunks, and the engine knows only windows")
    if row.classes:
        _refuse(model, "has layers with a recurrent state, and the engine's cache holds only keys")
    devices = {x.device for x in decoder.parameters()}
    if devices != {model.device} or model.device.type == "meta":
        _refuse(model, "is offloaded or spread over devices, and the engine's cache is on one")
    kinds = str([getattr(part, "rope_type", "") for part in decoder.modules()])
    if "dynamic" in kinds or "longrope" in kinds:
        _refuse(
            model,
            "picks its rotary frequencies by the longest request, which would change the others",
        )
    probe = Probe()
    try:
        probe.run(model)
    except AttributeError as error:
        if error.obj is not probe:
            raise
        _refuse(model, f"asks its cache for {error.name}, and the engine's has none")
    _check_layers(model, probe)
    graphs = _has_kernels(model, probe) and facts_of(model) is not None and not waits(model)
    return Fit(all(use.direct for use in probe.uses), graphs)


def _check_layers(model: Any, probe: Probe) -> None:
    from transformers.generation.continuous_batching.cache import group_layers_by_attn_type

    config, uses = model.config.get_text_config(), {use.layer: use for use in probe.uses}
    groups = group_layers_by_attn_type(config)
    if probe.updated != [*range(sum(map(len, groups.values())))]:
        _refuse(model, "does not cache keys once in each layer, as the engine expects")
    if [*uses] != probe.updated:
        _refuse(model, "does not hand the engine's arguments on to its attention")
    for kind, layers in groups.items():
        window = config.sliding_window if kind == "sliding_attention" else None
        if wrong := [i for i in layers if uses[i].window != window]:
            has, gets = (
                f"a window of {x}" if x else "no window" for x in (uses[wrong[0]].window, window)
            )
            _refuse(
                model, f"has {has} in layer {wrong[0]}, and its config tells the engine of {gets}"
            )
        latent = window is None and getattr(config, "kv_lora_rank", None) is not None
        if not latent and len({shape for i in layers for shape in uses[i].stored}) > 1:
            _refuse(model, "has keys and values of several sizes, and the engine's pages have one")


def _has_kernels(model: Any, probe: Probe) -> bool:
    """The torch backend reads lengths on the host, which no graph can."""
    widest = max(shape[-1] for use in probe.uses for shape in use.stored)
    takes = model.dtype != torch.float64 and widest <= LIMITS["attention_paged"]["D"]
    return takes and model.device.type == "cuda" and missing_kernels(model.device) is None


def facts_of(model: Any) -> list[Any] | None:
    """What a graph takes for granted about the model. None if a replay would leave code out."""
    try:
        check_model(model)
        return [autocast_of(model), *fingerprint(model).facts]
    except Obstacle:
        return None


def waits(model: Any) -> bool:
    """Whether a pass makes the host wait for the device, as some stock experts do."""
    try:
        with watched(model.device):
            Probe().run(model)
    except Obstacle:
        return True
    return False


def _refuse(model: Any, reason: str) -> NoReturn:
    raise ValueError(
        f"continuous batching (generate_batch) cannot run this {model.config.model_type}, which "
        f"{reason}; call generate on a left-padded batch"
    )
