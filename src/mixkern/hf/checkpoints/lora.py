"""Loading a PEFT adapter along with its base. Call `wrap_peft` before one meets packed layers."""

from torch import nn

from mixkern.hf.adapters.packed_peft import wrap_peft

__all__ = ["check_placed", "wrap_peft"]


def check_placed(model: nn.Module) -> None:
    """transformers puts an offloaded layer's adapter where the layer will not find it."""
    for path, layer in model.named_modules():
        if hasattr(layer, "base_layer") and any(x.is_meta for x in layer.parameters()):
            raise ValueError(
                f"the adapter is for {path}, which device_map offloads; keep that layer on a "
                "device, or merge the adapter first"
            )
