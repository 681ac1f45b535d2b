"""Checking a PEFT adapter that was loaded along with its base."""

from torch import nn

from mixkern.hf.adapters.packed_peft import refuse_offloaded


def check_placed(model: nn.Module) -> None:
    """Refuse what transformers has left out, or put where an offloaded layer will not find it."""
    for layer in model.modules():
        if len(getattr(layer, "lora_magnitude_vector", ())):
            raise ValueError(
                "the adapter is DoRA, whose magnitudes transformers does not load; load its base, "
                "and then call peft.PeftModel.from_pretrained"
            )
    refuse_offloaded(model)
