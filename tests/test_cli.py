import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import mixkern
from mixkern import info
from mixkern.bench.case import Peer, Setup
from mixkern.bench.cases import CASES, FAMILIES
from mixkern.cli import app
from tests.bench.support import CPU, absent, broken, doubling
from tests.calls import CALLS


@pytest.fixture
def bench(monkeypatch):
    """Runs the command on the CPU. Its `cases` become the family "test"."""
    monkeypatch.setattr(Setup, "here", lambda: CPU)

    def run(*args, cases=()):
        monkeypatch.setitem(FAMILIES, "test", list(cases))
        return CliRunner().invoke(app, ["bench", *map(str, args)], env={"COLUMNS": "200"})

    return run


def rows(path):
    return json.loads(path.read_text())["rows"]


@pytest.mark.parametrize("command", [[], ["bench"], ["info"], ["generate"]], ids=str)
def test_help(command):
    result = CliRunner().invoke(app, [*command, "--help"])
    assert result.exit_code == 0 and "Usage" in result.output


@pytest.mark.parametrize("installed", [True, False])
def test_version(monkeypatch, installed):
    found = ["1.2.3"] if installed else importlib.metadata.PackageNotFoundError
    monkeypatch.setattr(importlib.metadata, "version", mock.Mock(side_effect=found))
    result = CliRunner().invoke(app, ["--version"])
    assert result.exit_code == 0
    assert result.stdout == ("mixkern 1.2.3\n" if installed else "mixkern (not installed)\n")


def test_a_missing_argument_is_named():
    result = CliRunner().invoke(app, ["generate"])
    assert result.exit_code == 2 and "Missing argument" in result.output


def test_list_shows_every_case_or_those_chosen(bench):
    assert set(CASES) <= set(bench("--list").stdout.split())
    chosen = bench("--list", "quant").stdout
    assert "quant-nvfp4" in chosen and "ssd" not in chosen


def test_a_run_prints_a_table_and_records_the_machine(bench, tmp_path):
    path = tmp_path / "run.json"
    result = bench("topk", "--json", path)
    assert result.exit_code == 0
    assert "SMALLER SHAPES" in result.stdout and "torch.topk (unordered)" in result.stdout
    record = json.loads(path.read_text())
    assert record["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert record["hardware"]["cpu"] and record["reduced"]
    (row,) = record["rows"]
    assert (row["case"], row["status"], row["sizes"]["T"]) == ("topk", "ok", 256)
    assert row["speedup"] == row["peers"][0]["ms"] / row["ms"]


def test_wrong_and_failed_cases_exit_with_1_after_the_rest_have_run(bench, tmp_path):
    cases = [doubling("nan", lambda x: x * torch.nan), doubling("raises", broken), doubling()]
    result = bench("test", "--json", tmp_path / "run.json", cases=cases)
    assert result.exit_code == 1
    assert "WRONG nan: output has error inf" in result.stdout
    assert "FAILED raises: RuntimeError: no kernel for [this] shape" in result.stdout
    assert [row["status"] for row in rows(tmp_path / "run.json")] == ["wrong", "failed", "ok"]


def test_a_failed_peer_is_explained_and_no_peers_skips_it(bench):
    cases = [doubling(peers=lambda x: [Peer("rival", broken)])]
    result = bench("test", cases=cases)
    assert result.exit_code == 0
    assert "rival failed on double: RuntimeError: no kernel" in result.stdout
    assert "rival" not in bench("test", "--no-peers", cases=cases).stdout


def test_a_peer_that_is_not_installed_is_skipped(bench, tmp_path):
    cases = [doubling(peers=lambda x: [Peer("rival", absent)])]
    result = bench("test", "--json", tmp_path / "run.json", cases=cases)
    assert result.exit_code == 0 and "failed" not in result.stdout
    assert ["rival", "skipped"] in map(str.split, result.stdout.splitlines())
    assert "rival was skipped: No module named 'mixkern_absent_package'" in result.stdout
    (row,) = rows(tmp_path / "run.json")
    assert (row["peers"][0]["status"], row["absent_peers"]) == ("skipped", ["rival"])


def test_without_transformers_its_peers_are_skipped_and_models_are_refused(bench, monkeypatch):
    for name in {"transformers", *sys.modules}:
        if name.partition(".")[0] == "transformers":
            monkeypatch.setitem(sys.modules, name, None)
    result = bench("ssd-small", "moe-oss-mxfp4")
    assert result.exit_code == 0 and "failed" not in result.stdout
    assert [*map(str.split, result.stdout.splitlines())].count(["transformers", "skipped"]) == 2
    result = bench("gemma2-train")
    assert result.exit_code == 2 and "install mixkern[transformers]" in result.output


def test_rows_are_saved_as_they_come_and_shown_after_an_interrupt(bench, tmp_path):
    path, seen = tmp_path / "run.json", []

    def interrupt(x):
        seen.extend(row["case"] for row in rows(path))
        raise KeyboardInterrupt

    result = bench("test", "--json", path, cases=[doubling(), doubling("second", interrupt)])
    assert result.exit_code != 0 and seen == ["double"]
    assert "Right results: 1 of 1." in result.stdout


@pytest.mark.parametrize("moment", ["first case", "write"])
def test_an_interrupt_keeps_the_earlier_files(bench, tmp_path, monkeypatch, moment):
    def interrupt(*_):
        raise KeyboardInterrupt

    paths = [tmp_path / "run.json", tmp_path / "run.svg"]
    for path in paths:
        path.write_text("old")
    case = doubling(call=interrupt) if moment == "first case" else doubling()
    if moment == "write":  # of anything but the chart's trial
        monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=[None, *[KeyboardInterrupt] * 2]))
    assert bench("test", "--json", paths[0], "--plot", paths[1], cases=[case]).exit_code != 0
    assert {path: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(paths, "old")


def test_json_goes_through_a_link(bench, tmp_path):
    (link := tmp_path / "latest.json").symlink_to(path := tmp_path / "run.json")
    assert bench("test", "--json", link, cases=[doubling()]).exit_code == 0
    assert link.is_symlink() and rows(path)[0]["case"] == "double"


def test_an_unknown_name_gets_a_hint_and_keeps_the_old_file(bench, tmp_path):
    path = tmp_path / "run.json"
    path.write_text("old")
    result = bench("topk", "atention", "--json", path)
    assert result.exit_code == 2 and "Did you mean attention" in result.output
    assert path.read_text() == "old"


def test_an_unwritable_file_is_refused_before_any_work(bench, tmp_path):
    calls = []
    result = bench(
        "test", "--json", tmp_path / "no" / "run.json", cases=[doubling(call=calls.append)]
    )
    assert result.exit_code == 2 and "cannot write" in result.output and not calls


def test_the_chart_shows_right_results_against_their_fastest_peer(bench, tmp_path):
    def peers(x):
        return [Peer("broken", broken), Peer("rival", lambda: x, less="no doubling")]

    path, wrong = tmp_path / "run.svg", doubling("wrong", lambda x: x, peers)
    bench("test", "--plot", path, cases=[doubling("right", peers=peers), wrong, doubling("alone")])
    chart = path.read_text("utf-8")
    assert "<!-- right -->" in chart and "× rival (no doubling)" in chart
    assert not any(f"<!-- {name} -->" in chart for name in ("wrong", "alone"))


@pytest.mark.parametrize("args", [["no/run.svg"], ["run.doc"], ["run.svg", "--no-peers"]])
def test_a_chart_that_cannot_be_made_is_refused_before_any_work(bench, tmp_path, args):
    calls = []
    result = bench(
        "test", "--plot", tmp_path / args[0], *args[1:], cases=[doubling(call=calls.append)]
    )
    assert result.exit_code == 2 and "--plot" in result.output and not calls


def test_a_refused_run_keeps_the_old_chart(bench, tmp_path):
    (path := tmp_path / "run.svg").write_text("old")
    assert bench("topk", "--plot", path, "--json", tmp_path / "no" / "run.json").exit_code == 2
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("gpus", "missing", "expected"),
    [
        (0, None, "torch PyTorch finds no CUDA GPU"),
        (1, "Triton is not installed", "torch Triton is not installed"),
        (1, None, "triton GPU kernels, for N up to 256"),
    ],
)
def test_info_names_each_backend_and_its_reason(monkeypatch, gpus, missing, expected):
    monkeypatch.setattr(Setup, "here", lambda: CPU)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    monkeypatch.setattr(info, "missing_kernels", lambda _: missing)
    lines = CliRunner().invoke(app, ["info"]).stdout.splitlines()
    found = {name: " ".join(rest) for name, *rest in map(str.split, lines)}
    assert found["ssd"] == expected
    assert CALLS.keys() & set(mixkern.__all__) <= found.keys()


def test_first_call_runs_in_another_process(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(mixkern, "select_topk", broken)
    cache = os.environ.get("TRITON_CACHE_DIR")
    result = bench("topk", "--first-call", "--json", tmp_path / "run.json")
    assert result.exit_code == 0 and "first call" in result.stdout
    assert rows(tmp_path / "run.json")[0]["seconds"] > 0
    assert os.environ.get("TRITON_CACHE_DIR") == cache


def test_the_module_runs_uninstalled_and_without_triton():
    script = (
        "import runpy, sys; sys.modules['triton'] = None;"
        "sys.argv[1:] = ['bench', 'topk']; runpy.run_module('mixkern', run_name='__main__')"
    )
    env = os.environ | {"PYTHONPATH": str(Path(mixkern.__file__).parents[1])}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "SMALLER SHAPES" in result.stdout and "[1/1] topk" in result.stderr
