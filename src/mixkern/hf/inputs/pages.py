"""Where the keys lie in a decoding step that a graph repeats.

Each row of a layer's cache is a run of pages, from its first real token on. A run that is shorter
than the capacity is a ring, which a window's keys go around.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mixkern.hf.refusals import Obstacle

PAGE = 16


@dataclass(frozen=True)
class Pages:
    lengths: Tensor  # (B,): each row's real tokens, this step's included
    capacity: int  # the most that they may reach
    tables: Mapping[int, Tensor]  # for each number of slots that a layer's rows have
    scales: Mapping[int, tuple[Tensor, Tensor]]  # of FP8 keys and values, by the keys' address
    holes: bool  # whether masked tokens between real ones were left out

    def of(self, k: Tensor, v: Tensor) -> dict[str, Any]:
        """The paged operations' arguments for a layer's keys and values, (B, slots, H, D)."""
        found = {"page_table": self.tables[k.shape[1]], "kv_lens": self.lengths}
        if k.itemsize == 1:
            found["k_scale"], found["v_scale"] = self.scales[k.data_ptr()]
        return found | {"k_cache": in_pages(k), "v_cache": in_pages(v)}

    def seen(self, k: Tensor, v: Tensor, window: int | None) -> dict[str, Any]:
        """Likewise, for attention under this window."""
        if k.shape[1] < width_for(window, self.capacity) or (window and self.holes):
            raise Obstacle("a window would have to count tokens that its cache has left out")
        return self.of(k, v) | {"window": window}


def in_pages(x: Tensor) -> Tensor:
    return x.reshape(-1, PAGE, *x.shape[2:])


def width_for(window: int | None, capacity: int) -> int:
    """The slots in each row of a layer's cache."""
    return capacity if window is None else min(window + -window % PAGE, capacity)
