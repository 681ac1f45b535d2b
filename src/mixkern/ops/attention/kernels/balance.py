"""How evenly `hopper_shared.schedule` deals the tiles of causal keys out to the programs."""

import functools

import numpy as np


@functools.lru_cache(maxsize=1024)
def heaviest_load(slots: int, lanes: int, section_lanes: int, programs: int) -> int:
    """The most work that one program gets, counted in the work of the cheapest tile."""
    wave, place = np.divmod(np.arange(slots * lanes), programs)
    section, index = np.divmod(np.arange(slots * lanes)[::-1], slots * section_lanes)
    slot = index // np.minimum(section_lanes, lanes - section * section_lanes)
    work = np.where(section % 2, slots - slot, slot + 1)
    return int(np.bincount(np.where(wave % 2, programs - 1 - place, place), work).max())
