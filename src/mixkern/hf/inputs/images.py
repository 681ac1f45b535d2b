"""Images whose tokens see each other, as the attention that this adds to the causal one."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from mixkern.hf.inputs.documents import Documents, fit
from mixkern.hf.inputs.nonzero import true_indices
from mixkern.hf.refusals import refuse_if


@dataclass(frozen=True)
class ImageTokens:
    """How a wrapper marks them."""

    argument: str  # of its `forward`, with a type for each token
    types: tuple[int, ...]
    sliding_only: bool = False  # whether layers without a window stay causal
    # Whether an image has to fit the window. The stock masks of a longer one depend on the cache.
    within_window: bool = False
    setting: str | None = None  # if set, the field of the text config that needs to be "vision"


@dataclass(frozen=True)
class Images:
    """Each image's n-th query sees its n-th key and all later ones: the tokens after itself.

    In a graph the other tokens follow the last offset, so that the sizes are fixed.
    """

    queries: Tensor  # indices into the B · T tokens: each image's real ones but its last
    keys: Tensor  # and those but its first
    offsets: Tensor  # int32, into both
    sliding_only: bool


def find_images(
    marks: ImageTokens,
    config: Any,
    types: Tensor,
    real: Tensor | None,
    documents: Documents | None,
    tokens: Tensor,
) -> Images | None:
    """An image is a run of marked tokens in one document. `types` may cover cached tokens too."""
    shape, device = tokens.shape[:2], tokens.device
    if shape[1] == 1 or (marks.setting and getattr(config, marks.setting) != "vision"):
        return None
    types = fit(marks.argument, types[..., -shape[1] :], shape, device)
    marked = torch.stack([types == x for x in marks.types]).any(0)
    continues = F.pad(marked, (1, -1))
    if documents is not None:
        continues = continues & (documents.first == documents.first.roll(1, 1))
    members = (marked if real is None else marked & real).flatten()
    numbers = (marked & ~continues).flatten().cumsum(0)
    if marks.within_window:
        window, runs = config.sliding_window, numbers.where(marked.flatten(), 0)
        spans = (runs[window:] == runs[:-window]) & (runs[window:] > 0)
        refuse_if(spans.any(), f"an image of more tokens than its sliding window, {window}")
    # Numbers only rise, so the largest before a token is that of the nearest member.
    before = F.pad(numbers.where(members, 0).cummax(0).values, (1, -1))
    after = F.pad((-numbers).where(members, -len(numbers) - 1).flip(0).cummax(0).values, (1, -1))
    is_key, is_query = members & (before == numbers), members & (-after.flip(0) == numbers)

    queries, keys = ((~x).byte().argsort(stable=True) for x in (is_query, is_key))
    if not is_tracing(types):
        if not (count := int(is_query.sum())):
            return None
        queries, keys = queries[:count], keys[:count]
    firsts = true_indices(F.pad(is_query & ~is_key, (0, 1), value=True), fill=len(members))
    offsets = F.pad(is_query.cumsum(0), (1, 0))[firsts].int()
    return Images(queries, keys, offsets, marks.sliding_only)
