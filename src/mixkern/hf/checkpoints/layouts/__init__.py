"""One reader for each stored layout, and the choice among them."""

from typing import Any, Protocol

from transformers import PreTrainedModel

from mixkern.hf.checkpoints.files import Stored
from mixkern.hf.checkpoints.layouts import block_fp8, compressed, mxfp4, plain
from mixkern.hf.checkpoints.weights import Weight


class Layout(Protocol):
    """A module that knows one way to store weights. `settings` is the `quantization_config`."""

    def check_config(self, settings: dict[str, Any], model: PreTrainedModel, keep: bool) -> None:
        """Raise for what shows without any weights. `keep` says that experts are to stay packed."""

    def join(self, settings: dict[str, Any], tensors: dict[str, Stored]) -> list[Weight]:
        """The quantized weights among the tensors."""


# mixkern reads these itself, and keeps their experts as stored.
PACKED: dict[str, Layout] = {"fp8": block_fp8, "mxfp4": mxfp4}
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
    if "quant_algo" in settings:
        return "modelopt"
    method = settings.get("quant_method", "unnamed")
    return getattr(method, "value", method)


def choose(settings: dict[str, Any]) -> Layout:
    method = method_of(settings)
    if method is None or method in LIBRARIES:
        return plain
    if method == "compressed-tensors":
        return compressed
    if method in PACKED:
        return PACKED[method]
    name = f"ModelOpt's {settings['quant_algo']}" if "quant_algo" in settings else f"the {method}"
    raise ValueError(f"its weights are in {name} layout, which mixkern does not read")
