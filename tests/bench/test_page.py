"""docs/refresh_benchmarks.py, on a record of made-up times."""

import importlib
import shutil

import pytest
import typer

from mixkern.bench import record
from mixkern.bench.run import Result, Row
from tests.bench.support import CPU

pytest.importorskip("matplotlib")
script = importlib.import_module("docs.refresh_benchmarks")
DOCS, TABLES, refresh = script.DOCS, script.TABLES, script.refresh
PEERS = [
    Result("rival", "no sinks", ms=1.0, mib=5.0),
    Result("absent", skipped="No module"),
    Result("greedy", failure="OutOfMemoryError: CUDA out of memory"),
]


def write(path, cases, failure=None, reduced=None):
    about = record.environment(CPU) | {"reduced": reduced}
    about["hardware"]["gpu"] = "Some GPU"
    ours = Result("mixkern", ms=2.0, mib=1234.0, failure=failure)
    record.write(path, about, [Row(case, {}, ours, peers=PEERS) for case in cases])
    return path


def test_a_record_replaces_its_own_table_and_the_chart(tmp_path):
    page = shutil.copy(DOCS / "benchmarks.md", tmp_path / "benchmarks.md")
    old = page.read_text("utf-8").split("<!-- operations -->")
    refresh(write(tmp_path / "run.json", TABLES["operations"]), tmp_path)
    before, table, after = page.read_text("utf-8").split("<!-- operations -->")
    assert [before, after] == old[::2] and "Some GPU" in table
    ending = "| 2.00 | 1,234 | rival (no sinks) 1.00; greedy out of memory | **0.50** |"
    assert table.count(ending) == len(TABLES["operations"])
    assert "0.5× rival (no sinks)" in (tmp_path / "speed.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("first", "options"), [(1, {}), (0, {"failure": "no"}), (0, {"reduced": "there is no GPU"})]
)
def test_a_partial_or_failed_or_small_run_is_refused(tmp_path, first, options):
    with pytest.raises(typer.BadParameter, match="it needs"):
        refresh(write(tmp_path / "run.json", TABLES["operations"][first:], **options), tmp_path)


def test_a_table_that_the_page_lacks_is_added_once(tmp_path):
    page = tmp_path / "benchmarks.md"
    page.write_text("# Benchmarks\n", "utf-8")
    for _ in range(2):
        refresh(write(tmp_path / "run.json", TABLES["generation"]), tmp_path)
    before, table, after = page.read_text("utf-8").split("<!-- generation -->")
    assert (before, after) == ("# Benchmarks\n\n## Generation\n\n", "\n")
    assert table.count("| 2.00 |") == len(TABLES["generation"])
