"""What the layers that carry a state share: their cache, masked tokens and packed documents."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.activations import ACT2FN

from mixkern._core.backends import LIMITS
from mixkern._versions.torch import own_parameters
from mixkern.hf.inputs.batch import Batch
from mixkern.hf.refusals import refuse, refuse_unread
from mixkern.ops.conv import causal_conv1d, causal_conv1d_step

SHARED = "_mixkern_shared"  # on a mixer's twin in a decoding step: what `share_rates` found


class Recurrence:
    """One pass of one layer: a short convolution, and then perhaps a scan."""

    def __init__(
        self, mixer: Any, conv: Any, hidden: Tensor, cache: Cache | None, batch: Batch | None
    ) -> None:
        if batch is None:
            refuse_unread()
        if hasattr(conv, "base_layer"):
            refuse("a PEFT adapter on a mixer's conv1d; list it in modules_to_save to train it")
        self.mixer, self.conv, self.cache = mixer, conv, cache
        self.layer: Any = None
        self.continues = is_one = False
        if cache is not None:
            self.layer = cache.layers[mixer.layer_idx]
            self.continues = self.layer.has_previous_state[0]
            is_one = self.continues and hidden.shape[1] == 1 and not self.layer.record_past
        self.real = None if batch.real is None else batch.real.to(hidden.device)
        self.holes = batch.slots is not None
        self.seq_idx = None if batch.documents is None else batch.documents.first.to(hidden.device)
        self.is_step = is_one and self.real is None and not torch.is_grad_enabled()

    def hide(self, x: Tensor) -> Tensor:
        """x, which is (B, T, ...), with zeros for the masked tokens."""
        return x if self.real is None else x.masked_fill(~self.real[..., *[None] * (x.ndim - 2)], 0)

    def convolve(self, x: Tensor, channels: tuple[int, int] | None = None) -> Tensor:
        """(B, T, C), with the mixer's activation. Masked tokens are skipped, and give any value."""
        if self.is_step:
            if hasattr(self.layer, "increase_count"):  # from transformers 5.25
                self.layer.increase_count(0)
            # The cache holds W inputs, (B, C, W), of which nothing ever reads the oldest.
            return self._activated(x, step=self.layer.conv_states[0][..., 1:].mT)
        seen, width = self.hide(x), self.mixer.conv_kernel_size
        if self.cache is not None:
            index = self.mixer.layer_idx
            seen = self.cache.update_conv_state(seen.mT, index, conv_kernel_size=width).mT
        earlier, seq_idx = seen.shape[1] - x.shape[1], self.seq_idx
        if self.real is None or not (self.holes or self.cache is not None):
            if not earlier:
                return self._activated(seen, channels=channels, seq_idx=seq_idx)
            initial = F.pad(seen[:, :earlier], (0, 0, width - 1 - earlier, 0))
            return self._activated(x, initial_states=initial, seq_idx=seq_idx)

        # Masked tokens move to the front, where zeros are what a sequence starts from anyway.
        order = F.pad(self.real, (earlier, 0), value=True).byte().argsort(dim=1, stable=True)
        rows = torch.arange(len(order), device=order.device)[:, None]
        seen = seen[rows, order]
        if seq_idx is not None:
            seq_idx = F.pad(seq_idx, (earlier, 0)).gather(1, order)
        if self.cache is not None and self.layer.record_past:
            self.layer.conv_states[0] = seen.mT
        elif self.cache is not None:
            self.layer.conv_states[0].copy_(seen[:, -width:].mT)
        y = self._activated(seen, channels=channels, seq_idx=seq_idx)
        return y[rows, order.argsort(1)[:, earlier:]]

    def convolve_apart(self, *parts: Tensor) -> list[Tensor]:
        """For runs of channels that lie in separate tensors. Only a cache needs them joined."""
        widths = [x.shape[-1] for x in parts]
        if self.cache is not None:
            return list(self.convolve(torch.cat(parts, -1)).split_with_sizes(widths, -1))
        runs = [(sum(widths[:i]), sum(widths[: i + 1])) for i in range(len(parts))]
        return [self.convolve(x, run) for x, run in zip(parts, runs, strict=True)]

    def scan(
        self,
        whole: Callable[..., Any],
        step: Callable[..., Tensor],
        tokens: dict[str, Tensor],
        **others: Any,
    ) -> Tensor:
        """Runs an operation or its step. `tokens` has those of its inputs that are (B, T, ...)."""
        if self.cache is None:
            return whole(**tokens, **others, seq_idx=self.seq_idx)
        if self.is_step:
            token = {name: x.squeeze(1) for name, x in tokens.items()}
            return step(self.layer.recurrent_states[0], **token, **others).unsqueeze(1)
        state = self.layer.recurrent_states[0].clone() if self.continues else None
        others["return_final_states"] = True
        # Assisted generation asks for the states after each of the last tokens, to roll back to.
        kept = getattr(self.layer, "recurrent_states_to_keep", 0) if self.layer.record_past else 0
        if not kept:
            y, state = whole(**tokens, **others, seq_idx=self.seq_idx, initial_states=state)
            self.cache.update_recurrent_state(state, self.mixer.layer_idx)
            return y
        outputs, states, length = [], [], next(iter(tokens.values())).shape[1]
        for start, end in itertools.pairwise([0, *range(max(length - kept, 1), length), length]):
            piece = {name: x[:, start:end] for name, x in tokens.items()}
            y, state = whole(**piece, **others, initial_states=state)
            outputs.append(y)
            states.append(state)
        self.cache.update_recurrent_state(states, self.mixer.layer_idx)
        return torch.cat(outputs, 1)

    def _activated(self, x: Tensor, **options: Any) -> Tensor:
        name = getattr(self.mixer, "activation", None)
        if name in ("silu", "swish"):
            return self.conv(x.mT, activation="silu", **options).mT
        y = self.conv(x.mT, activation=None, **options).mT
        return y if name is None else ACT2FN[name](y)


def convolve(
    conv: Any,
    x: Tensor,
    step: Tensor | None = None,
    channels: tuple[int, int] | None = None,
    **options: Any,
) -> Tensor:
    """x is (B, C, T), as for the stock module, or holds just that run of its `channels`.

    `step` is the state for one step of decoding.
    """
    if not options:  # a call from outside the mixer
        return nn.Conv1d.forward(conv, x)
    weight, bias = conv.weight.squeeze(1), conv.bias
    if channels is not None:
        weight, bias = weight[slice(*channels)], None if bias is None else bias[slice(*channels)]
    if step is None:
        return causal_conv1d(x.mT, weight, bias, **options).mT
    return causal_conv1d_step(step, x.squeeze(2), weight, bias, **options).unsqueeze(2)


def rates_of(mixer: Any, dtype: torch.dtype) -> Tensor:
    """Each head's rate of decay, as a negative number."""
    shared = getattr(mixer, SHARED, {}).get("rates")
    return -mixer.A_log.to(dtype).exp() if shared is None else shared


def has_rates(module: nn.Module) -> bool:
    return "A_log" in own_parameters(module)


def share_rates(mixers: list[tuple[Any, dict[str, Any]]]) -> None:
    """Compute all layers' rates at once, into their dicts, and spare each layer three launches."""
    logs = [mixer.A_log for mixer, _ in mixers]
    are_alike = len({(x.shape, x.dtype) for x in logs}) == 1
    rates = -torch.stack(logs).float().exp() if are_alike else [None] * len(logs)
    for (_, shared), own in zip(mixers, rates, strict=True):
        shared["rates"] = own


def filter_width(mixer: Any) -> tuple[str, int, int]:
    return "filter width", mixer.conv_kernel_size, LIMITS["causal_conv1d"]["W"]
