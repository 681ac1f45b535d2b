"""Finding the layer that keeps a model of an unlisted type from being patched."""

import re
from typing import Any

from torch import nn

from mixkern.hf.adapters import attention
from mixkern.hf.architectures import ARCHITECTURES, WRAPPERS, config_refusal
from mixkern.hf.patching.models import every_model

# The attributes in which the decoders keep their layers that mix tokens.
MIXING = {
    *("attention", "attn", "multi_head_attention", "self_attention", "self_attn"),
    *("conv", "linear_attn", "mamba", "mixer"),
}
_ENDINGS = ("Attention", "Conv", "Convolution", "Mixer", "RecurrentBlock", "LSTMLayer")
_TOWER = re.compile("audio|image|vision|visual")


def cause(model: nn.Module) -> str:
    """A clause to end a refusal with. It is empty if the type is listed, or no layer stands out."""
    outer = every_model(model)[0]
    is_wrapper = outer.config.model_type in WRAPPERS
    if (outer.config.get_text_config() if is_wrapper else outer.config).model_type in ARCHITECTURES:
        return ""
    text = outer if outer.config.is_encoder_decoder else outer.get_decoder()
    config: Any = getattr(text, "config", outer.config)
    if config.model_type in ARCHITECTURES and not config_refusal(config):
        path = next(path for path, module in model.named_modules() if module is text)
        return f". Its {config.model_type} text model, {path}, can be patched by itself"
    inside, found = set(text.modules()), []
    for path, module in model.named_modules():
        is_mixing = path.rpartition(".")[2] in MIXING or type(module).__name__.endswith(_ENDINGS)
        if (
            module in inside
            and is_mixing
            and not _TOWER.search(path)
            and (fault := _fault(path, module))
        ):
            found.append((*fault, path, type(module).__name__))
    if not found:
        return ""
    _, what, path, name = min(found, key=lambda x: x[0])
    return f". The cause is {path}, a {name}, which {what}"


def _fault(path: str, layer: nn.Module) -> tuple[int, str] | None:
    """The surer a sign, the lower its rank: a model's other layers may be of kinds that we take."""
    if any("Indexer" in type(part).__name__ for part in layer.children()):
        return 0, "is sparse attention that chooses its keys in a way of its own"
    if hasattr(layer, "x_proj") or hasattr(layer, "x_proj_weight"):
        return 0, "is a Mamba-1 scan, with a decay for each channel and state"
    if "cross" in path.lower() or getattr(layer, "is_cross_attention", False):
        return 1, "is cross-attention"
    if attention.replaces(layer):
        if getattr(layer, "is_causal", None) is False:
            return 1, "is not causal"
        return 4, "has not been shown to give the stock results on mixkern.attention"
    if any(map(attention.replaces, layer.modules())):
        return None
    if type(layer).__name__.endswith("Attention") and not hasattr(layer, "conv1d"):
        return 2, "computes its own attention, out of the reach of transformers' registry"
    return 3, "mixes tokens in a way that no adapter takes"
