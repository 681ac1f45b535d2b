"""Documents that are packed into rows: where they start, and what the layers need of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from mixkern.hf.inputs.nonzero import true_indices
from mixkern.hf.refusals import refuse_if


@dataclass(frozen=True)
class Documents:
    """A masked token belongs to the document before it, or else to its row's first."""

    first: Tensor  # (B, T) int32: the slot of the first real token of each token's document
    cu_seqlens: Tensor  # int32 offsets into the B · T tokens, which part padding from documents too
    holes: Tensor | None  # the masked ones of those tokens that lie inside a document
    longest: int  # an upper bound


def find_starts(
    inputs: Mapping[str, Any], numbers: Tensor | None, real: Tensor | None, tokens: Tensor
) -> Tensor | None:
    """(B, T): the real tokens that start a document, but for each row's first. None if none can.

    `numbers` is the padding mask, which may number the documents.
    """
    shape, device = tokens.shape[:2], tokens.device
    if shape[1] == 1:
        return None
    labels = [] if numbers is None or numbers.dtype == torch.bool else [numbers]
    if (seq_idx := inputs.get("seq_idx")) is not None:
        labels.append(fit("seq_idx", seq_idx, shape, device))
    if (offsets := inputs.get("cu_seq_lens_q")) is not None:
        labels.append(_number_tokens(offsets.to(device), shape[0] * shape[1]).view(shape))
    positions = inputs.get("position_ids")
    if positions is None and not labels:
        return None

    index = torch.arange(shape[1], device=device).expand(shape)
    latest = index if real is None else torch.where(real, index, -1).cummax(1).values
    previous = F.pad(latest, (1, -1), value=-1)  # the nearest real token before each token
    follows, previous = previous >= 0, previous.clamp(min=0)
    starts = torch.zeros_like(follows)
    for label in labels:
        starts = starts | (label != label.gather(1, previous))
    if positions is not None:
        # Of four multimodal rows the first is the text's. Three fall together only in text.
        axes = positions[:1] if positions.ndim == 3 and len(positions) == 4 else positions
        axes = fit("position_ids", axes[(None,) * (3 - axes.ndim)], shape, device)
        falls = axes < axes.gather(2, previous.expand_as(axes))
        starts = starts | falls.all(0) | (axes == 0).all(0)
    return starts & follows if real is None else starts & follows & real


def from_starts(starts: Tensor, real: Tensor | None) -> Documents:
    length = starts.shape[1]
    index = torch.arange(length, device=starts.device)
    opening = 0 if real is None else real.byte().argmax(1, keepdim=True)
    first = torch.where(starts, index, opening).cummax(1).values
    edges, holes = starts | (index == 0), None
    if real is not None:
        # The document of the nearest real token at or after each token.
        coming = torch.where(real, first, length).flip(1).cummin(1).values.flip(1)
        inside = (coming == first) & (index >= first)
        edges = edges | (inside != inside.roll(1, 1))
        holes = true_indices((inside & ~real).flatten())
    offsets = true_indices(F.pad(edges.flatten(), (0, 1), value=True), fill=edges.numel()).int()
    longest = length if is_tracing(offsets) else int(offsets.diff().max())
    return Documents(first.int(), offsets, holes, longest)


def _number_tokens(offsets: Tensor, count: int) -> Tensor:
    wrong = (offsets[0] != 0) | (offsets[-1] > count) | (offsets.diff() < 0).any()
    refuse_if(wrong, "a cu_seq_lens_q that falls, starts past 0 or ends past the last token")
    index = torch.arange(count, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, index, right=True)


def fit(name: str, marks: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    rows, length = shape
    if marks.shape[-1] != length or (marks.ndim > 1 and marks.shape[-2] not in (1, rows)):
        raise ValueError(
            f"{name} has shape {tuple(marks.shape[-2:])}; it needs to be ({rows}, {length})"
        )
    return marks.to(device).expand(*marks.shape[:-2], rows, length)
