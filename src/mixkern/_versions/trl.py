"""The private API of TRL."""

# It passes on every call that does not ask for the fused head. See accelerate's `FLOAT32_WRAPPER`.
HEAD_WRAPPER = "trl.trainer.utils", "_fused_forward", "original_forward"
