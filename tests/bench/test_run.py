import itertools

import pytest
import torch

from mixkern.bench.case import Peer, Setup
from mixkern.bench.measure import milliseconds, peak_bytes
from mixkern.bench.run import Result, Row, run_case
from tests.bench.support import CPU, absent, broken, doubling

SETUPS = [
    pytest.param(CPU, id="cpu"),
    pytest.param(CPU._replace(device=torch.device("cuda")), id="gpu", marks=pytest.mark.gpu),
]


def run(case, peers=True):
    return run_case(case, CPU, peers, lambda step: None)


@pytest.mark.parametrize("setup", SETUPS)
def test_peak_memory_counts_what_is_held_at_once(setup):
    def mebibytes(count):
        return torch.ones(count << 18, device=setup.device)

    held = mebibytes(32)

    def call():
        mebibytes(12)
        return mebibytes(16), mebibytes(2), held

    assert peak_bytes(call, setup) / 2**20 == pytest.approx(18, abs=2 * setup.gpu)


@pytest.mark.parametrize("wall", [False, True])
@pytest.mark.parametrize("setup", SETUPS)
def test_timing_repeats_the_call(setup, wall):
    calls = torch.zeros((), device=setup.device)
    assert milliseconds(lambda: calls.add_(1), setup, wall) > 0
    assert calls >= 3


def test_without_triton_a_gpu_machine_runs_small_shapes(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("mixkern.bench.case.missing_kernels", lambda _: "Triton is not installed")
    assert Setup.here() == CPU._replace(reduced="Triton is not installed")


def test_no_peer_stops_or_spoils_a_row():
    def peers(x):
        return [
            Peer("broken", broken),
            Peer("absent", absent),
            Peer("inexact", lambda: 2.1 * x),
            Peer("partial", lambda: x, less="no doubling"),
        ]

    row = run(doubling(peers=peers))
    assert row.ok and row.speedup
    assert [peer.status for peer in row.peers] == ["failed", "skipped", "wrong", "ok"]
    failed, _, inexact, partial = row.peers
    assert failed.failure == "RuntimeError: no kernel for [this] shape" and failed.ms is None
    assert inexact.errors[0].value == pytest.approx(0.05)
    assert partial.ms and not partial.errors


@pytest.mark.parametrize("wrong", [lambda x: 2.001 * x, lambda x: x * torch.nan])
def test_a_wrong_result_has_no_speedup(wrong):
    row = run(doubling(call=wrong, peers=lambda x: [Peer("sum", lambda: x + x)]))
    assert row.ours.status == "wrong" and row.speedup is None


def test_a_result_that_goes_wrong_on_later_calls_shows():
    factors = itertools.chain([2], itertools.repeat(3))
    assert run(doubling(call=lambda x: next(factors) * x)).ours.status == "wrong"


def test_a_baseline_is_timed_even_without_peers_and_gives_no_speedup():
    case = doubling(peers=lambda x: [Peer("broken", broken)], baseline=Peer("copy", lambda: None))
    row = run(case, peers=False)
    assert not row.peers and row.speedup is None and row.baseline.ms > 0


def test_speedup_is_against_the_fastest_peer_that_ran():
    peers = [Result("slow", ms=9.0), Result("fast", ms=3.0), Result("broken", failure="no")]
    assert Row(doubling(), {}, Result("mixkern", ms=2.0), peers=peers).speedup == 1.5
