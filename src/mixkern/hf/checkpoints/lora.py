"""Checking a PEFT adapter that was loaded along with its base."""

from torch import nn


def check_placed(model: nn.Module) -> None:
    """transformers puts an offloaded layer's adapter where the layer will not find it."""
    for path, layer in model.named_modules():
        if hasattr(layer, "base_layer") and any(x.is_meta for x in layer.parameters()):
            raise ValueError(
                f"the adapter is for {path}, which device_map offloads; keep that layer on a "
                "device, or merge the adapter first"
            )
