"""What accelerate's hooks leave on a module."""

from torch import nn

# A hook takes the place of `forward`, and keeps the real one under this name.
HOOKED_FORWARD = "_old_forward"


def is_offloaded(module: nn.Module) -> bool:
    return getattr(getattr(module, "_hf_hook", None), "offload", False)


# Its wrapper of a prepared model's `forward`: its module, its name, and its name for what it calls.
FLOAT32_WRAPPER = "accelerate.utils.operations", "forward", "model_forward"
