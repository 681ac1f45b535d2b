"""What `mixkern serve` does: transformers' server, with `from_pretrained` as its loader.

That server takes no attention by a name of ours, and loads each model in a process of its own.
"""

import functools
from typing import Any

import typer
from transformers.cli.serve import Serve

from mixkern._versions.transformers_serving import LoaderWith
from mixkern.models import from_pretrained


class _Serve(Serve):
    def __setattr__(self, name: str, value: Any) -> None:
        # Its constructor makes the loader, and then serves until it is stopped.
        load = functools.partial(from_pretrained, packed="all")
        super().__setattr__(name, LoaderWith(value, load) if name == "loader" else value)


def run(arguments: list[str]) -> None:
    if any(argument.startswith("--attn-implementation") for argument in arguments):
        raise ValueError("a patched model has its own attention; leave --attn-implementation out")
    command = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    command.command()(_Serve)
    command(arguments, prog_name="mixkern serve")
