import pytest
import torch
from typer.testing import CliRunner

from mixkern.bench import run, summary
from mixkern.bench.case import Error
from mixkern.bench.cases import CASES, SWEEP, choose
from mixkern.bench.run import Result, Row
from mixkern.cli import app
from tests.bench.support import CPU
from tests.bench.test_cases import failing, spoiled

QUICK = [
    *("attn/deepseek/256+bwd", "attn/llama/packed-512+bwd", "decode/phi3/32x256"),
    *("ssd/falcon/256", "gdn/olmo/256", "moe/qwen3/8192+bwd", "moe/qwen3/16-nvfp4"),
]


def row(name, ms, peer=None, error=0.0):
    (case,) = choose([name])
    ours = Result("mixkern", errors=[Error("output", error, 1.0)], ms=ms)
    return Row(case, dict(case.sizes), ours, peers=[Result("cuDNN", ms=peer)] if peer else [])


def test_every_shape_has_a_name_of_its_own():
    names = [case.name for cases in SWEEP.values() for case in cases]
    assert names == [case.name for case in choose(["sweep"])]
    assert set(QUICK) <= set(names) and set(names).isdisjoint(CASES)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=[pytest.mark.slow] * (case.name not in QUICK))
        for case in choose(["sweep"])
        if case.name in QUICK or not torch.cuda.is_available()
    ],
)
def test_a_shape_is_checked_and_has_a_peer_or_neighbours(case):
    work = case.prepare(CPU)
    assert not failing(work.check(work.call))
    assert failing(work.check(spoiled(work.call, -1)))
    assert bool(work.peers) != bool(case.kind)
    for peer in work.peers:
        assert peer.less or not failing(work.check(peer.call))


def test_the_summary_names_the_shapes_that_are_behind():
    rows = [
        row("attn/gpt2/256", 2.0, peer=1.0),
        row("attn/gpt2/1024", 1.0, peer=0.96),
        row("attn/gpt2/3000", 0.12, peer=2.0),
        row("attn/phi2/256", 9.0, peer=1.0, error=2.0),
        row("attn-plain", 9.0, peer=1.0),
    ]
    assert list(summary.lines(rows)) == [
        "PyTorch's best time over mixkern's, at 3 shapes: "
        "geometric mean 2.00, least 0.50 (attn/gpt2/256).",
        "Below 0.95: 1.",
        "  attn/gpt2/256 0.500",
        "Compared with nothing: attn/phi2/256.",
    ]
    assert not list(summary.lines(rows[-1:]))


def test_a_shape_with_no_peer_is_held_to_its_neighbours():
    times = {"zamba2/256": 0.5, "mamba2/256": 1.0, "mamba2/packed": 1.0, "falcon/256": 4.8}
    rows = [row(f"ssd/{name}", ms) for name, ms in times.items()]
    rows += [row("ssd/mamba2/256+bwd", 7.0), row("gdn/olmo/256", 50.0)]
    costs = summary.relative_costs(rows)
    assert list(costs.values()) == pytest.approx([1, 1, 1, 3])
    assert list(summary.lines(rows))[1:3] == ["Over 2: 1.", "  ssd/falcon/256 3.000"]


def test_the_command_prints_the_summary(monkeypatch):
    monkeypatch.setattr("mixkern.cli.Setup.here", lambda: CPU)
    result = CliRunner().invoke(app, ["bench", "attn/gpt2/256"], env={"COLUMNS": "200"})
    assert result.exit_code == 0 and "at 1 shapes: geometric mean" in result.stdout


def test_eight_calls_share_a_backward_pass_and_its_time(monkeypatch):
    case, calls = CASES["attn-llama-512+bwd"], []
    work = case.prepare(CPU)
    work.timed(lambda: calls.append(None) or work.call())()
    monkeypatch.setattr(run, "milliseconds", lambda *_: 4.0)
    assert (len(calls), run.run_case(case, CPU, False, lambda _: None).ours.ms) == (8, 0.5)
