"""Which backend `backend="auto"` takes for each operation on this machine, and why."""

from collections.abc import Iterator, Mapping

import torch

from mixkern._core.backends import LIMITS, missing_kernels

PLAIN = ["softmax_with_sink", "grouped_output_lora"]


def lines() -> Iterator[str]:
    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    for gpu in gpus:
        yield f"{gpu}, {torch.cuda.get_device_name(gpu)}:"
        yield from _operations(missing_kernels(gpu))
    if gpus:
        yield "Tensors in float64, on another device or past those sizes take the torch backend."
    else:
        yield "Every device:"
        yield from _operations("PyTorch finds no CUDA GPU")


def _operations(missing: str | None) -> Iterator[str]:
    for name, limits in LIMITS.items():
        why = missing or ("GPU kernels" + f", for {_sizes(limits)}" * bool(limits))
        yield f"  {name:21}{'torch' if missing else 'triton':8}{why}"
    for name in PLAIN:
        yield f"  {name:21}{'torch':8}it is plain PyTorch everywhere"


def _sizes(limits: Mapping[str, int]) -> str:
    return "; ".join(
        " and ".join(name for name in limits if limits[name] == most) + f" up to {most:,}"
        for most in sorted(set(limits.values()))
    )
