"""The shapes of the architectures that mixkern patches, each against PyTorch's own kernels.

Lengths cost no kernel builds, but each head size and dtype does. So float16 and packing are tried
at a few head sizes, and not at all of them.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from mixkern.bench.case import Case, Setup, Work
from mixkern.bench.cases import attention, decode, delta_rule, moe, ssd
from mixkern.bench.packed_weights import FORMATS

PYTORCH = {"cuDNN", "SDPA", "SDPA flash", "SDPA efficient", "grouped_mm"}
TOKENS = 32768  # of a batch, however long its rows

HEADS = {
    "gpt2": {"Hq": 12, "Hkv": 12, "D": 64},
    "llama-1b": {"Hq": 32, "Hkv": 8, "D": 64},
    "phi2": {"Hq": 32, "Hkv": 32, "D": 80},
    "phi3": {"Hq": 32, "Hkv": 32, "D": 96},
    "llama": {"Hq": 32, "Hkv": 8, "D": 128},
    "qwen2": {"Hq": 28, "Hkv": 4, "D": 128},
    "deepseek": {"Hq": 16, "Hkv": 16, "D": 192, "Dv": 128},
    "qwen35": {"Hq": 16, "Hkv": 2, "D": 256},
    "gemma4": {"Hq": 8, "Hkv": 2, "D": 512},
}
STATES = {
    "zamba2": {"H": 80, "P": 64, "N": 64, "G": 1},
    "mamba2": {"H": 80, "P": 64, "N": 128, "G": 1},
    "nemotron": {"H": 64, "P": 64, "N": 128, "G": 8},
    "falcon": {"H": 32, "P": 128, "N": 256, "G": 2},
}
MEMORIES = {
    "qwen35": {"Hk": 16, "Hv": 32, "K": 128, "V": 128},
    "olmo": {"Hk": 30, "Hv": 30, "K": 96, "V": 192},
    "kimi": {"Hk": 32, "Hv": 32, "K": 128, "V": 128},
}
EXPERTS = {
    "qwen3-next": {"E": 512, "k": 10, "D": 2048, "inner": 512},
    "qwen3": {"E": 128, "k": 8, "D": 2048, "inner": 768},
    "deepseek": {"E": 64, "k": 6, "D": 2048, "inner": 1408},
    "mixtral": {"E": 8, "k": 2, "D": 4096, "inner": 14336},
}
# Without a GPU, no size is larger than this.
_SMALL = {"T": 256, "keys": 256, "longest": 256, "E": 16, "inner": 128}
_SMALL |= dict.fromkeys(["B", "b", "rows", "Hq", "H", "Hv", "k"], 2)
_SMALL |= dict.fromkeys(["Hkv", "G", "Hk", "repeats"], 1)


@dataclass(frozen=True)
class Shape(Case):
    """A case of the sweep. One that has no peer is compared with the others of its kind."""

    kind: str = ""
    unit: tuple[str, ...] = ()  # the sizes whose product is its work


def _shape(
    name: str,
    build: Callable[..., Work],
    sizes: dict[str, int],
    about: str,
    half: bool = False,
    small: dict[str, int] | None = None,
    **more: Any,
) -> Shape:
    def against_pytorch(setup: Setup, **arguments: Any) -> Work:
        work = build(setup._replace(dtype=torch.float16) if half else setup, **arguments)
        return replace(work, peers=[p for p in work.peers if p.name in PYTORCH], baseline=None)

    limits = _SMALL | (small or {})
    shrunk = {axis: min(size, limits[axis]) for axis, size in sizes.items() if axis in limits}
    if half:
        name, about = f"{name}-fp16", f"{about}, float16"
    return Shape(name, against_pytorch, sizes, about, shrunk, brief=True, **more)


def _attention() -> Iterator[Shape]:
    def rows(model: str, T: int, half: bool = False) -> Shape:
        sizes = {"B": TOKENS // T if T <= 1024 else max(TOKENS // (2 * T), 1), "T": T}
        return _shape(f"attn/{model}/{T}", attention.causal, sizes | HEADS[model], "causal", half)

    for model in HEADS:
        # 3000 stands for the lengths that fill no whole number of tiles.
        for T in (3000,) if model == "gemma4" else (256, 1024, 3000):
            yield rows(model, T)
    for model in "llama-1b", "llama", "deepseek", "qwen35":
        yield rows(model, 32768)
    for model in "gpt2", "llama":
        yield rows(model, 4096, half=True)
    for model in "llama-1b", "llama", "qwen35":
        for longest in 512, 4096:
            sizes = {"longest": longest, "repeats": 4096 // longest} | HEADS[model]
            yield _shape(f"attn/{model}/packed-{longest}", attention.packed, sizes, "documents")


def _decoding() -> Iterator[Shape]:
    def step(model: str, B: int, keys: int, half: bool = False) -> Shape:
        name, sizes = f"decode/{model}/{B}x{keys}", {"B": B, "keys": keys, "page": 16}
        return _shape(name, decode.step, sizes | HEADS[model], "in a CUDA graph", half, graph=True)

    for model in "gpt2", "phi3", "llama", "qwen35":
        for B, keys in (1, 1024), (1, 32768), (32, 256), (32, 4096):
            yield step(model, B, keys)
    yield step("llama", 32, 4096, half=True)


def _scans(
    family: str,
    rows: Callable[..., Work],
    packed: Callable[..., Work],
    models: dict[str, dict[str, int]],
    usual: str,
    unit: tuple[str, ...],
) -> Iterator[Shape]:
    """Short rows and one long row of each model; and of the `usual` one, float16 and documents."""
    small = {"T": 96, "longest": 48}
    shape = functools.partial(_shape, small=small, kind=family, unit=unit)
    for model, sizes in models.items():
        for T in 256, TOKENS:
            yield shape(f"{family}/{model}/{T}", rows, {"b": TOKENS // T, "T": T} | sizes, "rows")
    sizes = {"b": TOKENS // 4096, "T": 4096} | models[usual]
    yield shape(f"{family}/{usual}/4096", rows, sizes, "rows", half=True)
    sizes = {"T": TOKENS, "longest": 4096, "rows": 1} | models[usual]
    yield shape(f"{family}/{usual}/packed", packed, sizes, "documents")


def _delta_rules() -> Iterator[Shape]:
    unit, by_head = ("b", "T", "Hv", "K", "V"), {m: MEMORIES[m] for m in ("qwen35", "olmo")}
    yield from _scans("gdn", delta_rule.rule, delta_rule.packed, by_head, "qwen35", unit=unit)
    by_channel = functools.partial(delta_rule.rule, channels=True)
    for T in 256, TOKENS:
        sizes, about = {"b": TOKENS // T, "T": T} | MEMORIES["kimi"], "a gate for each channel"
        yield _shape(
            f"kda/kimi/{T}", by_channel, sizes, about, small={"T": 96}, kind="kda", unit=unit
        )


def _experts() -> Iterator[Shape]:
    def layer(model: str, T: int, packing: str | None = None, half: bool = False) -> Shape:
        name = f"moe/{model}/{T}" + (f"-{packing}" if packing else "")
        build, graph = functools.partial(moe.swiglu, packing=packing), T == 16
        about = f"{packing or 'plain'} weights" + ", in a CUDA graph" * graph
        return _shape(name, build, {"T": T} | EXPERTS[model], about, half, {"D": 128}, graph=graph)

    for model in EXPERTS:
        yield layer(model, 16)
        yield from layer(model, 8192).and_backward()
    yield from layer("qwen3", 8192, half=True).and_backward()
    for packing in FORMATS:
        yield from (layer("qwen3", T, packing) for T in (16, 8192))


def _both_passes(shapes: Iterator[Shape]) -> list[Case]:
    """Starting a backward pass takes the host about as long as a short call of attention."""
    cases: list[Case] = []
    for shape in shapes:
        short = shape.name.startswith("attn") and shape.sizes.get("T") != TOKENS
        cases += shape.and_backward(calls=8) if short else shape.and_backward()
    return cases


_sliced = functools.partial(ssd.scan, sliced=True)

FAMILIES: dict[str, list[Case]] = {
    "sweep-attention": _both_passes(_attention()),
    "sweep-decode": [*_decoding()],
    "sweep-ssd": _both_passes(
        _scans("ssd", _sliced, ssd.packed, STATES, "mamba2", unit=("b", "T", "H", "P", "N"))
    ),
    "sweep-delta": _both_passes(_delta_rules()),
    "sweep-moe": [*_experts()],
}
