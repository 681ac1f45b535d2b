"""`patch`, `unpatch` and `from_pretrained`, which import transformers on first use."""

import os
from typing import Any, Literal

from torch import nn

from mixkern._core.checks import check_choice
from mixkern.patch_report import PatchReport


def patch(
    model: nn.Module,
    *,
    fused_loss: bool = False,
    fp8: bool = False,
    norms: bool = True,
    rotary: bool = True,
    mlps: bool = True,
    experts: bool = True,
    lora: bool = True,
    hyper_connections: bool = True,
    graphs: bool = True,
    fp8_cache: bool = False,
) -> PatchReport:
    """Make a transformers causal decoder, or a module that wraps one, run on mixkern, in place.

    In a multimodal model that is the text decoder; the towers for images and sound stay stock.

    Only this instance changes: it gets its own copy of its config, and keeps its parameters and
    `state_dict` keys. Patching again gives the model that the new keywords describe. Returns a
    report to print.

    Args:
        fused_loss: in training mode, compute the loss from `labels` without forming the logits.
        fp8: in training mode, run the experts and the dense projections on block-FP8 products.
        norms: False leaves the RMS norms stock.
        rotary: False leaves the rotation of queries and keys stock.
        mlps: False leaves the gated MLPs stock.
        experts: False leaves the experts stock.
        lora: False leaves PEFT's LoRA layers stock.
        hyper_connections: False leaves the hyper-connections stock.
        graphs: False leaves `generate`'s decoding loop stock, with no CUDA graphs.
        fp8_cache: hold keys and values in FP8 while a graph decodes.

    Raises ValueError, with the model untouched, for an architecture or a layer that mixkern cannot
    get right.
    """
    _check(model)
    from mixkern.hf.options import Options
    from mixkern.hf.patching import install, report

    layers = norms, rotary, mlps, experts, lora, hyper_connections
    options = Options(fused_loss, fp8, *layers, graphs, fp8_cache)
    return report.make_report(model, install.patch(model, options))


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    packed: Literal["experts", "all"] = "experts",
    **kwargs: Any,
) -> Any:
    """Load a causal language model as `AutoModelForCausalLM.from_pretrained` does, and patch it.

    A multimodal checkpoint loads whole, with its towers, unless it comes with a PEFT adapter that
    was trained on its text model alone.

    The keywords of `patch` go to it. No code is fetched unless `use_kernels` or
    `trust_remote_code` asks for it.

    Args:
        packed: which of the checkpoint's FP8, FP4 and INT4 matrices stay as stored: frozen, and
            saved back byte for byte. With "experts" the dense ones are expanded, and can be
            trained. Activations are not quantized.

    Raises ValueError for an architecture or a layout that mixkern cannot get right, before the
    weights are fetched, and for a damaged file or a missing or misshapen tensor, which it names.
    """
    check_choice("packed", packed, ("experts", "all"))
    from mixkern.hf.checkpoints.loading import load
    from mixkern.hf.options import KEYWORDS, Options
    from mixkern.hf.patching import install

    options = Options(**{name: kwargs.pop(name) for name in KEYWORDS if name in kwargs})
    model, info = load(os.fspath(name_or_folder), kwargs, dense=packed == "all")
    install.patch(model, options)
    return (model, info) if kwargs.get("output_loading_info") else model


def unpatch(model: nn.Module) -> None:
    """Give a model back the layers that it had before `patch`, with packed weights expanded."""
    _check(model)
    from mixkern.hf.patching import install

    install.unpatch(model)


def _check(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is of type {type(model).__name__}; it needs to be a transformers model"
        )
