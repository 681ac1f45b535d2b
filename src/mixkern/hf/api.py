"""`patch`, `unpatch` and `from_pretrained`."""

import os
from typing import Any

from torch import nn

from mixkern.hf.report import Left, PatchReport, Replaced


def patch(model: nn.Module) -> PatchReport:
    """Make a transformers causal decoder, or a module that wraps one, run on mixkern, in place.

    Only this instance changes: it gets its own copy of its config, and keeps its parameters and
    `state_dict` keys. Patching twice is harmless. Returns a report to print.

    Raises ValueError, with the model untouched, for an architecture that mixkern cannot get right.
    """
    _check(model)
    from mixkern.hf import architectures, install
    from mixkern.hf.adapters import experts

    name, layers = type(model).__name__, install.plan(model)
    if reason := architectures.refusal(model, replaceable=bool(layers)):
        raise ValueError(f"mixkern cannot patch {name}: {reason}")
    install.install(model)
    replaced = [Replaced(path, type(x).__name__, adapter.OPERATION) for path, x, adapter in layers]
    left = [
        Left(path, type(module).__name__, reason)
        for path, module in model.named_modules()
        if (reason := experts.obstacle(module))
    ]
    return PatchReport(name, tuple(replaced), tuple(left))


def from_pretrained(name_or_folder: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Load a causal language model as `AutoModelForCausalLM.from_pretrained` does, and patch it.

    Experts that the checkpoint holds in MXFP4 or block FP8 stay so, frozen, and are saved back byte
    for byte. No code is fetched unless `use_kernels` or `trust_remote_code` asks for it.

    Raises ValueError for an architecture or a layout that mixkern cannot get right, before the
    weights are fetched, and for a damaged file or a missing or misshapen tensor, which it names.
    """
    from mixkern.hf.checkpoints.loading import load

    model, info = load(os.fspath(name_or_folder), kwargs)
    patch(model)
    return (model, info) if kwargs.get("output_loading_info") else model


def unpatch(model: nn.Module) -> None:
    """Give a model back the layers that it had before `patch`, with quantized experts expanded."""
    _check(model)
    from mixkern.hf import install

    install.remove(model)


def _check(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is of type {type(model).__name__}; it needs to be a transformers model"
        )
