"""The graphs that one model keeps between calls. They go when it changes, and when it is freed."""

import weakref
from typing import Any

from torch import nn

from mixkern.hf.decoding.fingerprint import Fingerprint
from mixkern.hf.decoding.graphs import Capturer
from mixkern.hf.decoding.step import Step

MAX_IDLE = 4
_MAX_KNOWN = 64

_engines: weakref.WeakKeyDictionary[nn.Module, "Engine"] = weakref.WeakKeyDictionary()


class Engine:
    """A call takes a step out while it uses it, so no two threads ever share one."""

    def __init__(self, found: Fingerprint) -> None:
        self.facts = found.facts
        self.known: dict[Any, Any] = {}  # what each kind of step's rehearsal found
        idle: dict[Any, Step] = {}
        self.idle = idle  # the longest unused comes first
        # A model that leaves the GPU takes its graphs along.
        self.watch = weakref.ref(found.storages[0], lambda _: idle.clear())

    def learn(self, key: Any, finding: Any) -> None:
        if len(self.known) >= _MAX_KNOWN:
            self.known.clear()
        self.known[key] = finding

    def put_back(self, key: Any, step: Step, capturer: Capturer) -> None:
        self.idle[key], room = step, capturer.idle_bytes
        for count, (key, step) in enumerate(reversed(self.idle.copy().items())):
            room -= step.nbytes()
            if room < 0 or count >= MAX_IDLE:
                self.idle.pop(key, None)


def engine_for(model: nn.Module, found: Fingerprint) -> Engine:
    engine = _engines.get(model)
    if engine is None or engine.facts != found.facts or engine.watch() is None:
        engine = _engines[model] = Engine(found)
    return engine


def forget(model: nn.Module) -> None:
    for module in model.modules():
        _engines.pop(module, None)
