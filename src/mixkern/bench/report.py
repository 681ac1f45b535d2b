"""A run as tables, which fit 80 columns and lose nothing without colour."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from mixkern.bench.case import Case
from mixkern.bench.first_call import FirstCall
from mixkern.bench.run import Result, Row


def heading(about: Mapping[str, Any]) -> str:
    """Say what runs where. `about` is from `record.environment`."""
    hardware, versions = about["hardware"], about["versions"]
    if about["reduced"]:
        return (
            f"Running SMALLER SHAPES on the torch backend, because {about['reduced']}.\n"
            f"{hardware['cpu']}, threads: {hardware['threads']}; "
            f"torch {versions['torch']}; {about['dtype']}"
        )
    return (
        f"{hardware['gpu']}; torch {versions['torch']}, Triton {versions['triton']}; "
        f"{about['dtype']}"
    )


def show_cases(console: Console, families: Mapping[str, Sequence[Case]]) -> None:
    table = _table("case", "shape", left=2)
    table.columns[0].no_wrap = True
    for family, cases in families.items():
        if cases:
            table.add_row(family, style="bold")
        for case in cases:
            table.add_row(f"  {case.name}", shape(case))
    console.print(table)


def shape(case: Case) -> str:
    sizes = " ".join(f"{axis}={size}" for axis, size in case.sizes.items())
    return f"{sizes}; {case.about}"


def label(name: str, less: str | None) -> str:
    return f"{name} ({less})" if less else name


def outcome(row: Row | FirstCall) -> str:
    """One line, for the moment a case ends."""
    if isinstance(row, FirstCall):
        return f"{row.case}: " + (f"{row.seconds:.2f} s" if row.ok else "FAILED")
    result = f"{figure(row.ours.ms)} ms" if row.ok else row.ours.status.upper()
    return f"{row.case.name}: {result} (took {row.seconds:.1f} s)"


def show_rows(console: Console, rows: Sequence[Row]) -> None:
    table = _table("case, then its peers", "error", "ms", "rate", "MiB", "vs best", left=1)
    for row in rows:
        speedup = f"{row.speedup:.2f}x" if row.speedup else ""
        style = "bold" if row.ok else "bold red"
        table.add_row(row.case.name, *_cells(row.ours, row), speedup, style=style)
        for peer in row.peers:
            table.add_row(f"  {label(peer.name, peer.less)}", *_cells(peer, row))
        if row.baseline:
            table.add_row(f"  [{row.baseline.name}]", *_cells(row.baseline, row))
    console.print(table, "")
    console.print("error: the worst against the reference. MiB: extra peak memory.")
    console.print("vs best: the fastest peer's time over mixkern's; above 1, mixkern is faster.")
    if any(row.baseline for row in rows):
        console.print("[in brackets]: other work, shown for scale; it is not a peer.")
    skipped = {(peer.name, peer.skipped) for row in rows for peer in row.peers if peer.skipped}
    for name, reason in sorted(skipped):
        console.print(f"{name} was skipped: {reason}")
    _show_problems(console, rows)


def _show_problems(console: Console, rows: Sequence[Row]) -> None:
    failed: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for peer in (row.baseline, *row.peers):
            if peer and peer.failure:
                failed.setdefault((peer.name, peer.failure), []).append(row.case.name)
    for (name, reason), cases in failed.items():
        console.print(f"{name} failed on {', '.join(cases)}: {reason}", style="yellow")
    for row in rows:
        for name, value, bound in row.ours.wrong:
            text = f"WRONG {row.case.name}: {name} has error {value:.1e}; its bound is {bound:g}"
            console.print(text, style="red")
        if row.ours.failure:
            console.print(f"FAILED {row.case.name}: {row.ours.failure}", style="red")
    console.print(f"Right results: {sum(row.ok for row in rows)} of {len(rows)}.")


def _cells(result: Result, row: Row) -> list[str]:
    worst = max((error.value for error in result.errors), default=None)
    error = "" if worst is None else f"{worst:.1e}" if worst else "0"
    if result is row.ours and result.wrong:
        error = "WRONG"
    if result.failure or not result.ms:
        return [error, "skipped" if result.skipped else "failed", "", ""]
    if row.tokens:
        # A model's baseline may run another number of tokens.
        rate = "" if result is row.baseline else f"{row.tokens / result.ms * 1e3:.0f} tok/s"
    elif row.flops:
        rate = f"{figure(row.flops / result.ms / 1e9)} TFLOP/s"
    else:
        rate = f"{figure((row.bytes or 0) / result.ms / 1e6)} GB/s"
    return [error, figure(result.ms), rate, f"{result.mib:.0f}"]


def show_first_calls(console: Console, rows: Sequence[FirstCall]) -> None:
    table = _table("case", "first call, s", left=1)
    for row in rows:
        table.add_row(row.case, f"{row.seconds:.2f}" if row.ok else "failed")
    console.print(table, "")
    console.print("Each ran in a fresh process with an empty Triton cache, and was not checked.")
    for row in rows:
        if not row.ok:
            console.print(f"FAILED {row.case}: {row.failure}", style="red")


def figure(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    if not value:
        return ""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def _table(*headers: str, left: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    for header in headers[:left]:
        table.add_column(header, overflow="fold")
    for header in headers[left:]:
        table.add_column(header, justify="right", no_wrap=True)
    return table
