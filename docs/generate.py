"""Write the two pages that come from the code: python docs/generate.py"""

import ast
import inspect
import re
import textwrap
from itertools import groupby
from pathlib import Path

import mixkern
from mixkern.compat import fla, flash_attn, mamba_ssm
from mixkern.hf.architectures import ARCHITECTURES, WRAPPERS
from mixkern.hf.architectures.row import Architecture

NOTICE = "<!-- Written by `python docs/generate.py`. Change the code or that script instead. -->"
WIDTH = 100
# Users are given these objects, and never construct them.
RESULTS = {"GroupedTensor", "PatchReport", "QuantizedTensor", "Quantizer"}
# Groups call these methods of their quantizer, and users do not.
INTERNAL = {"check_shape", "draw_seed", "record_amax"}

API = """
# API reference

This page lists every public name. Anything else in the package may change without notice.
A tuple of letters, such as (B, T, H, D), is a shape; each operation's page explains its letters.
[Guarantees and limits](guarantees.md) covers `backend`, dtypes and errors for all of them.
"""

ARCHITECTURES_PAGE = """
# Architectures

[`mixkern.patch`](models.md) accepts the model types on this page. A model's type is its
`config.model_type`. In every type, `patch` replaces whatever dense attention and experts the model
has.

## Types with other layers, or that need a newer transformers

| Model type | Also replaced | Oldest transformers | In an older one, the model |
|---|---|---|---|
{special}

With an older transformers, `patch` raises and names the version to install.
[DeepSeek and GLM models](deepseek.md) describes the types that run on sparse attention.

## Types with dense attention

These need transformers {oldest}, or the first version that has the type.

{dense}

## Multimodal types

`patch` takes each of these if its text model, `config.text_config.model_type`, is listed above.
[Multimodal models](models.md#multimodal-models) says what changes in them.

{wrappers}

## Other models

`patch` refuses any other model with a `ValueError` that names the layer in the way, and leaves the
model untouched. That covers encoders, encoder-decoders, remote code, Mamba-1, and the block-sparse
attention of qwen4 and MiniMax-M3. It also refuses a listed type whose config turns on
cross-attention, ALiBi or bidirectional attention.

## How they are checked

`make test-all` compares every type with transformers' eager implementation on tiny random weights,
in logits, generation, packing and gradients. A multimodal type is compared on text alone, and with
images or sound. fast_vlm, gemma3n and perception_lm are compared only if timm is installed.

Two types were also checked on real weights: llama (SmolLM2-135M-Instruct) and idefics3
(SmolVLM-256M-Instruct). The others were not, and that includes every delta-rule model and LFM2.
[Contributing](../CONTRIBUTING.md#adding-an-architecture) says how to add a type.
"""


def signature(name, function):
    """As the source spells it, since `inspect` expands aliases and varies with Python's version."""
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    node.args.args = [x for x in node.args.args if x.arg not in ("self", "cls")]
    text = f"{name}({ast.unparse(node.args)})".replace("=", " = ").replace("'", '"')
    if node.returns and ast.unparse(node.returns) not in ("Any", "None"):
        text += " -> " + ast.unparse(node.returns).strip("'")
    # Lines break only between parameters.
    text = re.sub(r", (?=\*|\w+:)", ",\n", text).replace(" ", "\0")
    lines = textwrap.wrap(text, WIDTH, subsequent_indent="    ", break_long_words=False)
    return "\n".join(["```text", *lines, "```"]).replace("\0", " ")


def markdown(docstring):
    """A docstring's Args and Attributes become lists, and its Returns a sentence."""
    blocks = []
    for block in inspect.cleandoc(docstring or "").split("\n\n"):
        title, _, body = block.partition("\n")
        if title in ("Args:", "Attributes:"):
            body = re.sub(r"^    (\w[\w, ]*):", r"- `\1`:", body, flags=re.MULTILINE)
            block = f"{title.replace('Args', 'Arguments')}\n\n{body.replace(' ' * 8, '  ')}"
        elif title == "Returns:":
            block = f"Returns: {textwrap.dedent(body)}"
        blocks.append(block)
    return "\n\n".join(blocks)


def members(kind):
    """Its own, and those of bases that have no entry on the page."""
    for base in kind.__mro__:
        unlisted = base.__module__.startswith("mixkern") and base.__name__ not in mixkern.__all__
        if base is kind or unlisted:
            for name, member in vars(base).items():
                if name == "__call__" or not (name.startswith("_") or name in INTERNAL):
                    yield name, getattr(member, "__func__", member)


def entry(module, name):
    value = getattr(module, name)
    yield f"### {module.__name__}.{name}"
    if hasattr(value, "_fields"):
        defaults = {key: f"{key} = {x}" for key, x in value._field_defaults.items()}
        yield f"```text\n{name}({', '.join(defaults.get(x, x) for x in value._fields)})\n```"
    elif name not in RESULTS:
        yield signature(name, value.__init__ if inspect.isclass(value) else value)
    yield markdown(value.__doc__)
    for key, member in members(value) if inspect.isclass(value) else ():
        if isinstance(member, property) or inspect.isfunction(member):
            yield f"#### `{name}.{key}`"
            if inspect.isfunction(member):
                yield signature(key, member)
            yield markdown(member.__doc__)


def api():
    index, sections = [], []
    for module in (mixkern, mixkern.distributed, fla, flash_attn, mamba_ssm):
        names = [x for x in module.__all__ if not inspect.ismodule(getattr(module, x))]
        names.sort(key=lambda name: (name[0].isupper(), name))
        links = [f"[`{x}`](#{(module.__name__ + x).replace('.', '').lower()})" for x in names]
        index.append(f"| `{module.__name__}` | {', '.join(links)} |")
        sections += [f"## {module.__name__}", markdown(module.__doc__)]
        sections += [block for name in names for block in entry(module, name)]
    table = "\n".join(["| Module | Names |", "|---|---|", *index])
    return "\n\n".join(filter(None, [API.strip(), table, *sections]))


def by_initial(names):
    return "\n".join(f"- {', '.join(group)}" for _, group in groupby(names, lambda x: x[0]))


def architectures():
    default, dense, special = Architecture(), [], []
    for name, row in sorted(ARCHITECTURES.items()):
        if not row.classes and row.oldest == default.oldest:
            dense.append(name)
            continue
        layers = "; ".join(f"`{key}`, by {x.operation}" for key, x in row.classes.items())
        oldest = row.oldest + (f", or {default.oldest} with `{row.groups}=1`" if row.groups else "")
        fault = "" if row.oldest == default.oldest else row.before
        special.append(f"| {name} | {layers} | {oldest} | {fault} |")
    return ARCHITECTURES_PAGE.strip().format(
        special="\n".join(special),
        oldest=default.oldest,
        dense=by_initial(dense),
        wrappers=by_initial(sorted(WRAPPERS)),
    )


def pages():
    texts = {"api.md": api(), "architectures.md": architectures()}
    return {Path(__file__).with_name(name): f"{NOTICE}\n\n{text}\n" for name, text in texts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
