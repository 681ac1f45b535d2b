"""The hook that reads a patched decoder's inputs, before it touches its cache."""

import inspect
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from mixkern.hf.architectures import DECODERS, RECURRENT
from mixkern.hf.layout import Layout, read_layout
from mixkern.hf.refusals import RECURRENT_HOLES, refuse

IMPLEMENTATION = "mixkern"
_MARKS = ("attention_mask", "position_ids", "seq_idx", "cu_seq_lens_q")


class Guard:
    """Refuses what cannot be honoured and hands the layers a `Layout`."""

    def __init__(self, decoder: PreTrainedModel) -> None:
        # A model that was built from a patched one's config never had another attention.
        stock = decoder.config._attn_implementation
        self.stock = "eager" if stock == IMPLEMENTATION else stock
        self.parameters = list(inspect.signature(decoder.forward).parameters)
        self.handles = [decoder.register_forward_pre_hook(self, with_kwargs=True)]
        if decoder.config.model_type in DECODERS:
            self.handles.append(decoder.register_forward_hook(_check_attended, with_kwargs=True))

    def __call__(
        self, decoder: PreTrainedModel, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any]]:
        inputs = dict(zip(self.parameters, args, strict=False)) | kwargs
        if isinstance(inputs.get("attention_mask"), _Marks):
            inputs |= inputs["attention_mask"].values
        tokens = inputs.get("input_ids")
        if tokens is None:
            tokens = inputs.get("inputs_embeds")
        if tokens is None:  # the model has its own error for this
            return args, kwargs
        if decoder.config._attn_implementation != IMPLEMENTATION:
            refuse("another attention implementation while it is patched")
        if inputs.get("output_attentions"):
            refuse("output_attentions=True, since it never forms the attention weights")
        if inputs.get("is_causal") is False:
            refuse("is_causal=False")

        layout = read_layout(inputs, tokens)
        if layout.holes and decoder.config.model_type in RECURRENT:
            refuse(RECURRENT_HOLES)
        if layout.documents is not None:
            inputs |= _packed(inputs, layout)
        elif layout.unpadded and tokens.shape[1] == 1:
            inputs["attention_mask"] = None  # or each kind of layer would wait to read it again
        return (), inputs | {"mixkern_layout": layout}


def _packed(inputs: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """The arguments with which the stock code around the layers leaves packing to them."""
    if any(isinstance(value, Cache) for value in inputs.values()):
        refuse("packed documents together with a cache, which would join them")
    assert layout.documents is not None
    seq_idx = layout.documents.seq_idx
    index = torch.arange(seq_idx.numel(), device=seq_idx.device).view(seq_idx.shape)
    positions = index - layout.documents.cu_seqlens[seq_idx]
    mask = torch.ones_like(seq_idx, dtype=torch.bool)
    return {"attention_mask": mask, "position_ids": positions, "use_cache": False}


def _check_attended(decoder: PreTrainedModel, _: tuple, kwargs: dict[str, Any], out: Any) -> None:
    documents = kwargs["mixkern_layout"].documents
    if documents is not None and not documents.attended:
        refuse(f"packed documents: {decoder.config.model_type} passes no keywords to its attention")


class _Marks:
    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values


class CarryMarks:
    """transformers 5.17's Mamba2ForCausalLM drops its extra keywords, so they ride as the mask.

    This stands in for its `forward`: `model.forward(...)` would skip a hook, and join documents.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model: Any = model
        self.parameters = list(self.__signature__.parameters)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` and Trainer choose their arguments by it."""
        return inspect.signature(type(self.model).forward.__get__(self.model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(self.parameters, args, strict=False)) | kwargs
        inputs["attention_mask"] = _Marks({name: inputs.get(name) for name in _MARKS})
        if (wrapped := self.model._mixkern_stock) is not None:  # as by accelerate's autocast
            return wrapped(**inputs)
        return type(self.model).forward(self.model, **inputs)
