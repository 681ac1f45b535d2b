"""The adapter for LFM2's mixer: a short convolution between two gates."""

from typing import Any

from torch import Tensor
from transformers import Cache

from mixkern.hf.adapters.adapter import Adapter
from mixkern.hf.adapters.recurrence import Recurrence, convolve, filter_width
from mixkern.hf.inputs.batch import Batch


def mix(
    mixer: Any,
    hidden_states: Tensor,
    cache: Cache | None = None,
    attention_mask: None = None,
    past_key_values: Cache | None = None,  # the cache's name before transformers 5.24
    seq_idx: Any = None,  # the `Batch`, since in 5.17 no other keyword reaches this layer
    **_: Any,
) -> Tensor:
    cache = past_key_values if cache is None else cache
    batch = seq_idx if isinstance(seq_idx, Batch) else None
    recurrence = Recurrence(mixer, mixer.conv, hidden_states, cache, batch)
    B, C, x = mixer.in_proj(hidden_states).chunk(3, -1)
    return mixer.out_proj(C * recurrence.convolve(B * x))


SHORT_CONV = Adapter(
    "mixkern.causal_conv1d", lambda mixer: [filter_width(mixer)], mix, {"Conv1d": convolve}
)
