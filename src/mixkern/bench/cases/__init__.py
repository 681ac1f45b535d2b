"""The cases, by family."""

import difflib
from collections.abc import Iterable

from mixkern.bench.case import Case
from mixkern.bench.cases import (
    attention,
    conv_norm,
    decode,
    delta_rule,
    generation,
    layers,
    models,
    moe,
    packed,
    quant,
    sparse,
    ssd,
    training,
)

FAMILIES: dict[str, list[Case]] = {
    "ssd": [*ssd.CASES, *conv_norm.CASES],
    "delta": delta_rule.CASES,
    "attention": [*attention.CASES, *decode.CASES],
    "sparse": sparse.CASES,
    "quant": quant.CASES,
    "gmm": moe.PRODUCTS,
    "moe": moe.LAYERS,
    "packed": packed.CASES,
    "layers": layers.CASES,
}
# These need transformers and take minutes, so they run only when named, or as "models".
MODELS: dict[str, list[Case]] = {
    "train": training.CASES,
    "blocks": models.BLOCKS,
    "scaling": models.SCALING,
    "generate": models.GENERATE,
    "generation": generation.CASES,
}
CASES = {case.name: case for cases in FAMILIES.values() for case in cases}


def choose(names: Iterable[str]) -> list[Case]:
    """The cases of these families and names, in the order given, each once."""
    known = FAMILIES | MODELS | {"models": [case for cases in MODELS.values() for case in cases]}
    known |= {case.name: [case] for cases in known.values() for case in cases}
    chosen: dict[str, Case] = {}
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known)
            hint = f" Did you mean {' or '.join(close)}?" if close else ""
            raise ValueError(
                f"{name!r} is no family or case.{hint} "
                f"The families are {', '.join(FAMILIES)} and models; --list shows the cases."
            )
        chosen |= {case.name: case for case in known[name]}
    return list(chosen.values())
