"""One reader for each stored layout, and the choice among them."""

from typing import Any, Protocol

from transformers import PreTrainedModel

from mixkern.hf.checkpoints.files import Stored
from mixkern.hf.checkpoints.layouts import (
    block_fp8,
    compressed,
    compressed_library,
    fp4_experts,
    modelopt,
    mxfp4,
    plain,
)
from mixkern.hf.checkpoints.weights import Weight


class Layout(Protocol):
    """A module that knows one way to store weights. `settings` is the `quantization_config`."""

    def check_config(self, settings: dict[str, Any], model: PreTrainedModel, keep: bool) -> None:
        """Raise for what shows without any weights. `keep` says that experts are to stay packed."""

    def join(self, settings: dict[str, Any], tensors: dict[str, Stored]) -> list[Weight]:
        """The quantized weights among the tensors."""


# mixkern reads these itself, and can keep their matrices as stored.
PACKED: tuple[Layout, ...] = (block_fp8, compressed, fp4_experts, modelopt, mxfp4)
# transformers hands these to their own libraries, whose tensors only those can check.
LIBRARIES = frozenset(
    """
    aqlm auto-round awq bitnet bitsandbytes gemma gptq higgs hqq quanto sinq spqr torchao vptq
    """.split()  # noqa: SIM905
)


def method_of(settings: dict[str, Any]) -> str | None:
    if not settings:
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else "unnamed")
    return getattr(method, "value", method)


def choose(settings: dict[str, Any], model: PreTrainedModel) -> Layout:
    method, marks = method_of(settings), vars(model.config) | settings
    if method is None:
        return plain
    if method == "modelopt" or "quant_algo" in settings:
        return modelopt
    if method in LIBRARIES:
        return plain
    if method == "compressed-tensors":
        return compressed if compressed.reads(settings, model) else compressed_library
    if method == "fp8" and marks.get("moe_quant_algo"):
        return modelopt
    if method == "fp8":
        return fp4_experts if marks.get("expert_dtype") == "fp4" else block_fp8
    if method == "mxfp4":
        return mxfp4
    raise ValueError(f"its weights are in the {method} layout, which mixkern does not read")
