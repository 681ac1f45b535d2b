"""Telling a model's text decoder, and the models around it, from the towers beside it."""

from torch import nn
from transformers import PreTrainedModel

from mixkern.hf.architectures import WRAPPERS


def models_in(model: nn.Module) -> list[PreTrainedModel]:
    """Its transformers models, from the outermost to the decoder, without a wrapper's towers."""
    models = every_model(model)
    if not models or models[0].config.model_type not in WRAPPERS:
        return models
    outer, kind = models[0], models[0].config.get_text_config().model_type
    inside = every_model(outer)
    decoders = [x for x in every_model(outer.get_decoder()) if x.config.model_type == kind]
    around = holders(outer, decoders[-1]) if decoders else [outer]
    return around + [x for x in models if x not in inside]


def every_model(model: nn.Module) -> list[PreTrainedModel]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def holders(model: nn.Module, decoder: nn.Module) -> list[PreTrainedModel]:
    """The transformers models that hold the decoder, and the decoder last."""
    return [x for x in every_model(model) if decoder in x.modules()]


def wrappers_in(model: nn.Module) -> list[PreTrainedModel]:
    """The multimodal ones of `models_in`. The last of them calls the text model."""
    return [x for x in models_in(model) if x.config.model_type in WRAPPERS]
