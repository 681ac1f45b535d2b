"""A caller's cache while its keys are in a graph's buffers."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from transformers import Cache


class Loan(Sequence[Any]):
    """It stands in for the cache's layers, and calls `recall` before anything reads them."""

    def __init__(self, cache: Cache, recall: Callable[[], None]) -> None:
        self.cache, self.layers, self.recall = cache, cache.layers, recall
        self.thread = threading.get_ident()
        cache.layers = self

    def end(self) -> None:
        self.cache.layers = self.layers

    def _read(self) -> list[Any]:
        # Another thread could come in the middle of a step.
        if self.cache.layers is self and threading.get_ident() == self.thread:
            self.recall()
        return self.layers

    def __getitem__(self, index: Any) -> Any:
        return self._read()[index]

    def __len__(self) -> int:
        return len(self._read())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._read(),)
