"""Tensors that hold their own values."""

from typing import Any

from transformers import PreTrainedModel

from mixkern.hf.checkpoints.files import Stored
from mixkern.hf.checkpoints.weights import Weight


def check_config(settings: dict[str, Any], model: PreTrainedModel, keep: bool) -> None:
    """Every model can hold them."""


def join(settings: dict[str, Any], tensors: dict[str, Stored]) -> list[Weight]:
    return []
