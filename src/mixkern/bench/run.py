"""Running one case: check it, time it, then do the same for its peers."""

import gc
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

import torch

from mixkern.bench.case import Call, Case, Error, Peer, Setup, Work
from mixkern.bench.measure import fastest, milliseconds, peak_bytes


@dataclass
class Result:
    """What was measured of one implementation."""

    name: str
    less: str | None = None
    errors: list[Error] = field(default_factory=list)
    ms: float | None = None
    mib: float | None = None
    failure: str | None = None
    skipped: str | None = None  # what is not installed

    @property
    def wrong(self) -> list[Error]:
        return [error for error in self.errors if not error.value <= error.bound]

    @property
    def status(self) -> str:
        if self.skipped:
            return "skipped"
        return "wrong" if self.wrong else "failed" if self.failure else "ok"


@dataclass
class Row:
    case: Case
    sizes: dict[str, int]
    ours: Result
    flops: int | None = None
    bytes: int | None = None
    tokens: int | None = None
    baseline: Result | None = None
    peers: list[Result] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def best_peer(self) -> Result | None:
        timed = (peer for peer in self.peers if peer.ms)
        return min(timed, key=attrgetter("ms"), default=None)

    @property
    def speedup(self) -> float | None:
        """The best peer's time over ours. A wrong result has none."""
        best = self.best_peer
        return best.ms / self.ours.ms if best and best.ms and self.ours.ms and self.ok else None

    @property
    def ok(self) -> bool:
        return self.ours.status == "ok"


def run_case(case: Case, setup: Setup, peers: bool, announce: Callable[[str], None]) -> Row:
    """Never raises for what goes wrong in the case: the row says so."""
    start = time.perf_counter()
    row = Row(case, case.sizes_for(setup), Result("mixkern"))
    try:
        gc.collect()
        torch.cuda.empty_cache()
        announce("checking")
        work = case.prepare(setup)
        row.flops, row.bytes, row.tokens = work.flops, work.bytes, work.tokens
        row.ours.errors = work.check(work.call)
        announce("timing")
        _measure(row.ours, work.timed(work.call), work, case, setup)
        # Later calls can take other paths than the first, through caches and reused buffers.
        again = work.check(work.call)
        row.ours.errors = [
            max(pair, key=_badness) for pair in zip(row.ours.errors, again, strict=True)
        ]
    except Exception as error:
        row.ours.failure = describe(error)
    else:
        if work.baseline:
            row.baseline = _run_peer(work.baseline, work, case, setup)
        for peer in work.peers if peers else ():
            announce(peer.name)
            row.peers.append(_run_peer(peer, work, case, setup))
    row.seconds = time.perf_counter() - start
    return row


def _run_peer(peer: Peer, work: Work, case: Case, setup: Setup) -> Result:
    result, is_peer = Result(peer.name, peer.less), peer is not work.baseline
    logging.disable(logging.WARNING)  # other packages' chatter would bury the progress
    try:
        if is_peer and not peer.less:
            result.errors = work.check(peer.call)
        _measure(result, work.timed(peer.call) if is_peer else peer.call, work, case, setup)
    except ModuleNotFoundError as error:
        result.skipped = str(error)
    except Exception as error:
        result.failure = describe(error)
    finally:
        logging.disable(logging.NOTSET)
    return result


def _measure(result: Result, call: Call, work: Work, case: Case, setup: Setup) -> None:
    times: list[float] = []
    if work.own_clock:
        gc.collect()  # an earlier Trainer's cycles hold memory, and would be freed on the way
        peak = peak_bytes(lambda: times.append(call()), setup)
    else:
        if case.best_of:
            times.append(fastest(call, setup, case.best_of))
        else:
            times.append(milliseconds(call, setup, case.wall, case.graph, case.brief))
        peak = peak_bytes(call, setup)
    result.ms, result.mib = times[0] / work.calls, (peak - work.uncounted) / 2**20


def _badness(error: Error) -> float:
    return math.inf if math.isnan(error.value) else error.value


def describe(error: BaseException) -> str:
    """An exception on one line. A compiler's long message has its point at either end."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= 500 else f"{text[:250]} ... {text[-250:]}"
