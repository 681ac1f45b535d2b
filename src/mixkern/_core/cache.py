"""The one cache of host work: launch plans, tables of members, and checks that already passed.

It never holds a user's tensor or a result. `MIXKERN_HOST_CACHE=0` turns it off.
"""

import functools
import os
from collections.abc import Hashable
from typing import Any

ENTRIES = 0 if os.environ.get("MIXKERN_HOST_CACHE") == "0" else 2048


class Entry:
    calls = 0
    value: Any = None


@functools.lru_cache(maxsize=ENTRIES)
def entry(*key: Hashable) -> Entry:
    """The place for what follows from `key`. It is empty if the key is new, or long unused."""
    return Entry()


def forget() -> None:
    """Call it after changing anything that launchers read, such as a tile configuration."""
    entry.cache_clear()
