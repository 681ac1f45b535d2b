"""The `mixkern` command."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, NoReturn, TypeVar

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from mixkern import info as backends
from mixkern._versions.packages import installed
from mixkern.bench import output, record, report, summary
from mixkern.bench.case import Case, Setup
from mixkern.bench.cases import FAMILIES, MODELS, SWEEP, choose
from mixkern.bench.first_call import FirstCall, time_first_call
from mixkern.bench.run import Row, run_case

R = TypeVar("R", Row, FirstCall)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"mixkern {installed('mixkern') or '(not installed)'}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    """Kernels for the sequence mixers and number formats of today's language models."""


@app.command()
def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FAMILY or CASE]...",
            help=f"Cases from --list, or any of {', '.join(FAMILIES)} (all of these by default), "
            f"models ({', '.join(MODELS)}) or sweep ({', '.join(SWEEP)}).",
            show_default=False,
        ),
    ] = None,
    json: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            dir_okay=False,
            writable=True,
            help="Also write the hardware, versions and rows, after each case.",
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            dir_okay=False,
            help="Also draw each case against its fastest peer: .svg, .png or .pdf.",
        ),
    ] = None,
    peers: Annotated[bool, typer.Option(help="Time other implementations too.")] = True,
    list_cases: Annotated[
        bool, typer.Option("--list", help="List the cases with their shapes, and run nothing.")
    ] = False,
    first_call: Annotated[
        bool,
        typer.Option(
            "--first-call",
            help="Only time each case's first call, in a fresh process with an empty Triton cache.",
        ),
    ] = False,
) -> None:
    """Check each operation against its float64 reference, then time it beside its peers.

    Exits with 1 if one of mixkern's results is wrong or one of its calls fails.
    """
    try:
        cases = choose(names or list(FAMILIES | MODELS if list_cases else FAMILIES))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    console = Console(markup=False, highlight=False, emoji=False)
    if list_cases:
        known = FAMILIES | MODELS | SWEEP
        report.show_cases(
            console, {name: [c for c in every if c in cases] for name, every in known.items()}
        )
        return

    if plot and (first_call or not peers):
        raise typer.BadParameter("it needs a run with peers", param_hint="--plot")
    models = choose(["models"])
    if any(case in models for case in cases) and not find_spec("transformers"):
        raise typer.BadParameter("the models need transformers; install mixkern[transformers]")
    setup = Setup.here()
    about = record.environment(setup)
    _plot(plot, about, [])
    save = partial(_save, json, about)
    save([])
    console.print(report.heading(about))
    if first_call:
        show_calls = partial(report.show_first_calls, console)
        _run(cases, lambda case, _: time_first_call(case.name, setup), save, show_calls)
    else:

        def show_rows(rows: list[Row]) -> None:
            report.show_rows(console, rows)
            for line in summary.lines(rows):
                console.print(line)
            _plot(plot, about, rows)

        _run(cases, lambda case, announce: run_case(case, setup, peers, announce), save, show_rows)


@app.command()
def info() -> None:
    """Say which backend each operation uses on this machine, and why."""
    versions = record.environment(Setup.here())["versions"]
    typer.echo(", ".join(f"{name} {version}" for name, version in versions.items() if version))
    typer.echo("\n".join(backends.lines()))


class Dtype(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")],
    prompt: str,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    chat: Annotated[
        bool, typer.Option(help="Put the prompt in the model's chat template, if it has one.")
    ] = True,
    device: Annotated[
        str | None, typer.Option(help="Such as cpu or cuda:1. By default the GPU, if there is one.")
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="auto is the checkpoint's.")] = Dtype.AUTO,
    temperature: Annotated[
        float | None, typer.Option(help="Sample, with the logits divided by this. 0 is greedy.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(help="Sample from this many of the likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Sample from the likeliest tokens that add up to this.")
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option(help="Sample from the tokens with this share of the likeliest one's chance."),
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(help="Above 1, makes the tokens so far less likely.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes a sampled reply repeat.")] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A name or a folder, if not the model's own.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the tokenizer run its own code.")
    ] = False,
) -> None:
    """Load a model with mixkern.from_pretrained, stream its reply, and print the speed.

    The reply is greedy, unless an option asks to sample.
    """
    try:
        from mixkern.hf.generate import Sampling, stream
    except ModuleNotFoundError as error:
        raise typer.BadParameter(f"{error}; install mixkern[transformers]") from None
    try:
        sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed)
        loading = device, dtype.value, tokenizer, trust_remote_code
        speed = stream(model, prompt, max_new_tokens, chat, sampling, *loading)
    except (ImportError, OSError, ValueError) as error:
        _fail(error)
    typer.echo(speed, err=True)


@app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def serve(context: typer.Context) -> None:
    """Run `transformers serve`, with its own arguments, on patched models."""
    try:
        from mixkern.hf.batching.fit import check_version
    except ModuleNotFoundError as error:
        raise typer.BadParameter(f"{error}; install mixkern[transformers]") from None
    try:
        check_version("`transformers serve`")
        from mixkern.hf.serve import run

        run(context.args)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        _fail(error)


def _fail(error: Exception) -> NoReturn:
    typer.echo(f"Error: {' '.join(str(error).split())}", err=True)
    raise typer.Exit(2) from None


def _save(path: Path | None, about: dict[str, Any], rows: Sequence[Row | FirstCall]) -> None:
    if path is None:
        return
    try:
        if rows:
            record.write(path, about, rows)
        else:  # a run starts with a trial of no rows, which must not replace an earlier file
            output.check_writable(path)
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}"
        raise typer.BadParameter(message, param_hint="--json") from None


def _plot(path: Path | None, about: dict[str, Any], rows: Sequence[Row]) -> None:
    if path is None:
        return
    try:
        from mixkern.bench.plot import draw

        # A run starts with a trial of no rows, which must not replace an earlier chart.
        with TemporaryDirectory(dir=path.parent) as trial:
            draw(path if rows else Path(trial, path.name), about, [*map(record.fields, rows)])
    except ModuleNotFoundError as error:
        raise typer.BadParameter(f"{error}; install mixkern[plot]", param_hint="--plot") from None
    except (OSError, ValueError) as error:
        raise typer.BadParameter(f"cannot write {path}: {error}", param_hint="--plot") from None


def _run(
    cases: Sequence[Case],
    run: Callable[[Case, Callable[[str], None]], R],
    save: Callable[[list[R]], None],
    show: Callable[[list[R]], None],
) -> None:
    """Progress goes to stderr. The rows so far are shown even if the run is interrupted."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    # A thread that redraws the display would disturb the timings.
    progress = Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    task = progress.add_task("", total=len(cases))

    def announce(case: Case, step: str) -> None:
        progress.update(task, description=f"{case.name}: {step}", refresh=True)

    rows: list[R] = []
    try:
        with progress:
            for case in cases:
                announce(case, "starting")
                rows.append(run(case, partial(announce, case)))
                save(rows)
                progress.advance(task)
                console.print(f"[{len(rows)}/{len(cases)}] {report.outcome(rows[-1])}")
    finally:
        if rows:
            console.print()
            show(rows)
    if not all(row.ok for row in rows):
        raise typer.Exit(1)
