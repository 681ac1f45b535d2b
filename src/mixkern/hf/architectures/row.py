"""What patching needs to know about one model type."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from mixkern.hf.adapters.adapter import Adapter
from mixkern.hf.inputs.images import ImageTokens


@dataclass(frozen=True)
class Architecture:
    """Every layer that mixes tokens needs to be dense attention, or of one of `classes`."""

    classes: Mapping[str, Adapter] = field(default_factory=dict)
    oldest: str = "5.17"  # of transformers
    before: str = "is not supported"  # what is wrong before that
    groups: str | None = None  # if set, the config field that needs `oldest` only when above 1
    bystanders: tuple[str, ...] = ()  # classes that stand where a mixer does, and mix no tokens
    skips_masked: bool = False  # whether its default positions leave masked tokens uncounted
    indexed: bool = False  # whether its attention is sparse, and needs none of transformers' masks
    keyword: str = "mixkern_batch"  # under which its `classes` receive the `Batch`
    chunked: bool = False  # whether some of its layers attend in chunks


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model. Its text model needs an `Architecture`, and its towers stay stock."""

    # If it makes masks, positions or a cache for its decoder, we read the inputs before it does.
    # This then says whether positions count tokens, or are its own, with places within images.
    positions: Literal["counted", "spatial"] | None = None
    images: ImageTokens | None = None  # if an image's tokens see each other
