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
    sweep,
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
# Many more shapes of the same operations. These too run only when named, or as "sweep".
SWEEP: dict[str, list[Case]] = sweep.FAMILIES
CASES = {case.name: case for cases in FAMILIES.values() for case in cases}


def choose(names: Iterable[str]) -> list[Case]:
    """The cases of these families and names, in the order given, each once."""
    known = FAMILIES | MODELS | SWEEP
    for name, families in ("models", MODELS), ("sweep", SWEEP):
        known[name] = [case for cases in families.values() for case in cases]
    known |= {case.name: [case] for cases in known.values() for case in cases}
    chosen: dict[str, Case] = {}
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known)
            hint = f" Did you mean {' or '.join(close)}?" if close else ""
            raise ValueError(
                f"{name!r} is no family or case.{hint} "
                f"The families are {', '.join(FAMILIES)}, models and sweep; "
                "--list shows the cases."
            )
        chosen |= {case.name: case for case in known[name]}
    return list(chosen.values())
