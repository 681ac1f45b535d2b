"""A run as tables, which fit 80 columns and lose nothing without colour."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from mixkern.bench.case import Bar, Case
from mixkern.bench.first_call import BAR_SECONDS, FirstCall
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


def bars_apply(about: Mapping[str, Any]) -> bool:
    """The bars are an H100's, and say nothing about other kinds of GPU."""
    return about["hardware"].get("capability") == "sm_90"


def show_cases(console: Console, families: Mapping[str, Sequence[Case]]) -> None:
    table = _table("case", "shape", "H100 bar", left=3)
    table.columns[0].no_wrap = table.columns[2].no_wrap = True
    for family, cases in families.items():
        if cases:
            table.add_row(family, style="bold")
        for case in cases:
            shape = " ".join(f"{axis}={size}" for axis, size in case.sizes.items())
            table.add_row(f"  {case.name}", f"{shape}; {case.about}", _bar_text(case.bar))
    console.print(table)


def _bar_text(bar: Bar) -> str:
    forms = {
        "{:g} ms": bar.ms,
        "{:.3g}x yardstick": bar.times_yardstick or bar.times_yardstick_mib,
        "{:g}x peer": bar.times_peer,
        "{:g} MiB": bar.mib,
    }
    return "\n".join(form.format(value) for form, value in forms.items() if value)


def outcome(row: Row | FirstCall) -> str:
    """One line, for the moment a case ends."""
    if isinstance(row, FirstCall):
        return f"{row.case}: " + (f"{row.seconds:.2f} s" if row.ok else "FAILED")
    result = f"{_figure(row.ours.ms)} ms" if row.ok else row.ours.status.upper()
    return f"{row.case.name}: {result} (took {row.seconds:.1f} s)"


def show_rows(console: Console, rows: Sequence[Row], bars: bool) -> None:
    table = _table("case, then its peers", "error", "ms", "rate", "MiB", "vs best", left=1)
    if bars:
        table.add_column("bar", justify="right", no_wrap=True)
    for row in rows:
        speedup = f"{row.speedup:.2f}x" if row.speedup else ""
        cells = [row.case.name, *_cells(row.ours, row), speedup]
        if bars:
            cells.append(_against(row.ours.ms, row.bar.ms))
        table.add_row(*cells, style="bold" if row.ok else "bold red")
        if row.yardstick:
            table.add_row(f"  {row.yardstick.name} (yardstick)", *_cells(row.yardstick, row))
        for peer in row.peers:
            name = f"  {peer.name} ({peer.less})" if peer.less else f"  {peer.name}"
            table.add_row(name, *_cells(peer, row))
    console.print(table, "")
    console.print("error: the worst against the reference. MiB: extra peak memory.")
    console.print("vs best: the fastest peer's time over mixkern's; above 1, mixkern is faster.")
    if bars:
        console.print("bar: the ms to reach on an H100 SXM; * marks a miss.")
        for row in rows:
            if row.bar.mib and row.ours.mib and row.ours.mib > row.bar.mib:
                console.print(f"{row.case.name} misses its memory bar of {row.bar.mib:.0f} MiB.")
    if absent := sorted({name for row in rows for name in row.absent}):
        console.print(f"Peers not installed: {', '.join(absent)}.")
    _show_problems(console, rows)


def _show_problems(console: Console, rows: Sequence[Row]) -> None:
    failed: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for peer in (row.yardstick, *row.peers):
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
        return [error, "failed", "", ""]
    if row.tokens:
        # A model's yardstick runs another number of tokens.
        rate = "" if result is row.yardstick else f"{row.tokens / result.ms * 1e3:.0f} tok/s"
    elif row.flops:
        rate = f"{_figure(row.flops / result.ms / 1e9)} TFLOP/s"
    else:
        rate = f"{_figure((row.bytes or 0) / result.ms / 1e6)} GB/s"
    return [error, _figure(result.ms), rate, f"{result.mib:.0f}"]


def show_first_calls(console: Console, rows: Sequence[FirstCall], bars: bool) -> None:
    table = _table("case", "first call, s", *(["bar"] if bars else []), left=1)
    for row in rows:
        bar = [_against(row.seconds, BAR_SECONDS)] if bars else []
        table.add_row(row.case, f"{row.seconds:.2f}" if row.ok else "failed", *bar)
    console.print(table, "")
    console.print("Each ran in a fresh process with an empty Triton cache, and was not checked.")
    if bars:
        console.print("bar: the seconds to reach on an H100 SXM; * marks a miss.")
    for row in rows:
        if not row.ok:
            console.print(f"FAILED {row.case}: {row.failure}", style="red")


def _against(measured: float | None, bar: float | None) -> str:
    missed = bar and measured and measured > bar
    return ("*" if missed else "") + _figure(bar)


def _figure(value: float | None) -> str:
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
